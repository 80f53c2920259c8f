"""From wires to cells, and maps to and from files. Nothing here imports torch."""

from wirelap.geometry.building import build
from wirelap.geometry.cellmap import CellMap
from wirelap.geometry.face import Face
from wirelap.geometry.map_file import load
from wirelap.geometry.sources.wirecell_writer import write_wires
from wirelap.geometry.strips import Strips
from wirelap.geometry.summary import summarize

__all__ = ["CellMap", "Face", "Strips", "build", "load", "summarize", "write_wires"]
