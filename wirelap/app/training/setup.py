"""From a command line to a training config and its maps, without torch."""

import os
import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py

from wirelap.configs import detector_presets
from wirelap.configs.reading import validate
from wirelap.configs.training import LoopConfig, TrainingConfig, read_training
from wirelap.errors import InputError
from wirelap.geometry import CellMap, build, load
from wirelap.geometry.building import map_detector
from wirelap.geometry.sources import open_detector


def configured(
    source: str | TrainingConfig, detector: str | None = None, /, **changes: Any
) -> TrainingConfig:
    """A config with the command line's options in place of its keys. None changes nothing."""
    tables = (read_training(source) if isinstance(source, str) else source).model_dump()
    if detector is not None:
        # A checkpoint keeps this, and may be opened from another folder.
        is_file = detector not in detector_presets() and Path(detector).is_file()
        tables["detector"] = str(Path(detector).absolute()) if is_file else detector
        if _is_map(detector):
            tables["anodes"] = ()
    for key, change in changes.items():
        if isinstance(change, dict):
            tables[key] |= {name: value for name, value in change.items() if value is not None}
        elif change is not None:
            tables[key] = change
    return validate(TrainingConfig, tables, "the command line")


def _is_map(detector: str) -> bool:
    return detector.lower().endswith((".h5", ".hdf5")) or bool(h5py.is_hdf5(detector))


def first_map(config: TrainingConfig) -> CellMap:
    """The map of the first anode that the config names, or else of the detector's first."""
    if not _is_map(config.detector):
        return build(config.detector, next(iter(config.anodes), None), config.cells)
    if config.anodes:
        raise InputError(f"{config.detector}: a map file has its anodes; none can be chosen")
    return load(config.detector)


def maps_of(config: TrainingConfig) -> list[CellMap]:
    """The map of each anode that the config names, all wired alike.

    If it names none: the first anode and, for frame files, every other that is wired like it.
    """
    if config.data.files and not config.anodes and not _is_map(config.detector):
        detector = open_detector(config.detector, "all")
        first, *others = (
            map_detector(replace(detector, faces=tuple(faces)), config.cells)
            for _, faces in groupby(detector.faces, lambda face: face.source.anode)
        )
        return [first, *(cells for cells in others if cells.fingerprint == first.fingerprint)]
    maps = [first_map(config)]
    for anode in config.anodes[1:]:
        maps.append(build(config.detector, anode, config.cells))
        if maps[-1].fingerprint != maps[0].fingerprint:
            raise InputError(
                f"{config.detector}: anode {anode} is not wired like anode {config.anodes[0]}, "
                "so one network cannot serve both"
            )
    return maps


def count_workers(config: LoopConfig, device: str) -> int:
    """By default, the cores that are spare: none if the network runs on them."""
    if config.workers is not None or device == "cpu":
        return config.workers or 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(cores // int(os.getenv("LOCAL_WORLD_SIZE", "1")) - 2, 1), 14)
