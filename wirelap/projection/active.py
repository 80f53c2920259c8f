"""The (cell, tick) pairs that a frame of hits lights, for imaging and for sparse networks.

`Projector.active` makes an `ActiveCells`, whose pairs a backend finds. Its gather and scatter are
those of a `PersistentIndex` from the pairs into the flattened frame.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError, naming
from wirelap.memory import check_memory
from wirelap.projection import arguments
from wirelap.projection.backends import backend_for
from wirelap.projection.index import PersistentIndex
from wirelap.projection.inputs import Array, Arrays, tensors
from wirelap.projection.plan import LIMIT, Plan

# The most memory that a pair takes while it is found, listed and its three entries are planned.
BYTES_A_PAIR = 128
# No TPC drifts this many mm in one tick, or in all. Times in ns with a speed in mm/µs do.
LONGEST_TICK, LONGEST_DRIFT = 300, 100_000


class Positions(NamedTuple):
    """Where cells lie: `centers` (N, 3) in mm, `face` (N,), and each face's `drift` (faces, 3)."""

    centers: NDArray[np.floating]
    face: NDArray[np.integer]
    drift: NDArray[np.floating]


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
        """Refuse too many pairs, once they are counted and before memory is taken for them."""
        device, most = self._plan.index.device, LIMIT // 3
        advice = "raise the threshold, or pass fewer ticks at a time"
        with naming(f"these hits light {pairs:,} (cell, tick) pairs; {advice}"):
            if device.type == "cuda":
                most = min(
                    most, torch.cuda.get_device_properties(device).total_memory // BYTES_A_PAIR
                )
            else:
                check_memory(pairs * BYTES_A_PAIR, "listing them")
            if pairs > most:
                raise InputError(f"the limit on this device is {most:,}")

    def __len__(self) -> int:
        return len(self.cell)

    def __repr__(self) -> str:
        return f"ActiveCells({len(self)} pairs of hits with shape {self._shape})"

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
        if self._positions is None:
            raise InputError("points need a Projector made from a CellMap, not from cells_chans")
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
        centers, face, drift = self._positions
        cell, tick = self.cell.cpu().numpy(), self.tick.cpu().numpy()
        points = centers[cell] + drift[face[cell]] * drifted[tick, None]
        return torch.from_numpy(points.astype(np.float32)).to(self.cell.device)
