"""How alike the signals of neighbouring wires are, under one order of the rows or another.

A track passes from each wire to the next, so a miswired cable shows as a break at its ends. That
takes no other plane, and still tells in a frame so busy that nearly everything lies in MP3.
`mistakes` and `miswiring` use it beside the score.
"""

from typing import NamedTuple

import numpy as np

from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats, Ints
from wirelap.imaging.fit.score import Hits

_SLICE = 8  # ticks, so that a slanted track is on two neighbours at once


class Change(NamedTuple):
    """The likeness of the pairs of rows that a new order makes neighbours, and that it parts."""

    joined: Floats
    parted: Floats

    @property
    def gain(self) -> float:
        return float(self.joined.sum() - self.parted.sum())

    @property
    def significance(self) -> float:
        """The gain, in units of the most that it would scatter by in a frame with no tracks."""
        return self.gain / (float(np.linalg.norm(np.r_[self.joined, self.parted])) or 1)


class Continuity:
    """The signals of one event, and the pairs of rows that a map calls neighbours."""

    def __init__(self, cells: CellMap, hits: Hits) -> None:
        self._rows, slices = hits.shape[0], hits.shape[1] // _SLICE + 1
        places = hits.rows * slices + hits.columns // _SLICE
        charge = np.bincount(places, hits.charge, self._rows * slices).reshape(-1, slices)
        # The root keeps one large pulse from outweighing the other tracks on its wire.
        self._signals = np.sqrt(charge, dtype=np.float32)
        self._links = np.hstack([[group[:-1], group[1:]] for group in cells.groups])

    def likeness(self, first: Ints, second: Ints) -> Floats:
        """For each pair of rows, the share of their signal that they have in common, 0 to 1."""
        one, other = self._signals[first], self._signals[second]
        share: Floats = 2 * np.minimum(one, other).sum(1) / (one + other).sum(1).clip(1e-30)
        return share

    def change(self, moved: Ints) -> Change:
        """What happens if the signal of each row `r` goes to row `moved[r]`."""
        old, new = (
            links.min(axis=0) * self._rows + links.max(axis=0)
            for links in (self._links, moved.argsort()[self._links])
        )
        only = (np.setdiff1d(a, b, assume_unique=True) for a, b in ((new, old), (old, new)))
        return Change(*(self.likeness(*np.divmod(pairs, self._rows)) for pairs in only))
