"""Move tensors between the wires and the cells of a liquid-argon TPC."""

from importlib import import_module
from typing import TYPE_CHECKING

from wirelap.errors import InputError

if TYPE_CHECKING:
    from wirelap.configs import DetectorConfig
    from wirelap.data import Frame, read_frames
    from wirelap.geometry import CellMap, build, load
    from wirelap.projection import ActiveCells, PersistentIndex, Projector, portable, step

__all__ = [
    "ActiveCells",
    "CellMap",
    "DetectorConfig",
    "Frame",
    "InputError",
    "PersistentIndex",
    "Projector",
    "build",
    "load",
    "portable",
    "read_frames",
    "step",
]

# Layers are imported on first use, so that working with maps never pays for torch.
_LAYERS = {
    "configs": ("DetectorConfig",),
    "data": ("Frame", "read_frames"),
    "geometry": ("CellMap", "build", "load"),
    "projection": ("ActiveCells", "PersistentIndex", "Projector", "portable", "step"),
}


def __getattr__(name: str) -> object:
    for layer, names in _LAYERS.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"wirelap.{layer}"), name))
    raise AttributeError(f"module 'wirelap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
