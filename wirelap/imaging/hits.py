"""Space points from fitted hits: the triples of a U, a V and a W hit that share a cell and a time.

`wl.match_hits` is for users who start from a list of hits, as LArSoft's hit finders give, and not
from a frame. Each hit is taken as an interval of time. One pass through the U and V hits, in the
order in which they start, finds the pairs that overlap. A table then lists the cells where those
two channels cross, and each cell's W channel is searched for a third hit.
"""

from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.rows import rows_of
from wirelap.memory import available_memory
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.inputs import as_integers

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

BYTES_A_POINT = 250  # at the peak, while the times and chi² are computed
_LARGEST = 2.0**53  # A DAQ's 64-bit time stamps are beyond it.
_FIRST_GUESS = 32  # points for each hit; with more, the search is run again


@dataclass(frozen=True, repr=False)
class SpacePoints:
    """One point for each cell and triple of hits on its channels, roughly in the order of time."""

    cell: Tensor  # (n,) int64, the index into the map
    hits: Tensor  # (3, n) int64, the index of the U, V and W hit in the given lists
    time: Tensor  # (n,) the mean of the three times, weighted by 1 / width²
    chi2: Tensor  # (n,) the sum over the three hits of ((their time - time) / width)²

    def __len__(self) -> int:
        return len(self.cell)

    def __repr__(self) -> str:
        return f"SpacePoints({len(self):,} points)"


class _Crossings(NamedTuple):
    """A map's cells, grouped by their U and V channel. Channels are ranked by ID in their plane.

    U channel u crosses only V channels from `low[u]` to `high[u]`. With V channel v, it has the
    entries from `starts[i]` to `starts[i + 1]` of `cell` and `w`, where `i = offset[u] + v`.
    """

    rank: Ints  # (C,) of each row
    low: Ints
    high: Ints
    offset: Ints
    starts: NDArray[np.int32]
    cell: NDArray[np.int32]
    w: NDArray[np.int32]


class _Hits(NamedTuple):
    """Some of the hits, in an order of their own."""

    number: Ints  # in the caller's lists
    plane: Ints
    rank: Ints
    time: Floats
    reach: Floats  # tolerance x width
    start: Floats  # time - reach, and a little earlier for the sake of rounding
    end: Floats


_crossings_of: WeakKeyDictionary[CellMap, _Crossings] = WeakKeyDictionary()


def _crossings(cells: CellMap) -> _Crossings:
    rank = np.zeros(len(cells.planes), np.int64)
    for plane in range(3):
        rows = np.flatnonzero(cells.planes == plane)
        rank[rows[cells.channel_ids[rows].argsort()]] = np.arange(len(rows))
    u, v, w = rank.astype(np.int32)[cells.cells_chans]
    low, high = np.full(len(rank), len(rank), np.int32), np.full(len(rank), -1, np.int32)
    np.minimum.at(low, u, v)
    np.maximum.at(high, u, v)
    lengths = (high - low + 1).clip(0).astype(np.int64)
    offset = lengths.cumsum() - lengths - low
    pair = offset[u] + v
    cell = pair.argsort(kind="stable").astype(np.int32)
    starts = np.r_[0, np.bincount(pair, minlength=lengths.sum()).cumsum()].astype(np.int32)
    return _Crossings(
        rank, low.astype(np.int64), high.astype(np.int64), offset, starts, cell, w[cell]
    )


@helper
def _agree(a: _Hits, i: int, b: _Hits, j: int) -> Any:
    return (a.time[i] - b.time[j]) ** 2 <= a.reach[i] ** 2 + b.reach[j] ** 2


def _search(
    table: _Crossings, uv: _Hits, w: _Hits, cursors: Ints, stops: Ints, out: Ints, most: int
) -> int:
    """Write points as (cell, U hit, V hit, W hit) while `out` has room, and count up to `most`.

    `uv` is sorted by start, and `w` by channel and then by start. A W channel's hits are those from
    its cursor to its stop; the cursor moves past hits that have ended.
    """
    count = 0
    for i in range(len(uv.time)):
        for j in range(i + 1, len(uv.time)):
            if uv.start[j] > uv.end[i]:
                break
            if uv.plane[i] == uv.plane[j]:
                continue
            a, b = (i, j) if uv.plane[i] == 0 else (j, i)
            u, v = uv.rank[a], uv.rank[b]
            if not (table.low[u] <= v <= table.high[u] and _agree(uv, a, uv, b)):
                continue
            end, pair = min(uv.end[i], uv.end[j]), table.offset[u] + v
            for entry in range(table.starts[pair], table.starts[pair + 1]):
                channel = table.w[entry]
                c, stop = cursors[channel], stops[channel]
                while c < stop and w.end[c] < uv.start[i]:
                    c = cursors[channel] = c + 1
                while c < stop and w.start[c] <= end:
                    if _agree(uv, a, w, c) and _agree(uv, b, w, c):
                        if count < out.shape[1]:
                            out[0, count], out[1, count] = table.cell[entry], uv.number[a]
                            out[2, count], out[3, count] = uv.number[b], w.number[c]
                        count += 1
                    c += 1
        if count > most:
            break
    return count


_search = kernel(_search)


def _listed(name: str, values: Tensor | ArrayLike, whole: bool) -> Tensor:
    try:
        values = values if isinstance(values, Tensor) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must have one entry a hit: {error}") from None
    if whole:
        values = as_integers(name, values)
    elif not isinstance(values, Tensor):
        if values.dtype.kind not in "iuf":
            raise InputError(f"{name} must be numbers, not {values.dtype}")
        single = values.dtype.kind == "f" and values.itemsize <= 4
        values = torch.from_numpy(values.astype("f4" if single else "f8"))
    if values.ndim != 1:
        raise InputError(f"{name} must have one entry a hit, not the shape {tuple(values.shape)}")
    if values.is_complex() or values.dtype == torch.bool:
        raise InputError(f"{name} must be real, not {values.dtype}")
    return values if whole or values.is_floating_point() else values.double()


def _checked_hits(cells: CellMap, rank: Ints, given: list[Tensor], tolerance: float) -> _Hits:
    ids = given[0].long().numpy(force=True)
    time, width = (x.double().numpy(force=True) for x in given[1:])
    if not len(ids) == len(time) == len(width):
        raise InputError(f"{len(ids)} channel_ids, but {len(time)} times and {len(width)} widths")
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < inf):
        raise InputError(f"tolerance must be a number of widths, at least 0, not {tolerance!r}")
    rows, known = rows_of(cells.channel_ids, ids), cells.channel_ids
    unknown = f"which the map does not have (its IDs are from {known.min()} to {known.max()})"
    for wrong, what, values, cause in [
        (rows < 0, "channel", ids, unknown),
        (~np.isfinite(time), "time", time, "which is not finite"),
        (~np.isfinite(width), "width", width, "which is not finite"),
        (width < 0, "width", width, "which is negative"),
        (abs(time) >= _LARGEST, "time", time, "which float64 rounds: subtract the event's start"),
        (width >= _LARGEST, "width", width, "which is over 2^53"),
    ]:
        for hit in np.flatnonzero(wrong)[:1]:
            others = f"; so it is for {wrong.sum():,} hits in all" if wrong.sum() > 1 else ""
            raise InputError(f"hit {hit} has the {what} {values[hit]}, {cause}{others}")
    reach = float(tolerance) * width
    wide = reach + 1e-12 * (reach + np.abs(time))
    planes = cells.planes[rows].astype(np.int64)
    return _Hits(np.arange(len(ids)), planes, rank[rows], time, reach, time - wide, time + wide)


def _points(table: _Crossings, hits: _Hits) -> Ints:
    """(4, n): the cell and the three hits of each point."""
    uv, w = np.flatnonzero(hits.plane < 2), np.flatnonzero(hits.plane == 2)
    uv, w = uv[hits.start[uv].argsort(kind="stable")], w[np.lexsort((hits.start[w], hits.rank[w]))]
    induced, collected = (_Hits._make(field[order] for field in hits) for order in (uv, w))
    first = collected.rank.searchsorted(np.arange(len(table.rank) + 1))
    most = int(min(available_memory() / BYTES_A_POINT, 2**40))
    count = min(_FIRST_GUESS * len(hits.time), most)
    while True:
        out = np.empty((4, count), np.int64)
        count = _search(table, induced, collected, first.copy(), first[1:], out, most)
        if count > most:
            raise InputError(
                f"these hits give over {most:,} space points, more than the memory available "
                "holds; lower the tolerance, or check that times and widths have the same unit"
            )
        if count <= out.shape[1]:
            return out[:, :count].copy()


def match_hits(
    cells: CellMap,
    channel_ids: Tensor | ArrayLike,
    times: Tensor | ArrayLike,
    widths: Tensor | ArrayLike,
    tolerance: float = 2.0,
) -> SpacePoints:
    """Find each cell and triple of hits on its channels in which every two hits differ in time by
    at most `tolerance * hypot(their widths)`.

    The three lists have one entry a hit, in any order. Times and widths share any one unit, and the
    planes' offsets must already be taken out of the times. The search runs on the CPU; the result
    is on the device of `times`, and its `time` and `chi2` have gradients.
    """
    if not isinstance(cells, CellMap):
        raise InputError(f"cells must be a CellMap, not {type(cells).__name__}")
    ids = _listed("channel_ids", channel_ids, True)
    time, width = _listed("times", times, False), _listed("widths", widths, False)
    if cells not in _crossings_of:
        _crossings_of[cells] = _crossings(cells)
    table = _crossings_of[cells]
    found = _points(table, _checked_hits(cells, table.rank, [ids, time, width], tolerance))
    points = torch.from_numpy(found).to(time.device)
    cell, hits = points[0], points[1:]

    # A hit with no width fixes the time. Its weight is finite, and its own term of chi² is 0.
    weights = width.to(time.device, torch.float64).clamp(1e-70, 1e70).pow(-2).take(hits)
    each = time.double().take(hits)
    lags = each - each.gather(0, weights.detach().max(0, keepdim=True).indices)
    mean = (lags * weights).sum(0) / weights.sum(0)
    chi2 = ((lags - mean).square() * weights).sum(0)
    return SpacePoints(cell, hits, (each[0] - lags[0] + mean).to(time.dtype), chi2.to(time.dtype))
