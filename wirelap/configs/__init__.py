"""Validated settings, and the presets that ship with the package."""

from wirelap.configs.detector import PLANES, AnodeConfig, DetectorConfig, PlaneConfig, Units
from wirelap.configs.presets import detector_presets, preset_path, read_detector, resolve

__all__ = [
    "PLANES",
    "AnodeConfig",
    "DetectorConfig",
    "PlaneConfig",
    "Units",
    "detector_presets",
    "preset_path",
    "read_detector",
    "resolve",
]
