"""How much charge lies around each pair in 3D: the solver's measure of continuity.

A **voxel** is one site of a grid during a few slices. Only those that hold a pair are listed.
"""

import torch
from torch import Tensor

from wirelap.imaging.solver.grids import Grid
from wirelap.imaging.solver.pixels import Pairs, add_up, pick
from wirelap.projection.backends.solving import solving_for


class Voxels:
    """The voxels of some pairs, `slices` long. `of_pairs` is the voxel of each pair."""

    def __init__(self, grid: Grid, pairs: Pairs, slices: int) -> None:
        self._backend = solving_for(pairs.cell.device)
        times = pairs.slice // slices if slices > 1 else pairs.slice
        if (int(times.max()) + 1 if len(times) else 0) * grid.site_count >= 2**31:
            times = times.long()  # which takes twice as long to sort
        keys, order = (times * grid.site_count + pick(grid.sites, pairs.cell)).sort()
        first = torch.ones_like(keys, dtype=torch.bool)
        torch.ne(keys[1:], keys[:-1], out=first[1:])
        numbers = first.cumsum(0, dtype=torch.int32).sub_(1)
        self.of_pairs = torch.empty_like(numbers).index_copy_(0, order, numbers)
        keys = pick(keys, self._backend.chosen(first)).long()
        # One more voxel stays empty, and stands for every neighbour that is missing.
        self.size = len(keys) + 1
        self._links = [self._backend.links(keys, n) for n in (1, grid.stride, grid.site_count)]

    def around(self, charge: Tensor, side: float) -> Tensor:
        """The pairs' charge in the 3 x 3 x 3 around each voxel. A step aside weighs `side`."""
        charge = add_up(charge, self.of_pairs, self.size)
        for links in self._links:
            charge = self._backend.mix(charge, *links, 1.0, side)
        return charge
