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
from wirelap.data.anodes import Anodes, anode_name
from wirelap.data.datasets.file_events import FileEvents
from wirelap.data.datasets.samples import Sample, make_sample, rebinned
from wirelap.data.simulator import ANGLE_SUFFIX, Simulator
from wirelap.errors import InputError
from wirelap.geometry import CellMap

__all__ = ["Crops", "Events", "FileEvents", "Sample", "SimulatedEvents", "open_events"]


@dataclass(frozen=True, eq=False)
class SimulatedEvents(Dataset[Sample]):
    """One `Sample` for each ident, simulated when it is asked for, and the same each time.

    `others` has a simulator for each further anode. The events go round the anodes in turn.
    """

    simulator: Simulator
    config: DataConfig
    idents: Sequence[int]
    others: Sequence[Simulator] = ()
    warnings: Sequence[str] = ()

    def __post_init__(self) -> None:
        # Now, since an error in a DataLoader worker arrives wrapped in a traceback.
        self.simulator.check_tags([*self.config.inputs, self.config.truth])
        ticks, window = self.simulator.config.ticks, self.config.ticks
        if window and (window[1] <= 0 or window[0] >= ticks):
            raise InputError(
                f"data.ticks = {list(window)} lies outside the simulated events, which have "
                f"ticks 0 to {ticks} (simulation.ticks)"
            )

    @property
    def anodes(self) -> dict[str, int]:
        """How many samples each anode has, if any."""
        simulators = [self.simulator, *self.others][: len(self)]
        turns = (len(range(turn, len(self), len(simulators))) for turn in range(len(simulators)))
        return {anode_name(s.cells): count for s, count in zip(simulators, turns, strict=True)}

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
        simulator = [self.simulator, *self.others][index % (1 + len(self.others))]
        frame, cells = rebinned(simulator.event(ident, tags), config), simulator.cells
        inputs, truth = (replace(frame, data=d) for d in np.split(frame.data, [len(config.inputs)]))
        name = f"simulation: event {ident}"
        return make_sample(inputs, truth, cells.dead, config, name, anode_name(cells))


Events = FileEvents | SimulatedEvents


def open_events(
    maps: Sequence[CellMap] | Anodes,
    config: TrainingConfig,
    cache: str | os.PathLike[str],
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> tuple[Events, Events]:
    """The events to train on and those held out: from the config's files, or else simulated."""
    if config.data.files:
        return FileEvents.open(maps, config.data, cache, progress).split()
    anodes, count = Anodes.of_maps(maps), config.simulation.held_out
    simulators = (Simulator(anodes.cells(name), config.simulation) for name in anodes.rows)
    training, held_out = zip(*(s.split(config.data.held_out) for s in simulators), strict=True)
    return (
        SimulatedEvents(training[0], config.data, range(count, 2**31 - 1), training[1:]),
        SimulatedEvents(held_out[0], config.data, range(count), held_out[1:]),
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
            drawn, anodes = int(random.integers(len(self.events))), 1 + len(self.events.others)
            # The anodes take turns, so that even a short run trains on each.
            sample = self.events[(drawn - drawn % anodes + index % anodes) % len(self.events)]
        else:
            epoch, turn = divmod(index, len(self.events))
            sample = self.events[_shuffled(len(self.events), self.seed, epoch)[turn]]
        length = self.events.config.crop or self.events.length
        spare = sample.frame.shape[-1] - length
        start = random.integers(max(spare, 0) + 1)
        padding = ((0, 0), (0, 0), (0, max(-spare, 0)))
        parts: list[Any] = [np.pad(a[..., start : start + length], padding) for a in sample[:3]]
        frame, signal, live = parts
        return Sample(frame, signal, live, np.zeros(0, np.float32), sample.name, sample.anode)
