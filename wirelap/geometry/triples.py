"""Cells as triples of rows: looking one up, and merging adjacent rows into a coarse map.

These are behind `find` and `coarsen`, of a `CellMap` and of a `CoarseMap` alike.
"""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from wirelap.errors import InputError
from wirelap.geometry.wires import Bools, Floats, Ints

if TYPE_CHECKING:
    from wirelap.geometry.cellmap import CellMap


def keys_of(triples: Ints, rows: int) -> Ints:
    """One integer for each of (3, N) triples of that many rows, in the triples' own order."""
    keys: Ints = triples[0].astype(np.int64)
    for row in triples[1:]:
        keys *= rows
        keys += row
    return keys


class Lookup:
    """The sorted triples of a map's cells."""

    def __init__(self, cells_chans: Ints, rows: int) -> None:
        keys = keys_of(cells_chans, rows)
        order = keys.argsort(kind="stable")
        # The last entry is what a search past the end finds.
        self.rows, self.keys, self.cells = rows, np.append(keys[order], -1), np.append(order, -1)

    def find(self, rows: ArrayLike) -> Ints:
        try:
            triples = np.asarray(rows)
        except ValueError as error:
            raise InputError(f"rows must be three lists of one length: {error}") from None
        if (
            triples.ndim != 2
            or len(triples) != 3
            or (triples.size and triples.dtype.kind not in "iu")
        ):
            raise InputError(f"rows must be integers (3, K), not {triples.dtype} {triples.shape}")
        keys = keys_of(triples.astype(np.int64), self.rows)
        at = self.keys[:-1].searchsorted(keys)
        inside = ((triples >= 0) & (triples < self.rows)).all(axis=0)
        return np.where(inside & (self.keys[at] == keys), self.cells[at], -1)


@dataclass(frozen=True, eq=False, repr=False)
class CoarseMap:
    """M cells on R rows, each of which merges adjacent rows of a finer map. Made by `coarsen`.

    The rows follow the finer map's groups, and the cells are sorted by their U, V and W row.
    """

    parents: Ints  # (C,) the coarse row of each row of the finer map
    cell_parents: Ints  # (N,) the coarse cell of each of its cells
    channel_ids: Ints  # (R,) the ID of each row's first channel
    planes: Ints  # (R,)
    dead: Bools  # (R,) whether all of a row's channels are
    groups: list[Ints]  # the rows of each run of adjacent ones, in wire order
    cells_chans: Ints  # (3, M) the distinct triples of rows
    areas: Floats  # (M,) mm², summed
    centers: Floats  # (M, 3) mm: the mean of the finer cells' centres, weighted by area
    face: Ints  # (M,) that of the first finer cell; an index into `drift`
    drift: Floats  # (faces, 3)

    def __len__(self) -> int:
        return len(self.areas)

    def __repr__(self) -> str:
        return f"CoarseMap(cells={len(self):,}, rows={len(self.planes):,} of {len(self.parents):,})"

    def coarsen(self, k: int) -> "CoarseMap":
        """Merge each k adjacent rows again. The result's `parents` are those of this map's rows."""
        return coarsen(self, k)

    def find(self, rows: ArrayLike) -> Ints:
        """(K,) the cell of each of (3, K) triples of coarse rows, or -1."""
        return self._lookup.find(rows)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.cells_chans, len(self.planes))


def coarsen(fine: "CellMap | CoarseMap", k: int) -> CoarseMap:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number of channels, at least 1, not {k!r:.40}")
    k = min(int(k), len(fine.planes))
    parents, groups, count = np.empty(len(fine.planes), np.int64), [], 0
    for rows in fine.groups:
        parents[rows] = count + np.arange(len(rows)) // k
        groups.append(np.arange(count, count := int(parents[rows[-1]]) + 1))
    leaders = np.concatenate([rows[::k] for rows in fine.groups])
    triples = parents.astype(np.int32)[fine.cells_chans]
    _, first, cell_parents = np.unique(keys_of(triples, count), True, True)
    areas = np.bincount(cell_parents, fine.areas)
    moments = [np.bincount(cell_parents, x * fine.areas.astype(float)) for x in fine.centers.T]
    return CoarseMap(
        parents=parents,
        cell_parents=cell_parents,
        channel_ids=fine.channel_ids[leaders],
        planes=fine.planes[leaders],
        dead=np.bincount(parents, ~fine.dead) == 0,
        groups=groups,
        cells_chans=triples.take(first, axis=1),
        areas=areas.astype(np.float32),
        centers=(np.stack(moments, axis=1) / areas[:, None]).astype(np.float32),
        face=fine.face[first],
        drift=fine.drift,
    )
