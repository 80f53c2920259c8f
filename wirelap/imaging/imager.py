"""`Imager`: from a frame to its charge in 3D.

It checks and rebins the frame, and hands it to the solver one window of slices at a time.
`wirelap image` and users call it; `solver/window.py` has the method.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wirelap.data import Frame
from wirelap.errors import InputError, naming
from wirelap.geometry import CellMap
from wirelap.geometry.wires import Ints
from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Window, chosen, pick
from wirelap.imaging.solver.window import Scales, solve_window
from wirelap.memory import check_memory
from wirelap.projection import ActiveCells, Projector
from wirelap.projection.backends.solving import solving_for

WINDOW = 300  # voxels of the blocks, at most: about 4,800 ticks
_MARGIN = 3  # more at each side, which are solved and left to the next window
_MOST_AT_ONCE = 8  # windows, each on a thread
# Forty cosmic rays light 0.07 of the pixels, and noise 0.5 or more. Tracks light less of W.
_MOST_LIT, _MOST_LIT_ON_W = 0.6, 0.45
_BRIEF = 12.0  # µs, in which one track in the anode's plane can light more than that
_MOST_ELECTRONS = 1e11  # in a pixel, so that their sums fit 64-bit integers


@dataclass(frozen=True, eq=False, repr=False)
class Image:
    """The n pairs of one event that hold charge. Tensors are on the imager's device.

    Attributes:
        points: `(n, 3)` float32 in mm.
        electrons: `(n,)` float32, above 0, summed over a pair's `rebin` ticks.
        active: the same pairs, whose `tick` is a column of the rebinned frame.
        residual: `(C, columns)`: the frame's electrons, summed alike, less
            `active.scatter(electrons)`. Negative where a channel is dead, or lost a track.
        measured: `(3,)` float64, the frame's electrons on U, V and W.
        explained: `(3,)` float64, the share of each that the image accounts for; 1 of none.
    """

    points: Tensor
    electrons: Tensor
    active: ActiveCells
    residual: Tensor
    measured: Tensor
    explained: Tensor

    def __len__(self) -> int:
        return len(self.electrons)

    def __repr__(self) -> str:
        return f"Image({len(self):,} points, {float(self.electrons.sum()):,.0f} electrons)"


class _Solved(NamedTuple):
    """One window's part of an image."""

    keys: Tensor  # column * cells + cell, ascending
    electrons: Tensor
    residual: Tensor
    totals: Tensor  # (2, 3): each plane's measured and explained electrons


class Imager(nn.Module):
    """Solves for the charge in 3D that explains a frame's three planes.

    Args:
        cells: the map.
        rebin: how many ticks make one slice of the image.
        drift_speed: in mm/µs.
        t0: when the charge began to drift, in µs.
        threshold: a tick with no more electrons than this counts as empty.
        check: whether to refuse a frame that is mostly noise.
    """

    def __init__(
        self,
        cells: CellMap,
        rebin: int = 4,
        drift_speed: float = 1.6,
        t0: float = 0.0,
        *,
        threshold: float = 0.0,
        check: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(cells, CellMap) or not len(cells):
            raise InputError(f"cells must be a CellMap with cells in it, not {cells!r:.80}")
        if not isinstance(rebin, int | np.integer) or rebin < 1:
            raise InputError(f"rebin must be a whole number from 1 up, not {rebin!r}")
        for name, value in {"drift_speed": drift_speed, "t0": t0, "threshold": threshold}.items():
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value!r}")
        if drift_speed <= 0:
            raise InputError(f"drift_speed must be above 0 mm/µs, not {drift_speed}")
        self.rebin, self.drift_speed, self.t0 = int(rebin), float(drift_speed), float(t0)
        self.threshold, self.check = max(float(threshold), 0.0), check
        self._channel_ids, self._dead = cells.channel_ids, cells.dead
        self.projector, self._grids = Projector(cells), Grids(cells)

    def extra_repr(self) -> str:
        return f"rebin={self.rebin}, drift_speed={self.drift_speed}, t0={self.t0}"

    def _accept(self, frame: Frame | Tensor | ArrayLike) -> tuple[Tensor, Frame]:
        """The frame's (C, T) values, and the frame on the map's rows, for its times and mask."""
        ids, given = self._channel_ids, frame
        if isinstance(frame, Frame):
            if frame.dead.shape != frame.data.shape[-2:] or not frame.tick > 0:
                raise InputError(
                    f"a frame's `dead` must have its values' shape, {frame.data.shape[-2:]}, "
                    f"and its `tick` be above 0; they are {frame.dead.shape} and {frame.tick:g}"
                )
            frame = frame.on_rows(ids)
            if len(frame.absent) == len(ids) and frame is not given:
                raise InputError(f"{given!r} has none of the map's channels")
            if frame.data.ndim == 3 and len(frame.data) > 1:
                raise InputError(f'the frame has the tags {frame.tags}; give one, such as "gauss"')
            given = frame.data[0] if frame.data.ndim == 3 else frame.data
        if not isinstance(given, Tensor):
            array = np.asarray(given)
            if array.dtype.kind not in "iuf":
                raise InputError(
                    f"frame must be a Frame or an array of electrons, not {given!r:.80}"
                )
            given = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
        if (
            given.ndim != 2
            or len(given) != len(ids)
            or given.dtype == torch.bool
            or given.is_complex()
        ):
            raise InputError(
                f"frame must hold electrons, as ({len(ids)} channels, ticks), "
                f"not {given.dtype} {tuple(given.shape)}"
            )
        if not isinstance(frame, Frame):
            frame = Frame(0, np.zeros((0, 0), np.float32), ids, np.zeros((0, given.shape[1]), bool))
        device = self._grids.order.device
        return given.detach().to(device, torch.float32).contiguous(), frame

    @torch.no_grad()
    def forward(self, frame: Frame | Tensor | ArrayLike) -> Image:
        """Image a `Frame`, or `(C, T)` electrons in ticks of 0.5 µs from time 0."""
        data, frame = self._accept(frame)
        rows = np.flatnonzero(frame.dead.any(axis=1))
        # Rebinning only the rows with dead ticks gives their mask, and the times of all.
        dead = frame.dead[rows]
        few = replace(frame, data=np.zeros(dead.shape, np.float32), dead=dead).rebinned(self.rebin)
        scales = Scales.of(few.tick / 1000 * self.drift_speed, few.tick / 1000)
        channels, columns = len(data), few.dead.shape[1]
        check_memory(4 * channels * columns, "the image's residual")
        # NumPy asks for huge pages, which are far quicker to fill.
        residual = torch.from_numpy(np.empty((channels, columns), np.float32)).to(data.device)
        # Two windows where one would do let a second thread help. More would cost one thread time.
        units, solved = -(-columns // scales.coarse), dict[int, _Solved]()
        parts = max(-(-units // WINDOW), 2 * (3 * units > WINDOW))

        def solve(part: int) -> None:
            low, high = (units * k // parts for k in (part, part + 1))
            start, stop = scales.coarse * low, min(scales.coarse * high, columns)
            first = scales.coarse * max(low - _MARGIN, 0)
            length = scales.coarse * min(high + _MARGIN, units) - first
            ticks = (few.first_tick + np.array([start, stop])) * self.rebin
            with naming(f"ticks {ticks[0]} to {ticks[1]}"):
                window = self._window(data, frame, first, length, rows, few)
                solved[part] = self._solve(
                    window, scales, first, slice(start - first, stop - first)
                )

        totals, done = data.new_zeros(2, 3, dtype=torch.float64), 0
        found = [(data.new_zeros(0, dtype=torch.int64), data.new_zeros(0))]
        at_once = min(torch.get_num_threads(), _MOST_AT_ONCE)
        for batch in (range(parts)[k : k + at_once] for k in range(0, parts, at_once)):
            solving_for(data.device).each(solve, batch)
            for keys, electrons, left, charges in map(solved.pop, batch):
                residual[:, done : done + left.shape[1]] = left
                totals, done = totals + charges, done + left.shape[1]
                found.append((keys, electrons))

        keys, electrons = map(torch.cat, zip(*found, strict=True))
        cells = self.projector.n_cells
        active = ActiveCells.of_pairs(self.projector, keys % cells, keys // cells, columns)
        points = active.drifted(self.drift_speed * (few.drift_times - self.t0))
        shares = (totals[1] / totals[0]).nan_to_num_(1.0).clamp_(max=1)
        return Image(points, electrons, active, residual, totals[0], shares)

    def _window(
        self, data: Tensor, frame: Frame, first: int, length: int, rows: Ints, few: Frame
    ) -> Window:
        """That many slices from column `first`. `few` is the rebinned frame's `rows`."""
        charge = data.new_zeros(len(data) + 1, length)
        gaps, dead = torch.ones_like(charge, dtype=torch.bool), np.zeros(charge.shape, bool)
        lead = frame.first_tick % self.rebin - first * self.rebin
        backend = solving_for(data.device)
        backend.rebin_above(data, lead, self.rebin, self.threshold, charge[:-1], gaps[:-1])
        if frame.rebin > 1:  # It holds means.
            charge *= frame.rebin
        mask = few.dead[:, first : first + length]
        dead[rows, : mask.shape[1]] = mask
        dead[np.r_[self._dead, True], : mask.shape[1]] = True
        window = Window(charge, torch.from_numpy(dead).to(data.device), gaps)
        places = chosen(window.dead).long()
        charge.view(-1).index_fill_(0, places, 0)
        gaps.view(-1).index_fill_(0, places, True)

        if not charge.amax() <= _MOST_ELECTRONS:
            row, column = (~(charge <= _MOST_ELECTRONS)).nonzero()[0].tolist()
            raise InputError(
                f"channel {self._channel_ids[row]} holds {float(charge[row, column]):g} electrons "
                f"near tick {(few.first_tick + first + column) * self.rebin}; a frame must have "
                f"no NaN or infinity, and at most {_MOST_ELECTRONS:g} in a slice"
            )
        return window

    def _solve(self, window: Window, scales: Scales, first: int, own: slice) -> _Solved:
        """The result in the slices `own` of a window that starts at column `first`."""
        grids, charge = self._grids, window.charge
        dead, on_rows = chosen(window.dead).long(), charge[:, own].sum(1)
        if self.check and own.stop * scales.time > _BRIEF:
            _refuse_noise(charge[:, : own.stop], grids.cells.planes)
        with naming("the frame is too busy"):
            solved = solve_window(grids, window, scales)

        pixels, pairs = solved.pixels, solved.pairs
        inside = (pixels.slices >= own.start) & (pixels.slices < own.stop)
        measured = solved.measured * ~pick(window.dead, pixels.places)
        explained = solved.over_wires(solved.sums).minimum(measured) * inside
        totals = torch.stack(
            [_by_plane(on_rows, grids.cells.planes), _by_plane(explained, pixels.planes)]
        )
        charge.view(-1).index_fill_(0, dead, 0).index_add_(0, pixels.places, -solved.sums)

        pairs = pairs.subset(chosen(pick(inside, pairs.w)))
        keys = (pairs.slice.long() + first) * self.projector.n_cells + pick(grids.order, pairs.cell)
        keys, order = keys.sort()
        return _Solved(keys, pick(pairs.charge, order), charge[:-1, own], totals)


def _refuse_noise(charge: Tensor, planes: Tensor) -> None:
    lit = pick(planes, chosen(charge > 0) // charge.shape[1])
    share = len(lit) / charge.numel()
    on_w = int((lit == 2).sum()) / int((planes == 2).sum()) / charge.shape[1]
    if share > _MOST_LIT or on_w > _MOST_LIT_ON_W:
        raise InputError(
            f"{share:.0%} of the frame holds charge, so it is mostly noise. Use signal-processed "
            'frames (the tag "gauss"), a threshold above the noise, or a smaller rebin. To image '
            "it as it is, give --no-check or check=False"
        )


def _by_plane(values: Tensor, planes: Tensor) -> Tensor:
    return torch.stack(
        [(values * (planes == plane)).sum(dtype=torch.float64) for plane in range(3)]
    )
