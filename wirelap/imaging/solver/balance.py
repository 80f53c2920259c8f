"""Finds charges for some pairs that explain their pixels and lie close together in 3D.

`window.py` runs it on blocks and then on cells, with other `Settings`. A **step** multiplies each
pair's charge by the square root of measured over predicted charge, for each of its three pixels.
This is the simultaneous multiplicative algebraic reconstruction technique (SMART), here with
momentum. Many sets of charges explain the same pixels. So a **round** first moves each W pixel's
charge towards those of its pairs that have more charge around them, and then takes a few steps.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.imaging.solver.grids import Grid
from wirelap.imaging.solver.pixels import Pairs, Pixels, Window, chosen, pick
from wirelap.imaging.solver.voxels import Voxels
from wirelap.projection.backends.solving import solving_for

_TINY = 1e-20  # keeps 0 / 0 from giving NaN


class Settings(NamedTuple):
    """Charges are in electrons. A ratio is a pixel's measured over its predicted charge."""

    first_steps: int  # before the first round
    rounds: int
    steps: int  # in each round
    prune_at: tuple[int, ...]  # the rounds before which faint pairs are dropped
    faint: float  # as a share of the charge on a pair's W pixel
    noise: float  # added to both sides of a ratio
    most: float  # the greatest ratio, so that a ghost cannot take up whatever charge is left
    unseen: float  # the least ratio of a dead U or V pixel. That of a dead W pixel is 1.
    dense: tuple[float, float]  # the charge around a pair that halves it: first and last round
    side: float  # the weight of a neighbouring voxel in that charge
    regain: float  # the greatest factor by which a W pixel then gets its charge back
    wire_spread: float = 0.0  # the share of a U or V pixel's charge that each next wire shows
    time_spread: float = 0.0  # and of any pixel's charge that each next slice shows
    baseline: float = 0.0  # how far a baseline that U or V has lost is made up for


class Balance:
    """Some pairs, whose charges `solve` brings into balance with a window's.

    Attributes:
        pairs: with the numbers of their `pixels`.
        measured, sums: each pixel's charge in the window, and in the pairs.
    """

    def __init__(
        self, grid: Grid, window: Window, pairs: Pairs, settings: Settings, voxel: int
    ) -> None:
        """A voxel has `voxel` slices."""
        self._grid, self._settings, self._voxel = grid, settings, voxel
        self._backend = solving_for(window.charge.device)
        touched = torch.zeros_like(window.dead)
        for places in pairs[3:]:
            touched.view(-1).index_fill_(0, places.long(), True)
        self.pixels = pixels = Pixels(grid, touched)
        self.pairs = Pairs(*pairs[:3], *map(pixels.find, pairs[3:]))
        self._voxels: Voxels | None = None

        self.measured = pick(window.charge, pixels.places)
        self._dead, induction = pick(window.dead, pixels.places), pixels.planes < 2
        self._least = torch.where(induction, settings.unseen, 1.0) * self._dead
        self._gaps = pick(window.gaps, pixels.places) & induction
        self._across = [side.where(induction, pixels.own) for side in pixels.across]
        self.sums = self._rescale(self.measured, (), self.pairs[3:])

    def _rescale(
        self, factors: Tensor, sources: tuple[Tensor, ...], targets: tuple[Tensor, ...]
    ) -> Tensor:
        return self._backend.rescale(self.pairs.charge, factors, sources, targets, self.pixels.size)

    def over_wires(self, values: Tensor) -> Tensor:
        """Blur U and V over their wires, as signal processing has blurred the measured charge."""
        share, (before, after) = self._settings.wire_spread, self._across
        return self._backend.mix(values, before, after, 1 - 2 * share, share) if share else values

    def _blurred(self, values: Tensor) -> Tensor:
        values, share = self.over_wires(values), self._settings.time_spread
        along = self.pixels.along
        return self._backend.mix(values, *along, 1 - 2 * share, share) if share else values

    def _around(self) -> tuple[Tensor, Tensor]:
        """The charge around each voxel, and each pair's voxel."""
        self._voxels = voxels = self._voxels or Voxels(self._grid, self.pairs, self._voxel)
        return voxels.around(self.pairs.charge, self._settings.side), voxels.of_pairs

    def _favour_dense(self, dense: float) -> None:
        (around, voxel), w = self._around(), (self.pairs.w,)
        left = self._rescale(around / (around + dense), (voxel,), w).add_(_TINY)
        regained = (self.sums / left).clamp_(max=self._settings.regain)
        self.sums = self._rescale(regained, w, self.pairs[3:])

    def _baseline(self) -> list[tuple[Tensor, Tensor]]:
        """For each pixel, the first and the last pixel of its pulse, each with a weight.

        Signal processing subtracts from each pulse of U and V the straight line between its ends.
        So charge that is predicted at its ends, where none is measured, was lost all along it.
        """
        own, (before, after) = self.pixels.own, self.pixels.along
        is_end = self._gaps | (before == own) | (after == own)
        ends, count = chosen(is_end), is_end.cumsum(0, dtype=torch.int32)
        first, last = pick(ends, count - 1), pick(ends, count - is_end.int())
        late = (own - first).float() / (last - first).clamp_(min=1)
        weight = self._gaps.float() * self._settings.baseline
        return [(first, (1 - late) * pick(weight, first)), (last, late * pick(weight, last))]

    def solve(self) -> None:
        settings, measured = self._settings, self.measured + self._settings.noise
        baseline = self._baseline() if settings.baseline else []
        predicted, factors = measured, torch.ones_like(measured)

        def step(first: bool) -> None:
            nonlocal predicted, factors
            wanted = measured
            if baseline and not first:
                excess = (predicted - measured).clamp_(min=0)
                for end, weight in baseline:
                    wanted = pick(excess, end).mul_(weight).add_(wanted)
            predicted = self._blurred(self.sums) + settings.noise
            ratios = (wanted / predicted).clamp_(max=1e3 if first else settings.most)
            # A dead pixel holds a lower bound: a bridge, or the live rows that it merges.
            ratios = self._blurred(ratios.clamp_(min=self._least))
            factors = (ratios if first else ratios.mul_(factors)).sqrt_()
            self.sums = self._rescale(factors, self.pairs[3:], self.pairs[3:])

        for _ in range(settings.first_steps):
            step(first=True)
        low, high = settings.dense
        for number in range(settings.rounds):
            if number in settings.prune_at:
                self.prune(settings.faint)
            self._favour_dense(low * (high / low) ** (number / (settings.rounds - 1)))
            for _ in range(settings.steps):
                step(first=False)

    def prune(self, share: float, alone: float = 0.0) -> None:
        """Drop the pairs with no more than a share of their W pixel's charge, and those on a dead
        W pixel with under `alone` around them, which noise on U and V would explain."""
        keep = self.pairs.charge > pick(self.sums * share, self.pairs.w)
        if alone:
            around, voxel = self._around()
            keep &= pick(around > alone, voxel) | pick(~self._dead, self.pairs.w)
        kept = chosen(keep)
        self.pairs = self.pairs.subset(kept)
        if self._voxels:
            self._voxels.of_pairs = pick(self._voxels.of_pairs, kept)

    def match_collection(self, most: float) -> None:
        """Scale the pairs of each live W pixel to its charge, but by no more than `most`. Then drop
        those with less than one electron."""
        w = (self.pairs.w,)
        ratios = self.measured / self._rescale(self.sums, (), w).add_(_TINY)
        self._rescale(ratios.clamp_(max=most).clamp_(min=self._dead), w, w)
        self.pairs, self._voxels = self.pairs.subset(chosen(self.pairs.charge >= 1)), None
        self.sums = self._rescale(self.sums, (), self.pairs[3:])
