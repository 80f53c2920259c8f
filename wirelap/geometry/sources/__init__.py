"""From whatever names a detector to its wires, for `geometry.detector`.

A wires file is Wire-Cell's JSON (`wirecell`) or a LArSoft dump (`larsoft`). A config either gives
every parameter (`parametric`), or changes some of a wires file's (`variants`).
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wirelap.configs import DetectorConfig, detector_presets, resolve
from wirelap.configs.presets import parent_file
from wirelap.configs.reading import read_toml, suggestion, validate
from wirelap.errors import InputError, naming
from wirelap.geometry.face import Face, measure_faces
from wirelap.geometry.sources.parametric import draw_detector
from wirelap.geometry.sources.variants import vary
from wirelap.geometry.sources.wires_file import MM_IN, find_file, read_wires
from wirelap.geometry.wires import FaceWires, by_anode, choose_anodes

Source = str | os.PathLike[str] | DetectorConfig


class Wiring(NamedTuple):
    """The wires of every anode, and where they came from."""

    faces: list[FaceWires]
    name: str
    digest: str  # SHA-256 of the wires file, or else of the config
    config: DetectorConfig | None  # resolved
    wires_file: Path | None
    # For a variant: gives the name and the wires of the detector that it changes.
    parent: Callable[[], tuple[str, list[FaceWires]]] | None = None


def describe(source: Source) -> str:
    """What to call a source in a message."""
    return source.name or "config" if isinstance(source, DetectorConfig) else os.fspath(source)


def read_source(source: Source, units: str | None = None) -> Wiring:
    """Read a preset, TOML file, wires file or config."""
    if units is not None and units not in MM_IN:
        raise InputError(f"unknown units {units!r}: {suggestion(units, MM_IN)}")
    if isinstance(source, DetectorConfig):
        given, path = source, None
    elif (path := _locate(source)).suffix.lower() == ".toml":
        given = validate(DetectorConfig, read_toml(path), path)
    else:
        with naming(describe(source)):
            return Wiring(read_wires(path, units), path.name, _digest(path), None, path)
    config = resolve(given, path)
    with naming(describe(source)):
        wiring = (
            _drawn(config, units) if config.wires is None else _varied(config, config.wires, units)
        )
        _check_dead(config, wiring.faces)
    if (extends := given.extends) is None:
        return wiring
    parent = parent_file(extends, path)
    return wiring._replace(parent=lambda: (extends, read_source(parent, units).faces))


def _locate(source: object) -> Path:
    """The file of a preset's name or of a path."""
    presets = detector_presets()
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a detector is a preset's name, a file or a DetectorConfig, not {source!r:.60}"
        )
    if (path := presets[str(source)] if source in presets else find_file(source)) is None:
        raise InputError(
            f"{source}: no such file, here or in WIRECELL_PATH, and no such preset: "
            + suggestion(os.fspath(source), presets)
        )
    return path


def _drawn(config: DetectorConfig, units: str | None) -> Wiring:
    if units not in (None, "mm"):
        raise InputError("--units describes a wires file; a config is always in mm")
    digest = hashlib.sha256(config.model_dump_json(exclude_unset=True).encode()).hexdigest()
    return Wiring(draw_detector(config), describe(config), digest, config, None)


def _varied(config: DetectorConfig, name: str, units: str | None) -> Wiring:
    if (path := find_file(name)) is None:
        raise InputError(f"wires: no file {name!r} beside the config, here or in WIRECELL_PATH")
    units = units or config.units
    with naming(path):
        faces = read_wires(path, units)
        check_units(measure_faces(choose_anodes(by_anode(faces), None)), units)
    varied = vary(faces, config)
    return Wiring(varied, describe(config), _digest(path), config, path, lambda: (path.name, faces))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_units(faces: tuple[Face, ...], units: str | None) -> None:
    """Refuse a wires file that seems to be in cm, unless its `units` were given."""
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
