"""The maps that a command's MAP argument stands for: a map file's one, or a detector's many.

A detector's maps are built as the frames ask for them, and only a few are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wirelap.data.anodes import is_map_file
from wirelap.data.frames.writer import ENDINGS
from wirelap.geometry import CellMap, Detector, load
from wirelap.geometry.wires import Ints

_KEPT_CELLS = 8_000_000  # with the one in use, the four anodes of ProtoDUNE


@dataclass(eq=False)
class Part:
    """What one map covers: an anode, or anodes that share channels, or all of a map file.

    Attributes:
        anode: the ident of its first anode; None for a map file.
        channel_ids: `(C,)`, the ID of each of the map's rows.
        build: makes the map.
        made: the map, and whatever was prepared from it, by the function that made it.
    """

    anode: int | None
    channel_ids: Ints
    build: Callable[[], CellMap]
    made: dict[object, Any] = field(default_factory=dict)


class Anodes:
    """The parts of a map file or of a detector.

    Attributes:
        files: those that were read, which no output may replace.
    """

    def __init__(self, source: str) -> None:
        self.files = [Path(source)]
        self._built: list[Part] = []
        # Frames given in place of the map are best explained by the reader of maps.
        if source.lower().endswith(ENDINGS) or is_map_file(source):
            cells = load(source)
            self.parts = [Part(None, cells.channel_ids, lambda: cells)]
            return
        detector = Detector(source)
        self.files += filter(None, [detector.wires_file])
        self.parts = [
            Part(anodes[0], detector.channel_ids(anodes), partial(detector.build, anodes))
            for anodes in _joined(detector)
        ]

    def cells(self, part: Part) -> CellMap:
        if part not in self._built:
            # Events go round the anodes in one order, so the last used is needed again latest.
            while sum(len(other.made[CellMap]) for other in self._built) > _KEPT_CELLS:
                self._built.pop().made.clear()
            part.made[CellMap] = part.build()
        else:
            self._built.remove(part)
        self._built.append(part)
        cells: CellMap = part.made[CellMap]
        return cells

    def prepared[Made](self, part: Part, make: Callable[[CellMap], Made]) -> Made:
        """`make(cells)`, which is kept for as long as the part's map is."""
        cells = self.cells(part)
        if make not in part.made:
            part.made[make] = make(cells)
        made: Made = part.made[make]
        return made


def _joined(detector: Detector) -> list[list[int]]:
    """The idents of each part. Anodes that share a channel share its charge, so they are joined."""
    channels = [detector.channel_ids(anode) for anode in detector.anodes]
    ids, labels = np.concatenate(channels), np.arange(len(channels))
    order = ids.argsort()
    owners = np.repeat(labels, [len(own) for own in channels])[order]
    shared = np.flatnonzero(np.diff(ids[order]) == 0)
    for one, other in set(zip(owners[shared], owners[shared + 1], strict=True)):
        labels[labels == labels[other]] = labels[one]
    return [np.compress(labels == own, detector.anodes).tolist() for own in dict.fromkeys(labels)]
