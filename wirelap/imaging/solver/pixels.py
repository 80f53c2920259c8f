"""The solver's data: a window of slices, some pairs in it, and the pixels that those touch.

A **slice** is `rebin` ticks, and a **pixel** is one row in one slice. Under a tenth of the pixels
matter, so the solver lists those, with their neighbours, and leaves the rest of a window alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.imaging.solver.grids import Grid
from wirelap.projection.backends.solving import solving_for


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values.flatten()[index]`."""
    return solving_for(values.device).pick(values, index)


def chosen(mask: Tensor) -> Tensor:
    """The int32 places where a flattened mask is true, in order."""
    return solving_for(mask.device).chosen(mask)


def add_up(values: Tensor, targets: Tensor, size: int) -> Tensor:
    """The sum of the values at each target, with the same bits on every run."""
    return solving_for(values.device).rescale(values, values, (), (targets,), size)


class Window(NamedTuple):
    """Some slices of a frame, each as (rows + 1, slices). The last row is empty and dead.

    A **place** is an index into the flattened arrays.
    """

    charge: Tensor  # electrons
    dead: Tensor
    gaps: Tensor  # where some tick of the slice holds no charge

    def places(self, grid: Grid, cell: Tensor, slices: Tensor) -> list[Tensor]:
        """The U, V and W pixel of some pairs."""
        return [slices.add(pick(rows, cell), alpha=self.charge.shape[1]) for rows in grid.rows]

    def blank(self, slices: Tensor) -> Tensor:
        """The places of the last row, which stand for the pixels of a plane that lost a track."""
        return slices + self.charge[:-1].numel()


class Pairs(NamedTuple):
    """n pairs of a slice and a grid's cell."""

    cell: Tensor
    slice: Tensor
    charge: Tensor
    u: Tensor  # the pair's three pixels: places in the window, or numbers in a `Pixels`
    v: Tensor
    w: Tensor

    def subset(self, index: Tensor) -> "Pairs":
        return Pairs(*(pick(values, index) for values in self))

    @staticmethod
    def joined(parts: Sequence["Pairs"]) -> "Pairs":
        return Pairs(*map(torch.cat, zip(*parts, strict=True)))


class Pixels:
    """The n true pixels of a (rows + 1, slices) mask, by row and then by slice.

    Attributes:
        places, rows, slices, planes: (n,) each.
        along, across: two (n,) each: the pixels before and after in time, and along the pitch.
            Where the mask has no such pixel, they name the pixel itself, as `own` does.
    """

    def __init__(self, grid: Grid, mask: Tensor) -> None:
        self.places, length = chosen(mask), mask.shape[1]
        self.size = len(self.places)
        self.rows = self.places // length
        self.slices = self.places - self.rows * length
        self.planes = pick(grid.planes, self.rows)
        self.own = torch.arange(self.size, dtype=torch.int32, device=mask.device)
        self._numbers = self.own.new_empty(mask.numel())  # set, and used, only where the mask is
        self._numbers.index_copy_(0, self.places.long(), self.own)

        follows = ((self.places.diff() == 1) & (self.slices[1:] > 0)).int()
        self.along = self.own.clone(), self.own.clone()
        self.along[0][1:] -= follows
        self.along[1][:-1] += follows
        beside = (self.slices.add(pick(rows, self.rows), alpha=length) for rows in grid.beside)
        before, after = (self.find(place).where(pick(mask, place), self.own) for place in beside)
        self.across = before, after

    def find(self, places: Tensor) -> Tensor:
        """The numbers of the pixels at these places."""
        return pick(self._numbers, places)
