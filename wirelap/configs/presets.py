"""Detector presets, and the variants that extend them."""

import os
from pathlib import Path
from typing import Any

from wirelap.configs.detector import PLANES, DetectorConfig
from wirelap.configs.reading import read_toml, suggestion, validate
from wirelap.errors import InputError

_MAX_DEPTH = 16
_SIZES = ("height", "width")
Tables = dict[str, Any]


def presets_in(folder: str) -> dict[str, Path]:
    """The name and TOML file of each preset in one of this package's folders."""
    return {path.stem: path for path in sorted((Path(__file__).parent / folder).glob("*.toml"))}


def detector_presets() -> dict[str, Path]:
    """Each preset's name and TOML file."""
    return presets_in("detectors")


def preset_path(name: str) -> Path:
    """The TOML file of one preset."""
    presets = detector_presets()
    if name not in presets:
        raise InputError(f"no preset named {name!r}: {suggestion(name, presets)}")
    return presets[name]


def read_detector(path: str | os.PathLike[str], _depth: int = 0) -> DetectorConfig:
    """Read a detector's TOML file and resolve it."""
    return resolve(validate(DetectorConfig, read_toml(path), path), Path(path), _depth)


def resolve(config: DetectorConfig, path: Path | None = None, _depth: int = 0) -> DetectorConfig:
    """Merge `config` into what it extends. Files that it names are looked for beside `path`."""
    source, folder = path or "config", path.parent if path else Path()
    changes = config.model_dump(exclude_unset=True, exclude_none=True, exclude={"extends"})
    if path:
        changes.setdefault("name", path.stem)
    if config.wires is not None and (wires := _beside(folder, config.wires)):
        changes["wires"] = str(wires)
    if config.extends is None:
        return validate(DetectorConfig, changes, source)
    if _depth > _MAX_DEPTH:
        raise InputError(f"{source}: extends: the files extend each other in a circle")
    parent = parent_file(config.extends, path)
    base = read_detector(parent, _depth + 1).model_dump(exclude_unset=True, exclude={"description"})
    base.setdefault("planes", {})
    _drop_dependents(base, changes)
    _stretch(base, changes)
    return validate(DetectorConfig, _merged(base, changes), source)


def _beside(folder: Path, name: str) -> Path | None:
    """The file that a config in `folder` names, if there is one."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111
    return path if os.path.isfile(path) else None  # noqa: PTH113


def parent_file(name: str, path: Path | None) -> Path:
    """The TOML file that `extends = name` means in the config at `path`."""
    source, folder = path or "config", path.parent if path else Path()
    presets = detector_presets()
    if name.lower().endswith(".toml"):
        if parent := _beside(folder, name):
            return parent
        raise InputError(f"{source}: extends: no file {str(folder / name)!r}")
    if name in presets:
        return presets[name]
    raise InputError(
        f"{source}: extends: no preset named {name!r}: {suggestion(name, presets)} "
        "(another config's name ends in .toml; a wires file goes in `wires`)"
    )


def _merged(base: Tables, changes: Tables) -> Tables:
    return base | {
        key: _merged(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def _differs(base: Tables, changes: Tables, *keys: str) -> bool:
    return any(key in changes and changes[key] != base.get(key) for key in keys)


def _stale_keys(base: Tables, changes: Tables, old: Tables, new: Tables) -> set[str]:
    """The keys of one plane, `old`, that followed from something that changes."""
    taller, wider = (_differs(base, changes, key) or _differs(old, new, key) for key in _SIZES)
    angle = abs(old.get("angle", 45))
    stale = set()
    if _differs(old, new, "pitch", "angle") or (wider and angle != 90):
        stale |= {"count", "shift", "back_shift", "channels", "numbering"}
    if (taller or _differs(base, changes, "stacked")) and angle != 0:
        stale |= {"count", "shift", "back_shift", "numbering"}
    if _differs(base, changes, "wrapped", "stacked") or _differs(old, new, "count"):
        stale |= {"channels", "numbering"}
    return stale


def _drop_dependents(base: Tables, changes: Tables) -> None:
    """Remove the counts and channel numbers of `base` that `changes` make wrong."""
    renumbered = []
    for k, name in enumerate(PLANES):
        old, new = base["planes"].get(name, {}), changes.get("planes", {}).get(name, {})
        stale = _stale_keys({"wrapped": False, "stacked": False} | base, changes, old, new)
        for key in stale:
            old.pop(key, None)
        if "shift" in stale:
            for anode in base.get("anodes", ()):
                anode.get("planes", {}).get(name, {}).pop("shift", None)
        if stale or _differs(old, new, "channels", "first_channel"):
            renumbered.append(k)
        if "first_channel" in new and "anodes" in base:
            base["anodes"][0].get("planes", {}).get(name, {}).pop("first_channel", None)
    if not renumbered:
        return
    base.pop("dead_channels", None)
    # Channels are numbered anode by anode, so all IDs after the first changed plane's may move.
    for order, owner in [(0, base), *enumerate(base.get("anodes", ()))]:
        for name in PLANES[renumbered[0] + 1 if order == 0 else 0 :]:
            owner.get("planes", {}).get(name, {}).pop("first_channel", None)


def _stretch(base: Tables, changes: Tables) -> None:
    """Scale the inherited boxes, offsets and anode positions with a new height or width."""
    y, z = (changes[key] / base[key] if key in changes and key in base else 1 for key in _SIZES)
    for owner in (base, *base.get("anodes", ())):
        if "position" in owner and "wires" not in base:
            owner["position"] = [a * b for a, b in zip(owner["position"], (1, y, z), strict=True)]
        for plane in owner.get("planes", {}).values():
            for key, factor in zip(_SIZES, (y, z), strict=True):
                if key in plane:
                    plane[key] *= factor
            if "offset" in plane:
                plane["offset"] = [plane["offset"][0] * y, plane["offset"][1] * z]
