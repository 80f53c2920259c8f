"""One event in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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
