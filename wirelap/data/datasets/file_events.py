"""`FileEvents`: the dataset over Wire-Cell frame files, which pairs each event with its truth."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from torch.utils.data import Dataset

from wirelap.configs.training import DataConfig
from wirelap.data.anodes import Anodes, Rows
from wirelap.data.datasets.file_pairs import pair_files
from wirelap.data.datasets.frame_sources import FrameSource, naming_config_keys
from wirelap.data.datasets.rebinned_files import RebinnedFile
from wirelap.data.datasets.samples import Sample, make_sample
from wirelap.data.simulator import ANGLE_SUFFIX
from wirelap.errors import InputError
from wirelap.files import tidy_sigterm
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
        keys: the event, the anode and the two files of each sample.
        rows: those of each anode.
        length: the most rebinned ticks in an event.
        absent: for each tag that some events lack, how many; it is empty in those.
    """

    keys: Sequence[_Key]
    rows: dict[str, Rows]
    config: DataConfig
    length: int
    absent: dict[str, int]

    @classmethod
    def open(
        cls,
        maps: Sequence[CellMap] | Anodes,
        config: DataConfig,
        cache: str | os.PathLike[str],
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Self:
        """Check and rebin the files into the folder `cache`, unless that is already done.

        `maps` has one map for each anode to look for. They need not be wired alike.
        """
        if not config.files:
            raise InputError("a dataset over files needs data.files")
        anodes, truth_tags = Anodes.of_maps(maps), [config.truth, config.truth + ANGLE_SUFFIX]

        def rebin(paths: tuple[Path, Path]) -> tuple[RebinnedFile, RebinnedFile]:
            sources = [FrameSource.of(path, anodes, config) for path in paths]
            with naming_config_keys():
                inputs = RebinnedFile.of(sources[0], config.inputs, anodes, config, Path(cache))
                truth = RebinnedFile.of(sources[1], truth_tags, anodes, config, Path(cache), inputs)
            _check_pair(inputs, truth, config)
            return inputs, truth

        paths, pairs = pair_files(config.files, config.truth_files), []
        with tidy_sigterm(), ThreadPoolExecutor(_READERS) as pool:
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
        return cls(keys, anodes.rows, config, length, {tag: n for tag, n in absent.items() if n})

    @property
    def anodes(self) -> dict[str, int]:
        """How many samples each anode has, if any."""
        counts = Counter(key.anode for key in self.keys)
        return {anode: counts[anode] for anode in self.rows if counts[anode]}

    def only(self, anodes: Collection[str]) -> Self:
        """The samples of these anodes."""
        return replace(self, keys=[key for key in self.keys if key.anode in anodes])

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
        channel_ids, dead = self.rows[anode]
        inputs, truth = (file.read(ident, anode, channel_ids) for file in files)
        if not files[1].has(ident, truth.tags[1]):
            truth = replace(truth, data=truth.data[:1])
        name = f"{files[0].source}: event {ident}"
        return make_sample(inputs, truth, dead, self.config, name, anode)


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
