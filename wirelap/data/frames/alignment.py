"""Placing an event's stored arrays on the rows and ticks that the caller of `reader` asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wirelap.data.frame import Frame
from wirelap.data.frames.events import DEAD_MASK, Event, check_array
from wirelap.errors import InputError
from wirelap.geometry.rows import rows_of

ORIENTATIONS = ("channels-ticks", "ticks-channels")
Ids = NDArray[np.int64]


class UnknownRowsError(InputError):
    """A file lists no channels, and the caller gave no row order."""


def whole_numbers(values: ArrayLike, name: str, ndim: int = 1) -> Ids:
    array = np.asarray(values)
    if array.ndim != ndim:
        raise InputError(f"{name} must be {ndim}-dimensional, but has shape {array.shape}")
    with np.errstate(invalid="ignore"):
        if array.dtype.kind not in "iuf" or np.any(array.astype(np.int64) != array):
            raise InputError(f"{name} must hold whole numbers")
    return array.astype(np.int64)


def read_tickinfo(event: Event, tag: str) -> tuple[float, float, int]:
    """The time of tick 0 (ns), the length of a tick (ns) and the first tick."""
    if ("tickinfo", tag) not in event.arrays:
        if ("channels", tag) not in event.arrays:  # a bare array, as in some training sets
            return Frame.time, Frame.tick, Frame.first_tick
        raise InputError(f"tickinfo_{tag} is missing, so the ticks of frame_{tag} are unknown")
    return parse_tickinfo(np.asarray(event.arrays["tickinfo", tag]()).ravel(), tag)


def parse_tickinfo(info: NDArray[Any], tag: str) -> tuple[float, float, int]:
    """The three numbers of a `tickinfo` array, checked."""
    if len(info) != 3 or not np.isfinite(info).all() or info[1] <= 0 or abs(float(info[2])) > 2**31:
        raise InputError(
            f"tickinfo_{tag} must be a time, a tick length above 0 and a first tick, "
            f"but is {info[:4].tolist()}"
        )
    return float(info[0]), float(info[1]), int(whole_numbers(info[2], f"tickinfo_{tag}[2]", 0))


def read_channels(event: Event, tag: str, rows: Ids | None) -> Ids:
    """The channel ID of each stored row."""
    if ("channels", tag) in event.arrays:
        return whole_numbers(event.arrays["channels", tag](), f"channels_{tag}")
    if rows is None:
        raise UnknownRowsError(
            f"channels_{tag} is missing, so the row order of frame_{tag} is unknown; "
            "give it with --rows (in Python, rows=channel IDs)"
        )
    return rows


def foreign_channels(listed: Ids, detector: Ids) -> str | None:
    """Why frames that list these channels are plainly not of a whole detector, if they are not."""
    foreign = np.isin(listed, detector, invert=True).sum()
    if 3 * foreign <= len(listed):  # A readout may have some channels without wires.
        return None
    return (
        f"the frames do not fit the detector: it lacks {foreign:,} of their {len(listed):,} "
        f"channels, having only IDs from {detector.min()} to {detector.max()}"
    )


@dataclass(frozen=True)
class StoredFrame:
    """One tag of one event. `array` may still be on disk."""

    tag: str
    array: Any
    transposed: bool
    channel_ids: Ids
    time: float
    tick: float
    ticks: range

    @classmethod
    def of(cls, event: Event, tag: str, ids: Ids, orientation: str | None) -> "StoredFrame":
        if ("frame", tag) not in event.arrays:
            raise InputError(f"frame_{tag} is missing")
        array = event.arrays["frame", tag]()
        fits = [n == len(ids) for n in array.shape]
        if len(fits) != 2 or not any(fits):
            raise InputError(f"frame_{tag} has shape {array.shape}, for {len(ids)} channels")
        if orientation is None:
            orientation = event.orientation if all(fits) else ORIENTATIONS[fits.index(True)]
        if orientation is None and array.size <= 1:
            orientation = ORIENTATIONS[0]
        if orientation not in ORIENTATIONS:
            raise InputError(
                f"frame_{tag} is square, {array.shape}, so its orientation is unknown; give "
                "--orientation (in Python, orientation=): channels-ticks, or ticks-channels "
                "for Wire-Cell up to 0.29.0"
            )
        axis = ORIENTATIONS.index(orientation)
        if not fits[axis]:
            raise InputError(
                f"frame_{tag} has shape {array.shape}, for {len(ids)} channels, "
                f"so its orientation is not {orientation}"
            )
        time, tick, first = read_tickinfo(event, tag)
        return cls(
            tag, array, axis == 1, ids, time, tick, range(first, first + array.shape[1 - axis])
        )

    def copy_to(self, out: NDArray[np.float32], channel_ids: Ids, window: range) -> None:
        """Fill the rows of `out`, `(channel_ids, window)` and zero, that this frame has."""
        start, stop = max(window.start, self.ticks.start), min(window.stop, self.ticks.stop)
        if start >= stop or not len(out):
            return
        rows = rows_of(channel_ids, self.channel_ids)
        if not len(kept := np.flatnonzero(rows >= 0)):
            return
        # Only this block is read from an HDF5 file, whose one array may hold a whole detector.
        block = slice(kept[0], kept[-1] + 1)
        columns = slice(start - self.ticks.start, stop - self.ticks.start)
        rows, kept = rows[block], kept - kept[0]
        check_array(f"frame_{self.tag}", (len(rows), stop - start), self.array.dtype)
        values = self.array[columns, block].T if self.transposed else self.array[block, columns]
        out = out[:, start - window.start : stop - window.start]
        first = kept[np.unique(rows[kept], return_index=True)[1]]
        source, target = _as_slice(first), _as_slice(rows[first])
        # A transposing copy is several times faster in strips that stay in the cache.
        step = values.shape[1] if values.strides[1] == values.itemsize else 64
        for column in range(0, values.shape[1], step):
            out[target, column : column + step] = values[source, column : column + step]
        for repeat in np.setdiff1d(kept, first):
            out[rows[repeat]] += values[repeat]


def _as_slice(rows: NDArray[Any]) -> slice | NDArray[Any]:
    """Consecutive rows as a slice, which is copied without a temporary."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def read_dead(event: Event, channel_ids: Ids, window: range) -> NDArray[np.bool_]:
    """`(C, T)`, from the mask's rows of (channel, first tick, end tick)."""
    dead = np.zeros((len(channel_ids), len(window)), bool)
    stored = np.asarray(event.arrays[DEAD_MASK]() if DEAD_MASK in event.arrays else [])
    if stored.size and dead.size:
        mask = whole_numbers(stored, "chanmask_bad", ndim=2)
        if mask.shape[1] != 3:
            raise InputError(f"chanmask_bad must have shape (n, 3), but has {mask.shape}")
        spans = mask[:, 1:].clip(window.start, window.stop) - window.start
        for row, (start, stop) in zip(rows_of(channel_ids, mask[:, 0]), spans, strict=True):
            if row >= 0:
                dead[row, start:stop] = True
    return dead
