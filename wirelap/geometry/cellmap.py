"""`CellMap`: the cells of a detector, and the rows that read them."""

import hashlib
import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from wirelap.configs import DetectorConfig
from wirelap.errors import InputError
from wirelap.geometry import map_file, polygons, rows, triples
from wirelap.geometry.cells import Definition
from wirelap.geometry.face import Face
from wirelap.geometry.neighbors import find_neighbors
from wirelap.geometry.wires import Bools, Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class CellMap:
    """N cells on C channels, ordered by face, then U, V and W wire. Made by `build` or `load`."""

    channel_ids: Ints  # (C,) the ID of each row
    planes: Ints  # (C,) each row's plane: 0, 1, 2
    dead: Bools  # (C,) whether the config calls a row dead
    cells_chans: Ints  # (3, N) the row of each cell's U, V and W channel
    wires: Ints  # (3, N) each cell's wires, counted along the pitch within their plane
    face: Ints  # (N,) index into `faces`
    centers: Floats  # (N, 3) detector x, y, z in mm, on the W plane
    areas: Floats  # (N,) mm²
    layout: tuple[Face, ...]  # the wires, strips and active region of each face
    definition: Definition
    source: str  # the name of the preset or file
    source_hash: str  # SHA-256 of the resolved config or of the wires file
    config: DetectorConfig | None  # resolved; None for a bare wires file

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __reduce__(self) -> tuple[type["CellMap"], tuple[object, ...]]:
        # Through the constructor, so that a copy is read-only too.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return len(self.areas)

    def __repr__(self) -> str:
        faces = self.faces if len(self.layout) <= 4 else len(self.layout)
        return (
            f"CellMap({self.source!r}, {self.definition}, cells={len(self):,}, "
            f"channels={len(self.channel_ids):,}, faces={faces})"
        )

    @property
    def faces(self) -> list[tuple[int, int]]:
        """(anode ident, face ident) of each face."""
        return [(face.source.anode, face.source.ident) for face in self.layout]

    @property
    def drift(self) -> Floats:
        """(faces, 3): unit vectors from the wires into each face's drift volume."""
        return np.stack([np.eye(3)[face.axis] * face.side + 0.0 for face in self.layout])

    @property
    def groups(self) -> list[Ints]:
        """The rows of each run of physically adjacent channels, in wire order."""
        return [group.copy() for group in self._groups]

    @cached_property
    def _groups(self) -> list[Ints]:
        return rows.find_groups(self.layout, self.channel_ids)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the set of row triples and of the groups: equal for anodes wired alike."""
        keys = self._sorted_triples()
        digest = hashlib.sha256(keys[np.diff(keys, prepend=-1) != 0].astype("<i8", copy=False).data)
        for group in self._groups:
            digest.update(np.r_[len(group), group].astype("<i8").data)
        return digest.hexdigest()[:16]

    def count_ambiguous(self) -> int:
        """How many cells have the same three channels as another cell."""
        repeats = np.diff(self._sorted_triples(), prepend=-1, append=-1) == 0
        return int((repeats[:-1] | repeats[1:]).sum())

    def _sorted_triples(self) -> Ints:
        keys = triples.keys_of(self.cells_chans, len(self.channel_ids))
        keys.sort()
        return keys

    def find(self, rows: ArrayLike) -> Ints:
        """(K,) the cell of each of (3, K) triples of rows: -1 if none, and the first if several."""
        return self._lookup.find(rows)

    @cached_property
    def _lookup(self) -> triples.Lookup:
        return triples.Lookup(self.cells_chans, len(self.channel_ids))

    def coarsen(self, k: int) -> triples.CoarseMap:
        """A map on which each k adjacent channels of a group are one row, or fewer at its end."""
        return triples.coarsen(self, k)

    def neighbors(self, wires: int = 1) -> Ints:
        """(2, E) int64: the cells of one face whose three wire numbers differ by at most `wires`.

        The edges are sorted, go both ways, and join no cell to itself.
        """
        return find_neighbors(self.face, self.wires, wires)

    def with_rows(self, channel_ids: ArrayLike | str) -> "CellMap":
        """The same cells for frames whose rows are `channel_ids`, or "ascending" or "spng"."""
        if isinstance(channel_ids, str):
            channel_ids = rows.named_order(channel_ids, self.channel_ids, self.planes)
        ids = np.asarray(channel_ids)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(f"channel_ids must be a list of integers, not {ids.dtype} {ids.shape}")
        ids = ids.astype(np.int64)
        old = rows.rows_of(self.channel_ids, ids)
        if (old < 0).any():
            raise InputError(f"channel_ids: the map has no channel {ids[old.argmin()]}")
        uses = np.bincount(old, minlength=len(self.channel_ids))
        for row in np.flatnonzero(uses != 1)[:1]:
            fault = "repeated" if uses[row] else "missing"
            raise InputError(f"channel_ids: channel {self.channel_ids[row]} is {fault}")
        return replace(
            self,
            channel_ids=ids,
            planes=self.planes[old],
            dead=self.dead[old],
            cells_chans=old.argsort().astype(np.int32)[self.cells_chans],
        )

    def select(self, mask: ArrayLike) -> "CellMap":
        """The cells where an (N,) bool mask is true, on the same rows."""
        keep = np.asarray(mask)
        if keep.dtype != bool or keep.shape != (len(self),):
            raise InputError(f"mask must be bool ({len(self)},), not {keep.dtype} {keep.shape}")
        return replace(
            self,
            cells_chans=self.cells_chans.compress(keep, axis=1),
            wires=self.wires.compress(keep, axis=1),
            face=self.face[keep],
            centers=self.centers.compress(keep, axis=0),
            areas=self.areas[keep],
        )

    def wire_rows(self, face: int, plane: int) -> Ints:
        """The row of each wire of `layout[face].planes[plane]`, along the pitch."""
        return self._wire_rows[self._face(face)][_index("plane", plane, 3)].copy()

    def _face(self, face: int) -> int:
        return _index("face", face, len(self.layout))

    @cached_property
    def _wire_rows(self) -> list[list[Ints]]:
        return [[rows.rows_of(self.channel_ids, p.channels) for p in f.planes] for f in self.layout]

    def rows_at(self, face: int, points: ArrayLike) -> Ints:
        """(3, P): the U, V and W row that reads each of (P, 3) points, in mm, drifted onto `face`.

        All three are -1 for a point that no triple of strips covers in the active region.
        """
        layout, xyz = self.layout[self._face(face)], np.asarray(points, dtype=np.float64)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise InputError(f"points must have the shape (P, 3), not {xyz.shape}")
        flat = xyz[:, layout.axes]
        wires = np.stack([plane.wires_at(flat) for plane in layout.planes])
        found = np.stack([self._wire_rows[face][k][wires[k]] for k in range(3)])
        return np.where(layout.holds(flat[:, 0], flat[:, 1]) & (wires >= 0).all(axis=0), found, -1)

    def polygons(self, face: int) -> Floats:
        """(M, K, 2): the outline of each cell of `face`, on its two axes. Vertices may repeat."""
        face = self._face(face)
        outline = polygons.overlaps if self.definition == "overlap" else polygons.rhombi
        return outline(self.layout[face], self.wires[:, self.face == face])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the map as HDF5. An old file stays whole until the new one is."""
        map_file.write(path, vars(self))


def load(path: str | os.PathLike[str]) -> CellMap:
    """Read a map that `CellMap.save` or `wirelap build` wrote."""
    return CellMap(**map_file.read(path))


def _index(name: str, index: object, count: int) -> int:
    """An index as counted from 0; a negative one counts from the end."""
    if not isinstance(index, Integral) or not -count <= int(index) < count:
        raise InputError(f"{name} must be an index from 0 to {count - 1}, not {index!r}")
    return int(index) % count
