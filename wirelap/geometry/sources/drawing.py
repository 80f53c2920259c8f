"""Wires from parameters: evenly spaced lines in a box, and the channels that wrapping gives."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.limits import MAX_CELLS, check_cells, check_wires
from wirelap.geometry.strips import COLLINEAR
from wirelap.geometry.wires import Floats, Ints


@dataclass(frozen=True)
class Grid:
    """The wires of one plane, on a face's two axes (y and z for a drift along x)."""

    pitch: float
    angle: float  # degrees
    size: tuple[float, float]
    center: tuple[float, float]
    shift: float = 0.0  # of the middle wire from the box's centre, along the pitch
    given_count: int | None = None

    @property
    def direction(self) -> Floats:
        """(2,) along the pitch; wires along z are counted up y, whichever sign their angle has."""
        angle = math.radians(self.angle)
        return np.array(
            [1.0, 0.0] if abs(self.angle) == 90 else [-math.sin(angle), math.cos(angle)]
        )

    @property
    def count(self) -> int:
        """As given, or enough wires for their strips to cover the box."""
        extent = float(np.abs(self.direction) @ self.size) - 2 * abs(self.shift)
        return self.given_count or max(math.ceil(min(extent / self.pitch, 1e18) - 0.05), 0)

    def turned(self, about: float) -> "Grid":
        """The same wires turned by 180 degrees about a line along y, at z = `about`."""
        shift = self.shift if abs(self.angle) == 90 else -self.shift
        center = (self.center[0], 2 * about - self.center[1])
        return replace(self, angle=-self.angle, center=center, shift=shift)

    def ends(self, axis: int, depth: float) -> Floats:
        """(n, 2, 3): the wires in pitch order, at `depth` along the drift axis."""
        check_wires(self.count)
        if self.pitch <= 2 * COLLINEAR:
            raise InputError(f"the pitch must be over {2 * COLLINEAR} mm, not {self.pitch}")
        across = self.shift + (np.arange(self.count) - (self.count - 1) / 2) * self.pitch
        half = np.array(self.size) / 2
        if np.abs(across).max(initial=0) >= np.abs(self.direction) @ half:
            raise InputError(
                f"{self.count} wires at a pitch of {self.pitch} mm do not fit in "
                f"{self.size[0]:g} x {self.size[1]:g} mm; leave out `count` and `shift` to fill it"
            )
        middle = across[:, None] * self.direction
        along = np.array([self.direction[1], -self.direction[0]])
        moves = np.abs(along) > 1e-12
        walls = np.multiply.outer([-1, 1], half[moves] * np.sign(along[moves]))
        low, high = (walls[:, None] - middle[:, moves]) / along[moves]
        reach = np.stack([low.max(axis=1), high.min(axis=1)], axis=1)
        flat: Floats = self.center + middle[:, None] + reach[..., None] * along
        return np.insert(flat, axis, depth, axis=2)


def wrap(grid: Grid, channels: int | None = None) -> list[Ints]:
    """The channels, from 0, of the wires of `grid` and of their continuation on the other face."""
    wire = np.arange(grid.count)
    if abs(grid.angle) == 90:
        return [wire, wire]
    # Unrolled, the second face lies one width further on, and is seen from behind.
    half = max(round(grid.size[1] * grid.direction[1] / grid.pitch), 1)
    channels = channels or 2 * half
    return [wire % channels, (wire[::-1] + channels // 2) % channels]


def check_crossings(grids: list[Grid]) -> None:
    """Refuse a face with too many cells before its wires are drawn."""
    area = float(np.prod(np.min([grid.size for grid in grids], axis=0)))
    crossings = 0.0
    for a, b in combinations(grids, 2):
        sine = abs(math.sin(math.radians(a.angle - b.angle)))
        crossings += min(area * sine / a.pitch / b.pitch, a.count * b.count)
    # `nearest` keeps only the U x V crossings, and `build` makes the exact check.
    if crossings > 10 * MAX_CELLS:
        check_cells(crossings)
