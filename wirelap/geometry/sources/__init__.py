"""From whatever names a detector to its faces."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wirelap.configs import DetectorConfig, detector_presets, read_detector, resolve
from wirelap.configs.reading import suggestion
from wirelap.errors import InputError, naming
from wirelap.geometry.face import Face, measure_faces
from wirelap.geometry.sources.parametric import draw_detector
from wirelap.geometry.sources.variants import vary
from wirelap.geometry.sources.wires_file import MM_IN, find_file, read_wires
from wirelap.geometry.wires import Anodes, FaceWires, choose_anodes

Source = str | os.PathLike[str] | DetectorConfig


@dataclass(frozen=True)
class Detector:
    """The faces of the chosen anodes, and where they came from."""

    faces: tuple[Face, ...]
    name: str
    digest: str
    config: DetectorConfig | None
    wires_file: Path | None


def describe(source: Source) -> str:
    """What to call a source in a message."""
    return source.name or "config" if isinstance(source, DetectorConfig) else os.fspath(source)


def open_detector(source: Source, anode: Anodes = None, units: str | None = None) -> Detector:
    """Read a preset, TOML file, wires file or config, and measure the faces of some anodes."""
    if units is not None and units not in MM_IN:
        raise InputError(f"unknown units {units!r}: {suggestion(units, MM_IN)}")
    config, path = _locate(source)
    with naming(describe(source)):
        if config is not None and config.wires is None:
            if units not in (None, "mm"):
                raise InputError("--units describes a wires file; a config is always in mm")
            faces = draw_detector(config)
            digest = hashlib.sha256(config.model_dump_json(exclude_unset=True).encode())
        else:
            assert path is not None
            units = units or (config.units if config else None)
            faces = (
                read_wires(path, units) if config is None else _read_variant(config, path, units)
            )
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        if config is not None:
            _check_dead(config, faces)
        measured = measure_faces(choose_anodes(faces, anode))
        if config is None:
            _check_units(measured, units)
    name = (config.name or "config") if config else Path(describe(source)).name
    return Detector(measured, name, digest.hexdigest(), config, path)


def _locate(source: Source) -> tuple[DetectorConfig | None, Path | None]:
    """The resolved config and the wires file of a source; it has at least one."""
    presets = detector_presets()
    if isinstance(source, DetectorConfig):
        config = resolve(source)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a detector is a preset's name, a file or a DetectorConfig, not {source!r:.60}"
        )
    elif source in presets:
        config = read_detector(presets[str(source)])
    elif (path := find_file(source)) is None:
        raise InputError(
            f"{source}: no such file, here or in WIRECELL_PATH, and no such preset: "
            + suggestion(os.fspath(source), presets)
        )
    elif path.suffix.lower() == ".toml":
        config = read_detector(path)
    else:
        return None, path
    if config.wires is None:
        return config, None
    if (path := find_file(config.wires)) is None:
        raise InputError(
            f"{describe(source)}: wires: no file {config.wires!r} beside the config, here or in "
            "WIRECELL_PATH"
        )
    return config, path


def _read_variant(config: DetectorConfig, path: Path, units: str | None) -> list[FaceWires]:
    with naming(path):
        faces = read_wires(path, units)
        _check_units(measure_faces(choose_anodes(faces, None)), units)
    return vary(faces, config)


def _check_units(faces: tuple[Face, ...], units: str | None) -> None:
    widest = max(plane.pitch for face in faces for plane in face.planes)
    if units is None and widest < 1:
        raise InputError(
            f"every pitch is under 1 mm (at most {widest:.3g}), so the file may be in cm; "
            "say which with --units cm or --units mm (`units` in Python or a config)"
        )


def _check_dead(config: DetectorConfig, faces: list[FaceWires]) -> None:
    if config.dead_channels:
        known = np.concatenate([plane.channels for face in faces for plane in face.planes])
        for channel in np.setdiff1d(config.dead_channels, known)[:1]:
            raise InputError(
                f"dead_channels: no channel has the ID {channel}; "
                f"they run from {known.min()} to {known.max()}"
            )
