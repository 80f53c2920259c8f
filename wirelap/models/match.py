"""Does a map fit a frame? With the right one, nearly all the charge lies in MP3."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from wirelap.geometry import CellMap
from wirelap.projection import Projector

FITS = 0.5
"""The least excess at which a map fits."""

SATURATED = 0.98
"""A plane with more of its charge in MP3 by chance alone says nothing about the map."""

_SHIFTS = (0.25, 0.5, 0.75)  # of the span of the hits


@dataclass(frozen=True)
class Hits:
    """The `(n,)` rows, columns and charges of the hits of a frame of `shape` (C, T)."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    charge: NDArray[np.float32]
    shape: tuple[int, int]

    @classmethod
    def of(cls, charge: NDArray[np.float32], lit: NDArray[np.bool_]) -> Self:
        """From two `(C, T)` arrays. A hit whose charge is not a positive number weighs nothing."""
        places = np.flatnonzero(lit)
        rows, columns = np.divmod(places, max(lit.shape[1], 1))
        weights = np.nan_to_num(charge.ravel()[places], posinf=0).clip(0)
        return cls(rows, columns, weights, lit.shape).shifted(0)

    def shifted(self, ticks: NDArray[np.intp] | int) -> Self:
        """The hits moved in time, on just the ticks that they span.

        Empty ticks at either end would make chance look lower than it is.
        """
        columns = self.columns + ticks
        columns -= columns.min() if len(columns) else 0
        return replace(self, columns=columns, shape=(self.shape[0], columns.max(initial=0) + 1))


@dataclass(frozen=True)
class Score:
    """`(3,)` sums of charge, one for each plane, which add up over events.

    Attributes:
        total: all the charge in hits.
        matched: that in MP3.
        shifted: that in MP3 with this plane shifted in time, which is what chance gives.
    """

    total: NDArray[np.float64]
    matched: NDArray[np.float64]
    shifted: NDArray[np.float64]

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.total + other.total, self.matched + other.matched, self.shifted + other.shifted
        )

    @property
    def unmatched(self) -> float:
        return float((self.total - self.matched).sum())

    @property
    def in_mp3(self) -> NDArray[np.float64]:
        return self.matched / np.where(self.total > 0, self.total, 1)

    @property
    def chance(self) -> NDArray[np.float64]:
        return self.shifted / np.where(self.total > 0, self.total, 1)

    @property
    def excess(self) -> NDArray[np.float64]:
        """How far each plane that is not saturated gets from chance (0) to all its charge (1)."""
        telling = self.chance <= SATURATED
        return (self.in_mp3 - self.chance)[telling] / (1 - self.chance[telling])

    @property
    def fits(self) -> bool:
        """A mistake in any plane lowers all three, so the best one decides.

        The others may rightly hold charge that the map cannot place, as where U and V channels
        run on into another anode.
        """
        return bool(self.excess.max(initial=0) >= FITS)


class Matcher:
    """Scores hits against one map."""

    def __init__(self, cells: CellMap, device: torch.device | str = "cpu") -> None:
        self.cells, self.device = cells, device
        self.projector = Projector(cells).to(device)

    def mp2(self, hits: Hits) -> NDArray[np.bool_]:
        """`(C, T)`. A plane's MP2 does not depend on its own hits; those within it are MP3."""
        lit = np.zeros(hits.shape, bool)
        lit[hits.rows, hits.columns] = True
        mp2, _ = self.projector.coincidence(torch.from_numpy(lit).to(self.device))
        return mp2.cpu().numpy()

    def score(self, hits: Hits) -> Score:
        mp2, ticks = self.mp2(hits), hits.shape[1]
        planes = self.cells.planes[hits.rows]

        def charge(chosen: NDArray[np.bool_] | bool) -> NDArray[np.float64]:
            return np.bincount(planes, hits.charge * chosen, minlength=3).astype(np.float64)

        shifts = [max(round(share * (ticks - 1)), 1) for share in _SHIFTS]
        shifted = [charge(mp2[hits.rows, (hits.columns + shift) % ticks]) for shift in shifts]
        return Score(charge(True), charge(mp2[hits.rows, hits.columns]), np.mean(shifted, axis=0))
