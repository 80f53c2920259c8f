"""The (cell, tick) pairs that a frame of hits lights, for imaging and for sparse networks.

`Projector.active` calls `lit_by`, and a backend finds the pairs. Their gather and scatter are those
of a `PersistentIndex` from the pairs into the flattened frame. They are always sorted, so looking
one up, or finding its neighbours, is a search for a range.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError, naming
from wirelap.memory import check_memory
from wirelap.projection import arguments
from wirelap.projection.backends import backend_for, reference
from wirelap.projection.index import PersistentIndex
from wirelap.projection.inputs import Array, Arrays, as_integers, tensors
from wirelap.projection.plan import LIMIT, Plan
from wirelap.projection.torch_private import plain

# The most memory that a pair takes while it is found, listed and its three entries are planned.
BYTES_A_PAIR = 128
# And an edge: on a CPU, and where plain torch lists it.
BYTES_AN_EDGE = 24, 96
# No TPC drifts this many mm in one tick, or in all. Times in ns with a speed in mm/µs do.
LONGEST_TICK, LONGEST_DRIFT = 300, 100_000


class Positions(NamedTuple):
    """Where a map's cells lie. Pickles hold it, so a new field needs a default."""

    centers: NDArray[np.floating]  # (N, 3) in mm
    face: NDArray[np.integer]  # (N,)
    drift: NDArray[np.floating]  # (faces, 3)
    wires: NDArray[np.integer] | None = None  # (3, N); a coarse map has none


def _check_memory(device: torch.device, size: int, what: str) -> None:
    if device.type != "cuda":
        check_memory(size, what)
    elif size > (total := torch.cuda.get_device_properties(device).total_memory):
        raise InputError(f"{what} needs {size / 1e9:.3g} GB, and the GPU has {total / 1e9:.3g} GB")


def _admit_pairs(device: torch.device, count: int) -> None:
    advice = "raise the threshold, or pass fewer ticks at a time"
    with naming(f"these hits light {count:,} (cell, tick) pairs; {advice}"):
        _check_memory(device, count * BYTES_A_PAIR, "listing them")
        if count > LIMIT // 3:
            raise InputError(f"the limit is {LIMIT // 3:,}")


def _admit_edges(device: torch.device, count: int) -> None:
    what = f"with these `wires` and `ticks`, a graph of about {count:,} edges"
    _check_memory(device, count * BYTES_AN_EDGE[device.type != "cpu"], what)


def lit_by(hits: Tensor, plan: Plan, dim: int, positions: Positions | None) -> "ActiveCells":
    layout = arguments.frame_layout("hits", hits, plan.entries, dim, arguments.BOOL)
    if hits.ndim not in (2, 3) or len(layout.after) > 1:
        raise InputError(
            "hits must end in a channel and a tick axis, with at most one batch axis before "
            f"them, but has shape {tuple(hits.shape)} with its channels along dim={dim}"
        )
    columns = cell = hits.new_zeros(0, dtype=torch.int64)
    if plan.cells and hits.numel():
        admit = partial(_admit_pairs, hits.device)
        columns, cell = backend_for(hits.device).active(plan, layout.fold(hits), admit)
    return ActiveCells(plan, positions, tuple(hits.shape), bool(layout.after), columns, cell)


class ActiveCells:
    """The pairs whose three channels are all hit, sorted by `batch`, `tick` and `cell` (int64)."""

    def __init__(
        self,
        plan: Plan,
        positions: Positions | None,
        shape: tuple[int, ...],
        ticks_last: bool,
        columns: Tensor,
        cell: Tensor,
    ) -> None:
        """For `Projector.active`. `shape` is that of the hits, and a column `batch * T + tick`."""
        self._plan, self._positions, self._shape, self.cell = plan, positions, shape, cell
        self._ticks_last, self._ticks = ticks_last, shape[-1 if ticks_last else -2]
        if len(shape) == 2:
            self.batch, self.tick = torch.zeros_like(columns), columns
        else:
            self.batch, self.tick = columns // max(self._ticks, 1), columns % max(self._ticks, 1)

    @classmethod
    def of_pairs(cls, projector: Any, cell: Tensor, tick: Tensor, ticks: int) -> Self:
        """For `Imager`: int64 pairs that are already sorted, on a frame (C, ticks)."""
        return cls(projector._plan, projector._positions, (projector.size, ticks), True, tick, cell)

    def __len__(self) -> int:
        return len(self.cell)

    def __repr__(self) -> str:
        return f"ActiveCells({len(self)} pairs of hits with shape {self._shape})"

    def __getitem__(self, chosen: Array | Sequence[int] | slice) -> Self:
        """The pairs that a bool mask, a slice or ascending indices choose, in the same order."""
        (selector,) = tensors(self.cell, chosen)
        try:
            if isinstance(selector, Tensor) and selector.dtype != torch.bool:
                # torch would take uint8 for a mask, and refuse most other integers.
                selector = as_integers("indices", selector).long()
            kept = torch.arange(len(self), device=self.cell.device)[selector, ...]
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(f"that is no choice among {len(self):,} pairs: {error}") from None
        # To sort them here would silently part the pairs from features that are indexed alike.
        if kept.ndim != 1 or (kept.diff() <= 0).any():
            raise InputError("pairs stay sorted: choose them by a mask, or by ascending indices")
        columns = (self.batch * self._ticks + self.tick)[kept]
        like = self._plan, self._positions, self._shape, self._ticks_last
        return type(self)(*like, columns, self.cell[kept])

    def find(self, cell: ArrayLike, tick: ArrayLike, batch: ArrayLike | None = None) -> Tensor:
        """The int64 index of each (cell, tick) among the pairs, or -1. The arguments broadcast.

        A cell of -1, as `cells.find` gives for rows that share no cell, is simply not found.
        """
        batches = self._shape[0] if len(self._shape) == 3 else 1
        if batch is None and batches > 1:
            raise InputError(f"the hits had a batch of {batches}, so `find` needs `batch`")
        given = {"batch": 0 if batch is None else batch, "tick": tick, "cell": cell}
        parts = [as_integers(name, part).to(self.cell) for name, part in given.items()]
        try:
            torch.broadcast_tensors(*parts)
        except RuntimeError as error:
            raise InputError(f"batch, tick and cell differ in shape: {error}") from None
        # Whatever is out of range goes to a spare tick or cell, in which no pair lies.
        ticks, cells = self._ticks + 1, self._plan.cells + 1
        b, t, c = (
            x.clamp(-1, n) for x, n in zip(parts, (batches, ticks - 1, cells - 1), strict=True)
        )
        wanted = c.add(t.add(b, alpha=ticks), alpha=cells)
        keys = self.cell.add(self.tick, alpha=cells)
        if batches > 1:
            keys.add_(self.batch, alpha=ticks * cells)
        backend = backend_for(keys.device) if plain((keys, wanted)) else reference
        return backend.search(keys, wanted.flatten()).view(wanted.shape)

    def neighbors(self, wires: int = 1, ticks: int = 1) -> Tensor:
        """(2, E) int64, sorted: the edges between pairs of one batch and face whose ticks and three
        wire numbers differ by at most that much. They go both ways, and join no pair to itself."""
        for name, reach in (("wires", wires), ("ticks", ticks)):
            if not isinstance(reach, Integral) or reach < 0:
                raise InputError(f"{name} must be a whole number, at least 0, not {reach!r:.40}")
        if (positions := self._positions) is None or positions.wires is None:
            raise InputError(
                "neighbors need wire numbers, which a coarse map, bare rows and a Projector saved "
                "by wirelap 0.1.0 lack; make the Projector anew from a CellMap"
            )
        device, cell = self.cell.device, self.cell.cpu().numpy()
        if not len(cell):
            return self.cell.new_zeros(2, 0)
        found = tensors(self.cell, positions.face[cell], *positions.wires.take(cell, 1))
        face, u, v, w = (numbers.long() for numbers in found)
        # Batches are set further apart than any ticks, and faces than any wires.
        most = int(max(u.max(), v.max(), w.max())) + 1
        wires, ticks = min(int(wires), most), min(int(ticks), self._ticks)
        time, across = self.batch * 2 * self._ticks + self.tick, face * 2 * most + u
        # The sorted pairs are a tree: a tick has U wires, a U wire has V wires, and those have the
        # pairs. Two nodes are near only if their parents are, so the edges are refined down it.
        edges, parent = self.cell.new_zeros(2, 1), torch.zeros_like(time)
        is_first = torch.arange(len(cell), device=device) == 0
        near, admit = backend_for(device).near, partial(_admit_edges, device)
        for values, reach in ((time, ticks), (across, wires), (v, wires)):
            is_first[1:] |= values[1:] != values[:-1]
            nodes = is_first.nonzero()[:, 0]
            edges = near(edges, parent[nodes], values[nodes], reach, True, admit)
            parent = is_first.cumsum(0) - 1
        return near(edges, parent, w, wires, False, admit)

    @cached_property
    def _index(self) -> PersistentIndex:
        """Each pair's three places in the flattened hits."""
        index, size, ticks = self._plan.index, self._plan.size, self._ticks
        # torch cannot index uint16 on every device, but int16 has the same bits.
        narrow = index.dtype == torch.uint16
        rows = (index.view(torch.int16) if narrow else index)[:, self.cell].view(index.dtype).long()
        within = rows * ticks + self.tick if self._ticks_last else self.tick * size + rows
        return PersistentIndex(within + self.batch * (size * ticks), int(np.prod(self._shape)))

    def gather(self, frame: Array) -> tuple[Tensor, ...]:
        """Read each pair's three channels, as three tensors (features..., pairs).

        `frame` is shaped like the hits, with any feature axes before its channels and ticks:
        (features..., C, T), or (batch, features..., C, T).
        """
        (x,) = tensors(self.cell, frame)
        arguments.check_tensor("frame", x, self._plan.entries, arguments.FLOATS)
        batch, shape = self._shape[:-2], tuple(x.shape)
        if x.ndim < len(self._shape) or shape[: len(batch)] + shape[-2:] != self._shape:
            raise InputError(f"frame has shape {shape}, but the hits had {self._shape}")
        flat = x.movedim(0, -3).flatten(-3) if batch else x.flatten(-2)
        return tuple(self._index.gather(flat))

    def scatter(self, values: Arrays, reduce: str = "sum") -> Tensor:
        """Send (features..., pairs), or a list of three such, back to a frame as `gather` takes."""
        frame: Tensor = self._index.scatter(values, reduce).unflatten(-1, self._shape)
        return frame.movedim(-3, 0) if len(self._shape) == 3 else frame

    def points(self, drift_speed: float, tick_times: Tensor | ArrayLike) -> Tensor:
        """Each pair's position, (pairs, 3) float32 in mm.

        `tick_times`, (T,), is how long the charge seen at each tick had drifted, and `drift_speed`
        is in mm for each unit of that time. For a `Frame`: `points(1.6, frame.drift_times)`.
        """
        times = np.asarray(tick_times.tolist() if isinstance(tick_times, Tensor) else tick_times)
        if times.shape != (self._ticks,):
            raise InputError(
                f"tick_times has shape {times.shape}; the hits had {self._ticks} ticks"
            )
        drifted = np.multiply(drift_speed, times, dtype=np.float64)
        stepped = self._ticks > 1 and (np.abs(np.diff(drifted)) > LONGEST_TICK).all()
        if stepped or (np.abs(drifted) > LONGEST_DRIFT).any():
            raise InputError(
                f"drift_speed * tick_times runs from {drifted[0]:,.0f} to {drifted[-1]:,.0f} mm in "
                f"{self._ticks} ticks, so their units must differ. With a speed in mm/µs, pass "
                "frame.drift_times, which is in µs; frame.tick_times is in ns"
            )
        return self.drifted(drifted)

    def drifted(self, mm: NDArray[np.float64]) -> Tensor:
        """`points` for each tick's drift in mm, however long: `Imager` knows its own units."""
        if self._positions is None:
            raise InputError("points need a Projector made from a CellMap, not from cells_chans")
        centers, face, drift, _ = self._positions
        cell, tick = self.cell.cpu().numpy(), self.tick.cpu().numpy()
        points = centers[cell] + drift[face[cell]] * mm[tick, None]
        return torch.from_numpy(points.astype(np.float32)).to(self.cell.device)
