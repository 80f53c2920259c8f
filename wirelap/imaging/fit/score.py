"""The share of a frame's charge that a map puts in MP3, beside the share that chance puts there."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from wirelap.data import Frame
from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats, Ints
from wirelap.projection import Projector

FITS = 0.5
"""The least excess at which a map fits."""

SATURATED = 0.98
"""A plane with more of its charge in MP3 by chance alone says nothing about the map."""

_SAMPLES = 2048
_SHIFTS = (0.25, 0.5, 0.75)  # of the span of the hits


def find_hits(
    cells: CellMap, frame: Frame, threshold: float, dead_as_hit: bool
) -> NDArray[np.bool_]:
    """`(C, T)`: the values above the threshold, and on request the dead channels."""
    hits = frame.data > threshold
    if dead_as_hit:
        hits |= frame.dead
        hits[cells.dead] = True
    return hits


@dataclass(frozen=True)
class Hits:
    """The `(n,)` rows, columns and charges of the hits of a frame of `shape` (C, T)."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    charge: NDArray[np.float32]
    shape: tuple[int, int]

    @classmethod
    def of(cls, charge: Floats, lit: NDArray[np.bool_]) -> Self:
        """From two `(C, T)` arrays. A hit whose charge is not a positive number weighs nothing."""
        places = np.flatnonzero(lit)
        rows, columns = np.divmod(places, max(lit.shape[1], 1))
        weights = np.nan_to_num(charge.ravel()[places], posinf=0).clip(0)
        return cls(rows, columns, weights, lit.shape).shifted(0)

    def sample(self, chosen: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The rows and columns of an even sample of the chosen hits' charge."""
        charge = np.cumsum(np.r_[0, self.charge * chosen], dtype=np.float64)
        count = _SAMPLES if charge[-1] else 0
        sample = np.searchsorted(charge, (np.arange(count) + 0.5) / _SAMPLES * charge[-1]) - 1
        return self.rows[sample], self.columns[sample]

    def shifted(self, ticks: NDArray[np.intp] | int) -> Self:
        """The hits moved in time, on just the ticks that they span.

        Empty ticks at either end would make chance look lower than it is.
        """
        columns = self.columns + ticks
        columns -= columns.min() if len(columns) else 0
        return replace(self, columns=columns, shape=(self.shape[0], columns.max(initial=0) + 1))


@dataclass(frozen=True)
class Tally:
    """`(3,)` sums of charge, one for each plane, which add up over events.

    Attributes:
        total: all of it.
        matched: that in MP3.
        lucky: that which chance alone puts in MP3.
    """

    total: Floats
    matched: Floats
    lucky: Floats

    def __add__(self, other: Self) -> Self:
        return replace(self, **{key: x + getattr(other, key) for key, x in vars(self).items()})

    @property
    def unmatched(self) -> float:
        return float((self.total - self.matched).sum())

    @property
    def in_mp3(self) -> Floats:
        return self.matched / np.where(self.total > 0, self.total, 1)

    @property
    def chance(self) -> Floats:
        return self.lucky / np.where(self.total > 0, self.total, 1)

    @property
    def excess(self) -> Floats:
        """How far each plane that is not saturated gets from chance (0) to all its charge (1)."""
        telling = self.chance <= SATURATED
        return (self.in_mp3 - self.chance)[telling] / (1 - self.chance[telling])


@dataclass(frozen=True)
class Score(Tally):
    """The tally of all the charge in hits. Chance is what a plane keeps when shifted in time.

    Attributes:
        shared: the tally of only as much charge, at each tick, as the weakest plane saw. No map
            can match the rest, such as a steep track that an induction plane lost. Chance is the
            greater of that by a shift in time and that by a move to any row of the plane.
    """

    shared: Tally

    @property
    def overlap(self) -> float:
        """The shared part of the strongest plane's charge. No row order within a plane moves it."""
        return float(self.shared.total.max() / (self.total.max() or 1))

    @property
    def fits(self) -> bool:
        """A mistake in any plane lowers all three, so the best one decides.

        The others may rightly hold charge that the map cannot place, as where U and V channels
        run on into another anode.
        """
        return bool(self.shared.excess.max(initial=0) >= FITS)


class Matcher:
    """Scores hits against one map."""

    def __init__(self, cells: CellMap, projector: Projector | None = None) -> None:
        self.cells, self.projector = cells, projector or Projector(cells)

    def mp2(self, hits: Hits) -> NDArray[np.bool_]:
        """`(C, T)`. A plane's MP2 does not depend on its own hits; those within it are MP3."""
        lit = np.zeros(hits.shape, bool)
        lit[hits.rows, hits.columns] = True
        mp2, _ = self.projector.coincidence(torch.from_numpy(lit).to(self.projector.device))
        return mp2.cpu().numpy()

    def score(self, hits: Hits) -> Score:
        mp2, ticks = self.mp2(hits), hits.shape[1]
        planes = self.cells.planes[hits.rows].astype(np.intp)
        shifts = [max(round(share * (ticks - 1)), 1) for share in _SHIFTS]
        matched = mp2[hits.rows, hits.columns]
        shifted = np.mean([mp2[hits.rows, (hits.columns + by) % ticks] for by in shifts], axis=0)
        # (3, T): the share of a plane's rows that are in MP2, and its charge
        lit = np.stack([mp2[self.cells.planes == k].mean(0, np.float32) for k in range(3)])
        seen = np.bincount(planes * ticks + hits.columns, hits.charge, 3 * ticks).reshape(3, ticks)
        shared = hits.charge * (seen.min(0) / np.where(seen > 0, seen, 1))[planes, hits.columns]

        def sums(charge: Floats, *shares: NDArray[Any] | int) -> list[Floats]:
            return [np.bincount(planes, charge * x, 3).astype(np.float64) for x in shares]

        total, in_mp3, *lucky = sums(shared, 1, matched, shifted, lit[planes, hits.columns])
        tally = Tally(total, in_mp3, np.maximum(*lucky))
        total, in_mp3, by_shift = sums(hits.charge, 1, matched, shifted)
        return Score(total, in_mp3, by_shift, tally)


def best_shift(rows: Ints, columns: Ints, mp2: NDArray[np.bool_]) -> tuple[int, int]:
    """The least shift along the second axis that puts most of these hits in MP2, and how many."""
    ticks = mp2.shape[1]
    counts = np.zeros(2 * ticks, np.int16)
    for row, column in zip(rows, columns, strict=True):
        counts[ticks - column : 2 * ticks - column] += mp2[row]
    shifts = np.flatnonzero(counts == counts.max()) - ticks
    return int(shifts[np.abs(shifts).argmin()]), int(counts.max())
