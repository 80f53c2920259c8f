"""Move tensors between the wires and the cells of a liquid-argon TPC."""

from importlib import import_module
from typing import TYPE_CHECKING

from wirelap import operator_hook
from wirelap.errors import InputError

if TYPE_CHECKING:
    from wirelap.app.plots.frames import plot_frame
    from wirelap.app.plots.maps import plot_map
    from wirelap.configs import DetectorConfig
    from wirelap.data import Frame, read_frames, write_frames
    from wirelap.geometry import CellMap, Detector, build, load
    from wirelap.imaging.fit import check
    from wirelap.imaging.hits import match_hits
    from wirelap.imaging.imager import Image, Imager
    from wirelap.models.layers import CellConv, CoarsePool
    from wirelap.models.runs import load_run
    from wirelap.projection import ActiveCells, PersistentIndex, Projector, portable, step
    from wirelap.projection.cellwise import NotFusedWarning

__version__ = "0.2.0"

__all__ = [
    "ActiveCells",
    "CellConv",
    "CellMap",
    "CoarsePool",
    "Detector",
    "DetectorConfig",
    "Frame",
    "Image",
    "Imager",
    "InputError",
    "NotFusedWarning",
    "PersistentIndex",
    "Projector",
    "build",
    "check",
    "load",
    "load_run",
    "match_hits",
    "plot_frame",
    "plot_map",
    "portable",
    "read_frames",
    "step",
    "write_frames",
]

# Each name's module is imported on first use, so that working with maps never pays for torch.
_MODULES = {
    "app.plots.frames": ("plot_frame",),
    "app.plots.maps": ("plot_map",),
    "configs": ("DetectorConfig",),
    "data": ("Frame", "read_frames", "write_frames"),
    "geometry": ("CellMap", "Detector", "build", "load"),
    "imaging.fit": ("check",),
    "imaging.hits": ("match_hits",),
    "imaging.imager": ("Image", "Imager"),
    "models.layers": ("CellConv", "CoarsePool"),
    "models.runs": ("load_run",),
    "projection": ("ActiveCells", "PersistentIndex", "Projector", "portable", "step"),
    "projection.cellwise": ("NotFusedWarning",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"wirelap.{module}"), name))
    raise AttributeError(f"module 'wirelap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


operator_hook.install()
