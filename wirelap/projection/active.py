"""The (cell, tick) pairs that a frame of hits lights, for sparse and graph networks."""

import os
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection import arguments
from wirelap.projection.arguments import Values
from wirelap.projection.backends import backend_for
from wirelap.projection.index import PersistentIndex
from wirelap.projection.plan import LIMIT, Plan

# The peak for finding a pair, listing it and planning its three entries.
BYTES_A_PAIR = 128


class Positions(NamedTuple):
    """Where cells lie: `centers` (N, 3) in mm, `face` (N,), and each face's `drift` (faces, 3)."""

    centers: NDArray[np.floating]
    face: NDArray[np.integer]
    drift: NDArray[np.floating]


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class ActiveCells:
    """The pairs whose three channels are all hit, sorted by `batch`, `tick` and `cell` (int64)."""

    def __init__(self, plan: Plan, dim: int, hits: Tensor, positions: Positions | None) -> None:
        layout = arguments.frame_layout("hits", hits, plan.entries, dim, arguments.BOOL)
        if hits.ndim not in (2, 3) or len(layout.after) > 1:
            raise InputError(
                "hits must end in a channel and a tick axis, with at most one batch axis before "
                f"them, but has shape {tuple(hits.shape)} with its channels along dim={dim}"
            )
        self._plan, self._positions, self._shape = plan, positions, tuple(hits.shape)
        self._ticks_last = len(layout.after) == 1
        self._ticks = hits.shape[-1 if self._ticks_last else -2]
        if plan.cells and hits.numel():
            columns, self.cell = backend_for(hits.device).active(
                plan, layout.fold(hits), self._admit
            )
        else:
            columns = self.cell = hits.new_zeros(0, dtype=torch.int64)
        if hits.ndim == 2:
            self.batch, self.tick = torch.zeros_like(columns), columns
        else:
            self.batch, self.tick = columns // max(self._ticks, 1), columns % max(self._ticks, 1)

    def _admit(self, pairs: int) -> None:
        room = min(_memory(self._plan.index.device) // BYTES_A_PAIR, LIMIT // 3)
        if pairs > room:
            raise InputError(
                f"these hits light {pairs:,} (cell, tick) pairs, and memory holds {room:,}; "
                "raise the threshold, or pass fewer ticks at a time"
            )

    def __len__(self) -> int:
        return len(self.cell)

    def __repr__(self) -> str:
        return f"ActiveCells({len(self)} pairs of hits with shape {self._shape})"

    @cached_property
    def _index(self) -> PersistentIndex:
        """Each pair's three places in the flattened hits."""
        size, ticks = self._plan.size, self._ticks
        index = self._plan.index
        # torch cannot index uint16 on every device, but int16 has the same bits.
        narrow = index.dtype == torch.uint16
        rows = (index.view(torch.int16) if narrow else index)[:, self.cell].view(index.dtype).long()
        within = rows * ticks + self.tick if self._ticks_last else self.tick * size + rows
        return PersistentIndex(within + self.batch * (size * ticks), int(np.prod(self._shape)))

    def gather(self, frame: Tensor) -> tuple[Tensor, ...]:
        """Read each pair's three channels, as three tensors (features..., pairs).

        `frame` is shaped like the hits, with any feature axes before its channels and ticks:
        (features..., C, T), or (batch, features..., C, T).
        """
        arguments.check_tensor("frame", frame, self._plan.entries, arguments.FLOATS)
        batch, shape = self._shape[:-2], tuple(frame.shape)
        if frame.ndim < len(self._shape) or shape[: len(batch)] + shape[-2:] != self._shape:
            raise InputError(f"frame has shape {shape}, but the hits had {self._shape}")
        flat = frame.movedim(0, -3).flatten(-3) if batch else frame.flatten(-2)
        return tuple(self._index.gather(flat))

    def scatter(self, values: Values, reduce: str = "sum") -> Tensor:
        """Send (features..., pairs), or a list of three such, back to a frame as `gather` takes."""
        frame: Tensor = self._index.scatter(values, reduce).unflatten(-1, self._shape)
        return frame.movedim(-3, 0) if len(self._shape) == 3 else frame

    def points(self, drift_speed: float, tick_times: Tensor | ArrayLike) -> Tensor:
        """Each pair's position, (pairs, 3) float32 in mm.

        `tick_times`, (T,), is how long the charge seen at each tick had drifted, and `drift_speed`
        is in mm for each unit of that time.
        """
        if self._positions is None:
            raise InputError("points need a Projector made from a CellMap, not from cells_chans")
        times = torch.as_tensor(tick_times, dtype=torch.float64).cpu().numpy(force=True)
        if times.shape != (self._ticks,):
            raise InputError(
                f"tick_times has shape {times.shape}; the hits had {self._ticks} ticks"
            )
        centers, face, drift = self._positions
        cell, tick = self.cell.cpu().numpy(), self.tick.cpu().numpy()
        points = centers[cell] + drift[face[cell]] * (drift_speed * times[tick, None])
        return torch.from_numpy(points.astype(np.float32)).to(self.cell.device)
