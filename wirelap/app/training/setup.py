"""From a command line to a training config, without torch."""

import os
import sys
from pathlib import Path
from typing import Any

from wirelap.configs.reading import validate
from wirelap.configs.training import (
    LoopConfig,
    TrainingConfig,
    is_own,
    own_class_in,
    read_training,
)
from wirelap.data.anodes import Anodes, with_detector
from wirelap.geometry import CellMap


def configured(
    source: str | TrainingConfig, detector: str | None = None, /, **changes: Any
) -> TrainingConfig:
    """A config with the command line's options in place of its keys. None changes nothing."""
    config = read_training(source) if isinstance(source, str) else source
    tables = with_detector(config, detector).model_dump()
    for key, change in changes.items():
        if isinstance(change, dict):
            tables[key] |= {name: value for name, value in change.items() if value is not None}
        elif change is not None:
            tables[key] = change
    if kind := changes.get("model", {}).get("kind"):
        tables["model"]["kind"] = own_class_in(Path.cwd(), kind)
        if not is_own(kind):
            tables["model"]["args"] = {}
    return validate(TrainingConfig, tables, "the command line")


def first_map(config: TrainingConfig) -> CellMap:
    """The map of the first anode that the config names, or else of the detector's first."""
    anodes = Anodes.of(config)
    return anodes.cells(anodes.first)


def loader_options(workers: int) -> dict[str, Any]:
    """For a `DataLoader`. Its workers are forked where that is safe, and so share the maps.

    Python's own way has each import torch and unpickle them, for seconds at every validation.
    """
    forked = workers and sys.platform == "linux"
    return {"num_workers": workers, "multiprocessing_context": "fork" if forked else None}


def count_workers(config: LoopConfig, device: str) -> int:
    """By default, the cores that are spare: none if the network runs on them."""
    if config.workers is not None or device == "cpu":
        return config.workers or 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(cores // int(os.getenv("LOCAL_WORLD_SIZE", "1")) - 2, 1), 14)
