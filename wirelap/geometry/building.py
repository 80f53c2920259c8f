"""`build`: from a detector to its map."""

import numpy as np

from wirelap.configs.reading import suggestion
from wirelap.errors import InputError, naming
from wirelap.geometry.cellmap import CellMap
from wirelap.geometry.cells import FINDERS, Definition, estimate_cells, find_cells
from wirelap.geometry.limits import check_cells
from wirelap.geometry.rows import list_channels, rows_of
from wirelap.geometry.sources import Detector, Source, describe, open_detector
from wirelap.geometry.wires import Anodes


def build(
    source: Source, anode: Anodes = None, cells: Definition = "overlap", units: str | None = None
) -> CellMap:
    """Find the cells of a detector.

    Args:
        source: a preset's name, a TOML file, a wires file or a `DetectorConfig`.
        anode: an ident, several, or "all". By default, the first anode.
        cells: the definition of a cell, "overlap" or "nearest".
        units: "mm", "cm" or "m", for a wires file that is not in its format's usual units.
    """
    if cells not in FINDERS:
        raise InputError(f"unknown cell definition {cells!r}: {suggestion(str(cells), FINDERS)}")
    detector = open_detector(source, anode, units)
    with naming(describe(source)):
        return map_detector(detector, cells)


def map_detector(detector: Detector, definition: Definition) -> CellMap:
    """Find the cells of measured faces."""
    faces, config = detector.faces, detector.config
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
        source=detector.name,
        source_hash=detector.digest,
        config=config,
    )
