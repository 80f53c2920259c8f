"""One event in memory."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wirelap.errors import InputError


@dataclass(frozen=True, eq=False)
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
    """

    ident: int
    data: NDArray[np.float32]
    channel_ids: NDArray[np.int64]
    dead: NDArray[np.bool_]
    time: float = 0.0
    tick: float = 500.0
    first_tick: int = 0
    tags: tuple[str, ...] = ("gauss",)

    @property
    def tick_times(self) -> NDArray[np.float64]:
        """`(T,)`, the time of each column in ns."""
        ticks = self.first_tick + np.arange(self.data.shape[-1], dtype=np.float64)
        return self.time + self.tick * ticks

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
        return replace(self, data=data, dead=dead, tick=self.tick * factor, first_tick=first)
