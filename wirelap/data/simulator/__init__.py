"""Simulated events: tracks or deposits in, Wire-Cell's tags out. It does not import torch."""

from collections.abc import Sequence
from copy import copy
from numbers import Integral
from typing import Self

import numpy as np

from wirelap.configs.training_simulation import SimulationConfig
from wirelap.data.frame import Frame
from wirelap.data.simulator.deposits import DepositFile, Deposits
from wirelap.data.simulator.drift import drift, splat
from wirelap.data.simulator.readout import INDUCTION_SPREAD, MARGIN, WAVEFORM_TAGS, Readout
from wirelap.data.simulator.tracks import check_tracks, moved_at_random, random_tracks
from wirelap.data.simulator.truth import Truth, truth_in_cells
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.memory import check_memory

__all__ = ["ANGLE_SUFFIX", "TAGS", "TRUTH", "SimulationConfig", "Simulator", "Truth"]

TRUTH = "deposplat"
ANGLE_SUFFIX = "_angle"
_ANGLES = TRUTH + ANGLE_SUFFIX
TAGS = (*WAVEFORM_TAGS[:-1], TRUTH, _ANGLES, WAVEFORM_TAGS[-1])
_BYTES_A_PIXEL = 37  # six tags, three working layers and the dead mask


class Simulator:
    """Makes events on a map. An event depends on its ident and the config alone.

    Attributes:
        sets: the numbers of the deposit file's sets, which events take in turn; empty for tracks.
    """

    def __init__(self, cells: CellMap, config: SimulationConfig | None = None) -> None:
        if not (isinstance(cells, CellMap) and isinstance(config, SimulationConfig | None)):
            given = f"{type(cells).__name__} and {type(config).__name__}"
            raise InputError(f"Simulator takes a CellMap and a SimulationConfig, not {given}")
        self.cells, self.config = cells, config or SimulationConfig()
        rows, ticks = len(cells.channel_ids), self.config.ticks
        check_memory(rows * ticks * _BYTES_A_PIXEL, f"an event of {rows} channels x {ticks} ticks")
        self._readout = Readout(self.config)
        self._file = DepositFile(self.config.deposits) if self.config.deposits else None
        self.sets = self._file.sets if self._file else []
        if self.sets:
            self._check_deposits()
        else:
            check_tracks(cells, self.config)

    def _check_deposits(self) -> None:
        """Read every set now, so that a bad one does not stop a run later."""
        events = map(self.deposits, range(len(self.sets)))
        if not sum(len(list(drift(event, self.cells, self.config))) for event in events):
            first = self.deposits(0)
            spans = zip("xyzt", (*first.points.T, first.times), strict=True)
            extent = ", ".join(f"{n} {v.min():.0f} to {v.max():.0f}" for n, v in spans if len(v))
            raise InputError(
                f"{self.config.deposits}: no deposit reaches this anode within the "
                f"{self.config.ticks} ticks; those of set {self.sets[0]} lie at (mm, µs) {extent}; "
                'to move them into view, set simulation.placement = "random" or --placement random'
            )

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that an event can have. A deposit file does not tell the angles of tracks."""
        return tuple(tag for tag in TAGS if tag != _ANGLES or not self.sets)

    def check_tags(self, names: Sequence[str]) -> None:
        """Refuse a tag that is unknown, or named twice."""
        for name in names:
            if name not in self.tags or names.count(name) > 1:
                raise InputError(
                    f"the simulator makes one each of the tags {', '.join(self.tags)}, so not "
                    f"{name!r}; other tags must come from frame files"
                )

    def split(self, held_out: float) -> tuple[Self, Self]:
        """Two simulators that share no deposits, the second with that share of the sets.

        A file's only set goes to the first, and the second makes tracks.
        """
        first, second = copy(self), copy(self)
        cut = max(1, len(self.sets) - max(1, round(held_out * len(self.sets))))
        first.sets, second.sets = self.sets[:cut], self.sets[cut:]
        return first, second

    def _random(self, ident: int, purpose: int) -> np.random.Generator:
        seeds = np.random.SeedSequence(self.config.seed, spawn_key=(ident, purpose))
        return np.random.Generator(np.random.SFC64(seeds))

    def deposits(self, ident: int) -> Deposits:
        """An event's deposits before the drift, with those outside the detector."""
        if not isinstance(ident, Integral) or ident < 0:
            raise InputError(f"an event's ident must be an integer from 0 up, not {ident!r}")
        random = self._random(ident, 0)
        if not self.sets or self._file is None:
            return random_tracks(self.cells, self.config, random)
        deposits = self._file.read(self.sets[ident % len(self.sets)])
        if self.config.placement == "file":
            return deposits
        return moved_at_random(deposits, self.cells, self.config, random)

    def truth(self, ident: int = 0, rebin: int = 1) -> Truth:
        """The charge that `deposplat` projects, in the cell view and summed over `rebin` ticks."""
        if not isinstance(rebin, Integral) or rebin < 1:
            raise InputError(f"rebin must be a whole number from 1 up, not {rebin!r}")
        arrivals = drift(self.deposits(ident), self.cells, self.config)
        return truth_in_cells(arrivals, self.cells, self.config, rebin)

    def event(self, ident: int = 0, tags: str | Sequence[str] | None = None) -> Frame:
        """One event, as `(C, T)` for a tag or `(tags, C, T)` for a list; by default all `tags`."""
        names = self.tags if tags is None else (tags,) if isinstance(tags, str) else tuple(tags)
        self.check_tags(names)
        cells, config = self.cells, self.config
        arrivals = list(drift(self.deposits(ident), cells, config))
        shape = (len(cells.planes), config.ticks + 2 * MARGIN)
        dead = cells.dead | (self._random(ident, 1).random(shape[0]) < config.dead_fraction)
        data = np.zeros((len(names), shape[0], config.ticks), np.float32)
        layers = dict(zip(names, data, strict=True))

        waves = [name for name in layers if name in WAVEFORM_TAGS]
        truth = np.zeros((1 + (_ANGLES in names), *shape), np.float32)
        induced = np.zeros((1, *shape), np.float32)
        for plane in range(3):
            for face in arrivals:
                splat(truth, face, plane, cells, config)
                if waves and plane < 2:
                    splat(induced, face, plane, cells, config, INDUCTION_SPREAD)
            if waves:
                rows = np.flatnonzero((cells.planes == plane) & ~dead)
                charge, noise = (induced if plane < 2 else truth)[0], self._random(ident, 2 + plane)
                self._readout.fill({tag: layers[tag] for tag in waves}, charge, rows, plane, noise)
        for name, values in zip((TRUTH, _ANGLES), truth, strict=False):
            if name in layers:
                layers[name][:] = values[:, MARGIN:-MARGIN]
        return Frame(
            ident,
            data[0] if isinstance(tags, str) else data,
            cells.channel_ids,
            np.repeat(dead[:, None], config.ticks, axis=1),
            tick=config.tick * 1000,
            tags=names,
        )
