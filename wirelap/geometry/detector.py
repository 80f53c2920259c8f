"""From a detector to its map: `build`, and `Detector` for one anode after another.

`sources` reads or draws the wires, `face` sorts them into strips, and `cells` finds where the
strips overlap. This module runs the three in turn, and gathers the cells into a `CellMap`.
"""

import warnings

import numpy as np

from wirelap.configs import PLANES
from wirelap.configs.reading import suggestion
from wirelap.errors import InputError, naming
from wirelap.geometry.cellmap import CellMap
from wirelap.geometry.cells import FINDERS, Definition, estimate_cells, find_cells
from wirelap.geometry.face import Face, measure_faces
from wirelap.geometry.limits import check_cells
from wirelap.geometry.rows import list_channels, rows_of
from wirelap.geometry.sources import Source, Wiring, check_units, describe, read_source
from wirelap.geometry.wires import Anodes, Ints, by_anode, choose_anodes


def build(
    source: Source, anode: Anodes = None, cells: Definition = "overlap", units: str | None = None
) -> CellMap:
    """Find the cells of a detector. Warns if it is a variant with other IDs than its parent's.

    Args:
        source: a preset's name, a TOML file, a wires file or a `DetectorConfig`.
        anode: an ident, several, or "all". By default, the first anode.
        cells: the definition of a cell, "overlap" or "nearest".
        units: "mm", "cm" or "m", for a wires file that is not in its format's usual units.
    """
    detector = Detector(source, units)
    built = detector.build(anode, cells)
    if message := detector.renumbering(built.layout):
        warnings.warn(message, stacklevel=2)
    return built


class Detector:
    """The wires of all anodes, read once, from which to build one small map after another.

    It takes `build`'s `source` and `units`. All its maps are in the detector's own coordinates.
    """

    def __init__(self, source: Source, units: str | None = None) -> None:
        self._wiring = wiring = read_source(source, units)
        self._place, self._units = describe(source), units
        self._anodes = by_anode(wiring.faces)
        self.name, self.config, self.wires_file = wiring.name, wiring.config, wiring.wires_file

    def __repr__(self) -> str:
        return f"Detector({self.name!r}, anodes={len(self._anodes):,})"

    @property
    def anodes(self) -> list[int]:
        """The ident of each anode."""
        return list(self._anodes)

    def channel_ids(self, anode: Anodes = None) -> Ints:
        """The ascending channel IDs of some anodes: their map's rows, without building it."""
        with naming(self._place):
            faces = choose_anodes(self._anodes, anode)
        ids = [plane.channels for face in faces for plane in face.planes]
        return np.unique(np.concatenate([np.empty(0, np.int64), *ids]))

    def faces(self, anode: Anodes = None) -> tuple[Face, ...]:
        """The faces of some anodes, as their map's `layout` has them."""
        with naming(self._place):
            faces = measure_faces(choose_anodes(self._anodes, anode))
            if self.config is None:
                check_units(faces, self._units)
        return faces

    def build(self, anode: Anodes = None, cells: Definition = "overlap") -> CellMap:
        """The map of some anodes. The arguments are `wirelap.build`'s."""
        if cells not in FINDERS:
            hint = suggestion(str(cells), FINDERS)
            raise InputError(f"unknown cell definition {cells!r}: {hint}")
        faces = self.faces(anode)
        with naming(self._place):
            return _cell_map(faces, cells, self._wiring)

    def renumbering(self, faces: tuple[Face, ...]) -> str | None:
        """A sentence on how a variant's channel IDs on `faces` differ from its parent's, if so."""
        if (parent := self._wiring.parent) is None:
            return None
        anodes = {face.source.anode for face in faces}
        try:
            name, wires = parent()
            measured = measure_faces([face for face in wires if face.anode in anodes])
        except InputError:  # a parent need not be a detector that works
            return None
        old = {str(face.source): face for face in measured}
        changes = [
            f"on {face.source}, plane {plane} has {_listed(ours)}, and had {_listed(theirs)}"
            for face in faces
            if str(face.source) in old
            for plane, ours, theirs in zip(
                PLANES, _ids(face), _ids(old[str(face.source)]), strict=True
            )
            if not np.array_equal(ours, theirs)
        ]
        if not changes:
            return None
        return (
            f"{self._place}: its channel IDs differ from those of {name} in {len(changes)} of "
            f"{3 * len(faces)} planes, so frames of {name} do not fit it: {changes[0]}"
        )


def _ids(face: Face) -> list[Ints]:
    return [plane.channels for plane in face.planes]


def _listed(ids: Ints) -> str:
    return f"{len(ids):,} wires on channels {ids[0]}, {ids[1]}, ... {ids[-1]}"


def _cell_map(faces: tuple[Face, ...], definition: Definition, source: Wiring) -> CellMap:
    config = source.config
    channel_ids, planes = list_channels(faces)
    check_cells(sum(estimate_cells(face, definition) for face in faces))
    found = [list(find_cells(face, definition)) for face in faces]
    counts = [sum(len(block.areas) for block in blocks) for blocks in found]
    if 0 in counts:
        raise InputError(f"{faces[counts.index(0)].source}: its wires make no cell")

    total = sum(counts)
    cells_chans, wires = np.empty((3, total), np.int32), np.empty((3, total), np.int32)
    centers, areas = np.empty((total, 3), np.float32), np.empty(total, np.float32)
    # Last block first, so that each is freed as the map fills.
    for face, blocks in zip(faces[::-1], found[::-1], strict=True):
        rows = [rows_of(channel_ids, plane.channels).astype(np.int32) for plane in face.planes]
        while blocks:
            block = blocks.pop()
            part = slice(total - len(block.areas), total)
            total = part.start
            wires[:, part], areas[part] = block.wires, block.areas
            for k in range(3):
                rows[k].take(block.wires[k], out=cells_chans[k, part], mode="clip")
            centers[part, face.axis] = face.depths[2]
            for axis, values in zip(face.axes, block.centers, strict=True):
                centers[part, axis] = values
    return CellMap(
        channel_ids=channel_ids,
        planes=planes,
        dead=np.isin(channel_ids, config.dead_channels if config else ()),
        cells_chans=cells_chans,
        wires=wires,
        face=np.repeat(np.arange(len(faces), dtype=np.int32), counts),
        centers=centers,
        areas=areas,
        layout=faces,
        definition=definition,
        source=source.name,
        source_hash=source.digest,
        config=config,
    )
