"""A dataset over Wire-Cell frame files."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from torch.utils.data import Dataset

from wirelap.configs.training import DataConfig
from wirelap.data.datasets.file_pairs import pair_files
from wirelap.data.datasets.rebinned_files import RebinnedFile
from wirelap.data.datasets.samples import Sample, make_sample
from wirelap.data.simulator import ANGLE_SUFFIX
from wirelap.errors import InputError
from wirelap.geometry import CellMap

_READERS = 4  # each holds a whole event before rebinning, a few hundred MB for ProtoDUNE


class _Key(NamedTuple):
    ident: int
    anode: str
    inputs: RebinnedFile
    truth: RebinnedFile


@dataclass(frozen=True, eq=False)
class FileEvents(Dataset[Sample]):
    """One `Sample` for each event and anode in a config's files, by ascending event ident.

    Attributes:
        length: the most rebinned ticks in an event.
        absent: for each tag that some events lack, how many; it is empty in those.
    """

    keys: Sequence[_Key]
    maps: dict[str, CellMap]
    config: DataConfig
    length: int
    absent: dict[str, int]

    @classmethod
    def open(
        cls,
        maps: Sequence[CellMap],
        config: DataConfig,
        cache: str | os.PathLike[str],
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Self:
        """Check and rebin the files into the folder `cache`, unless that is already done.

        `maps` has one map for each anode to look for; they must be wired alike.
        """
        if len({cells.fingerprint for cells in maps}) != 1 or not config.files:
            raise InputError("a dataset needs files, and maps that share one fingerprint")
        named = {str(number): cells for number, cells in enumerate(maps)}
        anodes = {name: cells.channel_ids for name, cells in named.items()}

        def rebin(paths: tuple[Path, Path]) -> tuple[RebinnedFile, RebinnedFile]:
            inputs = RebinnedFile.of(paths[0], config.inputs, anodes, config, Path(cache))
            truth = RebinnedFile.of(
                paths[1],
                [config.truth, config.truth + ANGLE_SUFFIX],
                {name: anodes[name] for name in inputs.anodes} or anodes,
                config,
                Path(cache),
                config.truth_offset or 0,
                inputs.stored if paths[0] == paths[1] else None,
            )
            _check_pair(inputs, truth, config)
            return inputs, truth

        paths, pairs = pair_files(config.files, config.truth_files), []
        with ThreadPoolExecutor(_READERS) as pool:
            for pair in pool.map(rebin, paths):
                pairs.append(pair)
                progress(len(pairs), len(paths))
        absent = {tag: _count_absent([p[0] for p in pairs], tag) for tag in config.inputs}
        absent[config.truth] = _count_absent([p[1] for p in pairs], config.truth)
        keys = [
            _Key(ident, anode, inputs, truth)
            for inputs, truth in pairs
            for ident in inputs.stored
            for anode in inputs.anodes or truth.anodes
        ]
        keys.sort(key=lambda key: key.ident)
        length = max(1, *(inputs.longest or truth.longest for inputs, truth in pairs))
        return cls(keys, named, config, length, {tag: n for tag, n in absent.items() if n})

    def split(self) -> tuple[Self, Self]:
        """The events to train on, and the last `held_out` of them."""
        if len(self) < 2:
            raise InputError(
                f"{self.keys[0].inputs.source}: training needs two events or more, "
                "since at least one is held out"
            )
        cut = min(max(round(len(self) * (1 - self.config.held_out)), 1), len(self) - 1)
        # An event's anodes stay on one side, unless all the events share one ident.
        edges = [i for i in range(1, len(self)) if self.keys[i].ident != self.keys[i - 1].ident]
        cut = min(edges, key=lambda edge: abs(edge - cut), default=cut)
        return replace(self, keys=self.keys[:cut]), replace(self, keys=self.keys[cut:])

    @property
    def warnings(self) -> list[str]:
        """What a user should know of the files."""
        return [
            f"Tag {tag!r} is absent from {n} event(s), and is empty there"
            for tag, n in self.absent.items()
        ]

    def __str__(self) -> str:
        files = len({key.inputs.source for key in self.keys})
        idents = f"{self.keys[0].ident} to {self.keys[-1].ident}"
        return f"{len(self)} event(s) of {files} file(s), with idents from {idents}"

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        ident, anode, *files = self.keys[index]
        cells = self.maps[anode]
        inputs, truth = (file.read(ident, anode, cells.channel_ids) for file in files)
        if not files[1].has(ident, truth.tags[1]):
            truth = replace(truth, data=truth.data[:1])
        name = f"{files[0].source}: event {ident}"
        return make_sample(inputs, truth, cells.dead, self.config, name)


def _check_pair(inputs: RebinnedFile, truth: RebinnedFile, config: DataConfig) -> None:
    for own, other in ((inputs, truth), (truth, inputs)):
        if unpaired := sorted(own.stored.keys() - other.stored.keys()):
            raise InputError(
                f"{own.source}: event {unpaired[0]} is unpaired: {other.source} has no such event "
                f"({len(unpaired)} unpaired in all)"
            )
    for ident in sorted(inputs.clocks.keys() & truth.clocks.keys()):
        (time, tick), (truth_time, truth_tick) = inputs.clocks[ident], truth.clocks[ident]
        place = f"{inputs.source}: event {ident}"
        if tick != truth_tick:
            raise InputError(
                f"{place}: a tick is {tick:g} ns, but {truth_tick:g} ns in {truth.source}"
            )
        if abs(time - truth_time) >= tick / 2 and config.truth_offset is None:
            raise InputError(
                f"{place}: tick 0 is at {time:g} ns, but at {truth_time:g} ns in {truth.source}; "
                "set data.truth_offset to the ticks to add to the truth's: "
                f"{round((truth_time - time) / tick)} to follow the times, or 0 to ignore them"
            )


def _count_absent(files: list[RebinnedFile], tag: str) -> int:
    """How many events lack the tag. All of them is a mistake."""
    held = [file.has(ident, tag) for file in files for ident in file.stored]
    if not any(held):
        ident, tags = next(iter(files[0].stored.items()))
        others = f" or of the {len(files) - 1} other files" if len(files) > 1 else ""
        raise InputError(
            f"{files[0].source}: no event of this file{others} has the tag {tag!r}; "
            f"event {ident} has {', '.join(map(repr, tags)) or 'none'}"
        )
    return held.count(False)
