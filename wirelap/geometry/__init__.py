"""From wires to cells, and maps to and from files. Nothing here imports torch."""

from wirelap.geometry.cellmap import CellMap, load
from wirelap.geometry.detector import Detector, build
from wirelap.geometry.face import Face
from wirelap.geometry.sources.wires_file import write_wires
from wirelap.geometry.strips import Strips
from wirelap.geometry.summary import summarize
from wirelap.geometry.triples import CoarseMap

__all__ = [
    "CellMap",
    "CoarseMap",
    "Detector",
    "Face",
    "Strips",
    "build",
    "load",
    "summarize",
    "write_wires",
]
