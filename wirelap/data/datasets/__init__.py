"""Datasets of samples: simulated or from files, split, and cropped for training."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from wirelap.configs.training import DataConfig, TrainingConfig
from wirelap.data.datasets.file_events import FileEvents
from wirelap.data.datasets.samples import Sample, make_sample, rebinned
from wirelap.data.simulator import ANGLE_SUFFIX, Simulator
from wirelap.geometry import CellMap

__all__ = ["Crops", "Events", "FileEvents", "Sample", "SimulatedEvents", "open_events"]


@dataclass(frozen=True, eq=False)
class SimulatedEvents(Dataset[Sample]):
    """One `Sample` for each ident, simulated when it is asked for, and the same each time."""

    simulator: Simulator
    config: DataConfig
    idents: Sequence[int]
    warnings: Sequence[str] = ()

    def __post_init__(self) -> None:
        # Now, since an error in a DataLoader worker arrives wrapped in a traceback.
        self.simulator.check_tags([*self.config.inputs, self.config.truth])

    @property
    def length(self) -> int:
        """The rebinned ticks in an event."""
        first, end = self.config.ticks or (0, self.simulator.config.ticks)
        return -((first - end) // self.config.rebin)

    def __str__(self) -> str:
        sets, path = self.simulator.sets, self.simulator.config.deposits
        return f"simulated events, from {f'{len(sets)} set(s) of {path}' if sets else 'tracks'}"

    def __len__(self) -> int:
        return len(self.idents)

    def __getitem__(self, index: int) -> Sample:
        ident, config = self.idents[index], self.config
        tags = [*config.inputs, config.truth]
        if config.truth + ANGLE_SUFFIX in self.simulator.tags:
            tags.append(config.truth + ANGLE_SUFFIX)
        frame = rebinned(self.simulator.event(ident, tags), config)
        inputs, truth = (replace(frame, data=d) for d in np.split(frame.data, [len(config.inputs)]))
        dead = self.simulator.cells.dead
        return make_sample(inputs, truth, dead, config, f"simulation: event {ident}")


Events = FileEvents | SimulatedEvents


def open_events(
    maps: Sequence[CellMap],
    config: TrainingConfig,
    cache: str | os.PathLike[str],
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> tuple[Events, Events]:
    """The events to train on and those held out: from the config's files, or else simulated."""
    if config.data.files:
        return FileEvents.open(maps, config.data, cache, progress).split()
    simulator, count = Simulator(maps[0], config.simulation), config.simulation.held_out
    training, held_out = simulator.split(config.data.held_out)
    return (
        SimulatedEvents(training, config.data, range(count, 2**31 - 1)),
        SimulatedEvents(held_out, config.data, range(count)),
    )


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass(frozen=True, eq=False)
class Crops(Dataset[Sample]):
    """An endless run of equal crops, in which every event has its turn before any has another.

    Item n depends on n and the seed alone, so workers, devices and restarts do not change it.
    """

    events: Events
    seed: int = 0

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, 1, index])
        if isinstance(self.events, SimulatedEvents):
            sample = self.events[int(random.integers(len(self.events)))]
        else:
            epoch, turn = divmod(index, len(self.events))
            sample = self.events[_shuffled(len(self.events), self.seed, epoch)[turn]]
        length = self.events.config.crop or self.events.length
        spare = sample.frame.shape[-1] - length
        start = random.integers(max(spare, 0) + 1)
        padding = ((0, 0), (0, 0), (0, max(-spare, 0)))
        parts: list[Any] = [np.pad(a[..., start : start + length], padding) for a in sample[:3]]
        frame, signal, live = parts
        return Sample(frame, signal, live, np.zeros(0, np.float32), sample.name)
