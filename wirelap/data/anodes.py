"""The anodes that a training config names, with the rows of each and its map.

The datasets sort a file's channels by these, and `models` builds a network for each. A map is built
only when it is asked for, since a far-detector module has 150 anodes and a file holds a few.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from wirelap.configs import detector_presets
from wirelap.configs.training import TrainingConfig
from wirelap.data.frames.alignment import foreign_channels
from wirelap.errors import InputError
from wirelap.geometry import CellMap, Detector, load
from wirelap.geometry.wires import Bools, Ints

KEPT_MAPS = 4  # ProtoDUNE has as many anodes; each of their maps takes about 0.1 GB


class Rows(NamedTuple):
    """Of each row of an anode's map: its channel ID, and whether the detector calls it dead."""

    channel_ids: Ints
    dead: Bools


def is_map_file(detector: str) -> bool:
    return detector.lower().endswith((".h5", ".hdf5")) or bool(h5py.is_hdf5(detector))


def with_detector(
    config: TrainingConfig, detector: str | os.PathLike[str] | None
) -> TrainingConfig:
    """The config with another detector or map file, as `--map` gives it."""
    if detector is None:
        return config
    name = os.fspath(detector)
    # A checkpoint keeps this, and may be opened from another folder.
    if name not in detector_presets() and Path(name).is_file():
        name = str(Path(name).absolute())
    anodes = () if is_map_file(name) else config.anodes
    return config.model_copy(update={"detector": name, "anodes": anodes})


def anode_name(idents: int | Sequence[int] | CellMap) -> str:
    """`"3"` for anode 3, and `"110+120"` for two that share a frame."""
    if isinstance(idents, CellMap):
        idents = [anode for anode, _ in idents.faces]
    return "+".join(map(str, dict.fromkeys(np.ravel(idents).tolist())))


@dataclass(frozen=True, eq=False)
class Anodes:
    """Anodes by name. They need not be wired alike, nor have as many channels.

    Attributes:
        rows: those of each anode, in the config's order.
        cells: gives the map of an anode.
        whole: whether these are all of a detector, so that other channels are another detector's.
    """

    rows: dict[str, Rows]
    cells: Callable[[str], CellMap]
    whole: bool = False
    _fingerprints: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_maps(cls, maps: "Sequence[CellMap] | Anodes") -> "Anodes":
        if isinstance(maps, Anodes):
            return maps
        named = {anode_name(cells): cells for cells in maps}
        if len(named) < max(len(maps), 1):
            raise InputError("give at least one map, and only one for each anode")
        rows = {name: Rows(cells.channel_ids, cells.dead) for name, cells in named.items()}
        return cls(rows, named.__getitem__)

    @classmethod
    def of(cls, config: TrainingConfig, others: bool = False) -> "Anodes":
        """Those that the config names; if none, all for frame files and the first to simulate.

        `others` adds the rest of the detector, to which a trained network applies too.
        """
        if is_map_file(config.detector):
            if config.anodes:
                raise InputError(f"{config.detector}: a map file has no anodes to choose")
            return cls.of_maps([load(config.detector)])
        detector = Detector(config.detector)
        chosen = [entry for entry in config.anodes if entry != "all"]
        # Where the config joins anodes, it does not tell how the rest are to be joined.
        joined = any(isinstance(entry, tuple) and len(entry) > 1 for entry in chosen)
        if "all" in config.anodes or (others and not joined) or (config.data.files and not chosen):
            chosen += detector.anodes
        idents = {anode_name(entry): entry for entry in chosen or detector.anodes[:1]}
        dead = detector.config.dead_channels if detector.config else ()
        ids = {name: detector.channel_ids(entry) for name, entry in idents.items()}
        # A file may describe just the anodes that the config names. A preset is a whole detector.
        complete = set(config.anodes) <= {"all"} or config.detector in detector_presets()
        return cls(
            {name: Rows(own, np.isin(own, dead)) for name, own in ids.items()},
            lru_cache(KEPT_MAPS)(lambda name: detector.build(idents[name], config.cells)),
            whole=complete and len(idents) == len(detector.anodes),
        )

    @property
    def first(self) -> str:
        return next(iter(self.rows))

    def fingerprint(self, anode: str) -> str:
        if anode not in self._fingerprints:
            self._fingerprints[anode] = self.cells(anode).fingerprint
        return self._fingerprints[anode]

    def holding(self, channel_ids: Ints) -> list[str]:
        """The anodes that frames with these channels are of.

        Those of one half of a split anode have some of the other's channels, but are not of it.
        """
        found = {name: np.isin(own.channel_ids, channel_ids) for name, own in self.rows.items()}
        held = {a: set(self.rows[a].channel_ids[x].tolist()) for a, x in found.items() if x.any()}
        return [a for a in held if found[a].all() or not any(held[a] < x for x in held.values())]

    def channel_ids(self, anodes: Sequence[str] = ()) -> Ints:
        """The ascending IDs of some anodes, or of all."""
        return np.unique(np.concatenate([self.rows[a].channel_ids for a in anodes or self.rows]))

    def contradiction(self, channel_ids: Ints) -> str | None:
        """Why frames with these channels are plainly not of this detector, if they are not."""
        return foreign_channels(channel_ids, self.channel_ids()) if self.whole else None
