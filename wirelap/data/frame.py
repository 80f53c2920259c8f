"""`Frame`: one event in memory, as the frame files and the simulator give it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wirelap.errors import InputError
from wirelap.geometry.rows import rows_of


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """One event, on C rows and T ticks.

    Attributes:
        ident: the event's number in its file.
        data: `(C, T)` float32, or `(tags, C, T)` for a list of tags.
        channel_ids: `(C,)`, the ID of each row.
        dead: `(C, T)` bool, where the event's `bad` mask calls a channel dead.
        time: the time of tick 0, in ns.
        tick: the length of a tick, in ns.
        first_tick: the tick of column 0.
        tags: the name of each `(C, T)` array in `data`.
        rebin: how many ticks `rebinned` has averaged into each column.
        absent: the IDs of the rows that are zero because the file does not list them.
    """

    ident: int
    data: NDArray[np.float32]
    channel_ids: NDArray[np.int64]
    dead: NDArray[np.bool_]
    time: float = 0.0
    tick: float = 500.0
    first_tick: int = 0
    tags: tuple[str, ...] = ("gauss",)
    rebin: int = 1
    absent: tuple[int, ...] = ()

    def __repr__(self) -> str:
        rows, ticks = self.data.shape[-2:]
        return (
            f"Frame(event {self.ident}, tags={self.tags}, channels={rows:,}, "
            f"ticks {self.first_tick} to {self.first_tick + ticks} of {self.tick:g} ns)"
        )

    @property
    def tick_times(self) -> NDArray[np.float64]:
        """`(T,)`, the time at which each column starts, in ns. Positions need `drift_times`."""
        ticks = self.first_tick + np.arange(self.data.shape[-1], dtype=np.float64)
        return self.time + self.tick * ticks

    @property
    def drift_times(self) -> NDArray[np.float64]:
        """`(T,)`, how long the charge in each column has drifted since time 0, in µs.

        A rebinned column lies at the middle of its ticks. A negative `time` counts: the readout
        began before the trigger. A positive one is a time stamp, as LArSoft stores, and does not.
        """
        middle = (1 - 1 / self.rebin) / 2
        ticks = self.first_tick + middle + np.arange(self.data.shape[-1], dtype=np.float64)
        return (min(self.time, 0) + self.tick * ticks) / 1000

    def on_rows(self, channel_ids: ArrayLike) -> "Frame":
        """The frame with these channels as its rows, such as a map's. Those it lacks are zero."""
        ids = np.asarray(channel_ids, np.int64)
        if np.array_equal(ids, self.channel_ids):
            return self
        known = np.isin(ids, self.channel_ids)
        data = np.zeros((*self.data.shape[:-2], len(ids), self.data.shape[-1]), np.float32)
        dead = np.zeros(data.shape[-2:], bool)
        if known.any():
            rows = rows_of(self.channel_ids, ids[known])
            data[..., known, :], dead[known] = self.data[..., rows, :], self.dead[rows]
        absent = tuple(ids[~known | np.isin(ids, self.absent)].tolist())
        return replace(self, data=data, channel_ids=ids, dead=dead, absent=absent)

    def rebinned(self, factor: int) -> "Frame":
        """The mean of each `factor` ticks, counted from tick 0 so that any two frames line up.

        Ticks outside the frame count as zero. A new tick is dead if any of its old ones is.
        """
        if factor < 1:
            raise InputError(f"the rebinning factor must be 1 or more, not {factor}")
        if factor == 1:
            return self
        first, lead = divmod(self.first_tick, factor)
        ticks = self.data.shape[-1]
        count = -(-(lead + ticks) // factor) if ticks else 0
        data = np.zeros((*self.data.shape[:-1], count), np.float32)
        dead = np.zeros((len(self.dead), count), bool)
        for column in range(min(factor, ticks)):
            start = (lead + column) // factor
            bins = slice(start, start + len(range(column, ticks, factor)))
            data[..., bins] += self.data[..., column::factor]
            dead[:, bins] |= self.dead[:, column::factor]
        data /= factor
        tick, rebin = self.tick * factor, self.rebin * factor
        return replace(self, data=data, dead=dead, tick=tick, first_tick=first, rebin=rebin)
