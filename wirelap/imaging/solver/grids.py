"""A map's cells at the solver's two scales, planned once for an `Imager`.

A **block** is a cell of the map that has about 18 mm of adjacent channels merged into each row.
The solver first decides which blocks hold charge, and then looks only at those blocks' cells.
Cells and blocks also lie on a lattice of U and V strips, whose neighbouring **sites** are found by
adding to a number.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats, Ints
from wirelap.projection import Projector

BLOCK = 18.0  # mm of pitch in a merged row
SITE = 4.5  # mm of pitch between the sites of cells


class Tables(nn.Module):
    """Arrays that follow `.to(device)`, and are no part of a `state_dict`."""

    def keep(self, **arrays: ArrayLike) -> None:
        for name, array in arrays.items():
            tensor = torch.from_numpy(np.ascontiguousarray(array))
            narrow = tensor.float() if tensor.is_floating_point() else tensor.int()
            self.register_buffer(name, narrow, persistent=False)


class Grid(Tables):
    """N cells or blocks on R rows, and one more row, R, which measures nothing."""

    rows: Tensor  # (3, N)
    areas: Tensor  # (N,) mm²
    sites: Tensor  # (N,): the next V strip is 1 more, and the next U strip `stride` more
    planes: Tensor  # (R + 1,); the last is 3
    beside: Tensor  # (2, R + 1): the rows before and after each along the pitch, or itself

    def __init__(
        self, rows: Ints, areas: Floats, lattice: list[Ints], planes: Ints, groups: list[Ints]
    ) -> None:
        """`lattice` is each cell's face, U strip and V strip."""
        super().__init__()
        # An unused strip at each end keeps the sites of two faces from being neighbours.
        faces, across, self.stride = (int(numbers.max(initial=0)) + 2 for numbers in lattice)
        self.site_count = faces * across * self.stride
        beside = np.tile(np.arange(len(planes) + 1), (2, 1))
        for group in groups:
            beside[0, group[1:]], beside[1, group[:-1]] = group[:-1], group[1:]
        sites = (lattice[0] * across + lattice[1]) * self.stride + lattice[2]
        self.keep(rows=rows, areas=areas, sites=sites, planes=np.r_[planes, 3], beside=beside)


class Grids(Tables):
    """The grids `blocks` and `cells`. The cells are sorted by block."""

    parents: Tensor  # (C + 1,) the merged row of each row
    order: Tensor  # (N,) each cell's number in the map
    starts: Tensor  # (blocks + 1,) the first cell of each block
    pitches: Tensor  # (C + 1,) mm
    crossings: Tensor  # (3, blocks): a line's three slopes, times these, sum to zero
    skipped: Tensor  # the W rows without a cell, between two that have some

    def __init__(self, cells: CellMap) -> None:
        super().__init__()
        pitch = np.array([plane.pitch for plane in cells.layout[0].planes])
        merged, per_site = (np.maximum(np.rint(mm / pitch), 1).astype(int) for mm in (BLOCK, SITE))
        parents = np.empty(len(cells.planes), np.int32)
        groups: list[Ints] = []
        for group in cells.groups:
            first = groups[-1][-1] + 1 if groups else 0
            parents[group] = first + np.arange(len(group)) // merged[cells.planes[group[0]]]
            groups.append(np.unique(parents[group]))
        planes = np.empty(parents.max() + 1, np.int64)
        planes[parents] = cells.planes

        # A wrapped row crosses a face more than once. So the cells of a block share, in each
        # plane, one run of adjacent wires on a merged row.
        faces = range(len(cells.layout))
        keys, strips = cells.face.astype(np.int64), []
        for plane in range(3):
            wires = [parents[cells.wire_rows(face, plane)] for face in faces]
            wire = np.cumsum([0, *map(len, wires)], dtype=np.int32)[cells.face] + cells.wires[plane]
            runs = np.concatenate([np.cumsum(np.diff(rows, prepend=-1) != 0) for rows in wires])
            keys = keys * (runs.max() + 1) + runs[wire]
            strip = np.concatenate([face.planes[plane].strip for face in cells.layout])
            strips.append(strip.astype(np.int32)[wire])
        order = keys.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        first, areas = order[starts], cells.areas[order]

        def lattice(chosen: Ints, steps: Ints) -> list[Ints]:
            return [cells.face[chosen], *(strips[k][chosen] // int(steps[k]) for k in range(2))]

        rows = cells.cells_chans.take(order, axis=1)
        self.cells = Grid(rows, areas, lattice(order, per_site), cells.planes, cells.groups)
        block_rows, block_areas = parents[rows[:, starts]], np.add.reduceat(areas, starts)
        self.blocks = Grid(block_rows, block_areas, lattice(first, merged), planes, groups)
        self.finder = Projector.from_cells_chans(block_rows, len(planes))
        # Where U and V cross further apart than the W wires lie, `nearest` cells skip W rows.
        used = np.bincount(rows[2], minlength=len(parents) + 1) > 0
        between = used[self.cells.beside.numpy()].all(axis=0) & (cells.definition == "nearest")
        self.keep(
            skipped=np.flatnonzero(between & ~used),
            parents=np.r_[parents, len(planes)],
            order=order,
            starts=np.r_[starts, len(order)],
            pitches=np.r_[pitch[cells.planes], 1],
            crossings=np.array([_crossings(cells, face) for face in faces]).T[:, cells.face[first]],
        )


def _crossings(cells: CellMap, face: int) -> list[float]:
    """The cross product of each plane's other two pitch directions, as their groups run."""
    rank = np.empty(len(cells.planes), np.int64)
    rank[np.concatenate(cells.groups)] = np.arange(len(rank))
    u, v, w = (
        plane.direction * (1 if np.median(np.diff(rank[cells.wire_rows(face, k)])) > 0 else -1)
        for k, plane in enumerate(cells.layout[face].planes)
    )
    return [a[0] * b[1] - a[1] * b[0] for a, b in ((v, w), (w, u), (u, v))]
