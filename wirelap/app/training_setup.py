"""From a command line to a training config and its maps, without torch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from wirelap.app.terminal import printable
from wirelap.configs.reading import validate
from wirelap.configs.training import LoopConfig, TrainingConfig, read_training
from wirelap.data import write_frames
from wirelap.data.simulator import Simulator
from wirelap.errors import InputError
from wirelap.files import check_output
from wirelap.geometry import CellMap, build, load
from wirelap.geometry.building import map_detector
from wirelap.geometry.sources import open_detector


def configured(
    source: str | TrainingConfig, detector: str | None = None, /, **changes: Any
) -> TrainingConfig:
    """A config with the command line's options in place of its keys. None changes nothing."""
    tables = (read_training(source) if isinstance(source, str) else source).model_dump()
    if detector is not None:
        tables["detector"] = detector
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


def maps_of(config: TrainingConfig) -> list[CellMap]:
    """The map of each anode that the config names, all wired alike.

    If it names none: the first anode and, for frame files, every other that is wired like it.
    """
    if _is_map(config.detector):
        if config.anodes:
            raise InputError(f"{config.detector}: a map file has its anodes; none can be chosen")
        return [load(config.detector)]
    if not config.anodes and config.data.files:
        detector = open_detector(config.detector, "all")
        first, *others = (
            map_detector(replace(detector, faces=tuple(faces)), config.cells)
            for _, faces in groupby(detector.faces, lambda face: face.source.anode)
        )
        return [first, *(cells for cells in others if cells.fingerprint == first.fingerprint)]
    maps = [build(config.detector, anode, config.cells) for anode in config.anodes or [None]]
    for anode, cells in zip(config.anodes[1:], maps[1:], strict=True):
        if cells.fingerprint != maps[0].fingerprint:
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


def note(text: str) -> None:
    """Tell the user something, apart from a command's result."""
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(what: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar, on a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (shown and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def write_simulation(config: TrainingConfig, events: int, output: Path) -> None:
    """Write the events with idents from 0, on the config's first anode."""
    for source in (Path(config.detector), config.simulation.deposits):
        check_output(output, ("",), source)
    no_files = {"files": (), "truth_files": ()}
    cells = maps_of(configured(config, anodes=config.anodes[:1], data=no_files))[0]
    simulator = Simulator(cells, config.simulation)
    with progress("Simulating") as advance:
        idents = (advance(ident, events) or ident for ident in range(events))
        write_frames(output, map(simulator.event, idents))
    print(
        f"{printable(str(output))}: {events} events of {len(cells.channel_ids)} channels x "
        f"{config.simulation.ticks} ticks, with the tags {', '.join(simulator.tags)}"
    )
