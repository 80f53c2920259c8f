"""`map_detector`, for callers that have not moved to `Detector`."""

from wirelap.geometry.cellmap import CellMap
from wirelap.geometry.cells import Definition
from wirelap.geometry.detector import _cell_map
from wirelap.geometry.sources import Opened


def map_detector(detector: Opened, definition: Definition) -> CellMap:
    return _cell_map(detector.faces, definition, detector.wiring)
