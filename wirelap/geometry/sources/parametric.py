"""The wires of a detector that a config gives as parameters.

Each plane is a `Grid`: evenly spaced lines, cut to a box. `draw_detector` places three on each
face and numbers their channels. `variants` draws single planes of a wires file with the same grid.
"""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from wirelap.configs import PLANES, AnodeConfig, DetectorConfig, PlaneConfig
from wirelap.errors import InputError, naming
from wirelap.geometry.limits import MAX_CELLS, check_cells, check_wires
from wirelap.geometry.strips import COLLINEAR
from wirelap.geometry.wires import FaceWires, Floats, Ints, Wires

_DEPTHS = (15.0, 10.0, 5.0)  # mm from the anode's position to U, V and W, unless given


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

    @property
    def across(self) -> Floats:
        """(n,) how far each wire lies from the box's centre, along the pitch."""
        return self.shift + (np.arange(self.count) - (self.count - 1) / 2) * self.pitch

    def half(self, rise: float) -> tuple["Grid", Ints]:
        """The upper or lower half, centred `rise` above this grid, and which wires it has."""
        size = (self.size[0] / 2, self.size[1])
        across = self.across - math.copysign(size[0] / 2, rise) * self.direction[0]
        wires = np.flatnonzero(np.abs(across) < np.abs(self.direction) @ size / 2 - 1e-6)
        if not len(wires):
            raise InputError("one of the two stacked faces gets none of its wires")
        center, shift = (self.center[0] + rise, self.center[1]), float(across[wires].mean())
        return Grid(self.pitch, self.angle, size, center, shift, len(wires)), wires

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
        across, half = self.across, np.array(self.size) / 2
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


def draw_detector(config: DetectorConfig) -> list[FaceWires]:
    """Every face of a resolved config."""
    anodes = config.anodes or (AnodeConfig(ident=0),)
    grids = [[_grid(config, anode, k) for k in range(3)] for anode in anodes]
    check_crossings(grids[0])
    copies = 2 if config.wrapped or config.stacked else 1
    check_wires(copies * sum(grid.count for three in grids for grid in three))
    channels = _Channels(config)
    faces = []
    for anode, three in zip(anodes, grids, strict=True):
        planes = []
        for k, grid in enumerate(three):
            with naming(f"anode {anode.ident}, planes.{PLANES[k]}"):
                planes.append(_draw_plane(config, anode, k, grid, channels))
        for f, wires in enumerate(zip(*planes, strict=True)):
            faces.append(FaceWires(anode.ident, anode.first_face + f, wires))
    return faces


def _grid(config: DetectorConfig, anode: AnodeConfig, k: int) -> Grid:
    plane, own = config.planes[k], anode.planes[k]
    height, width = plane.height or config.height, plane.width or config.width
    assert height and width and plane.pitch and plane.angle is not None
    y, z = np.sum([(anode.position or (0, 0, 0))[1:], plane.offset, own.offset], axis=0)
    angle = -plane.angle if anode.flip_angles else plane.angle
    size = (2 * height if config.stacked else height, width)
    return Grid(plane.pitch, angle, size, (y, z), plane.shift + own.shift, plane.count)


def _draw_plane(
    config: DetectorConfig, anode: AnodeConfig, k: int, grid: Grid, channels: "_Channels"
) -> list[Wires]:
    """Plane k on each face of an anode."""
    x, _, z = anode.position or (0.0, 0.0, 0.0)
    depth = config.planes[k].depth
    depth = (_DEPTHS[k] if depth is None else depth) * (1 if anode.facing == "+x" else -1)
    ends, wire = [grid.ends(0, x + depth)], np.arange(grid.count)
    numbers = [wire]
    if config.wrapped:
        back = grid.turned(z)
        back = replace(back, shift=back.shift + config.planes[k].back_shift)
        ends.append(back.ends(0, x - depth))
        numbers = wrap(grid, config.planes[k].channels) if k < 2 else [wire, wire + len(wire)]
    if config.stacked:
        assert config.height
        (upper, above), (lower, below) = (grid.half(y * config.height / 2) for y in (1, -1))
        ends = [half.ends(0, x + depth) for half in (upper, lower)]
        # Channels count up y. A U or V wire keeps its channel from face to face.
        rising = wire if grid.direction[0] >= 0 else wire[::-1]
        numbers = [rising[above], rising[below]]
        if k == 2:
            numbers = [len(below) + np.arange(len(above)), np.arange(len(below))]
    numbers = _numbers(config.planes[k], numbers)
    first = channels.first(anode, k, max(int(n.max(initial=0)) for n in numbers) + 1)
    return [Wires(e, first + n) for e, n in zip(ends, numbers, strict=True)]


def _numbers(plane: PlaneConfig, numbers: list[Ints]) -> list[Ints]:
    """Each face's channels, from the plane's first: `numbers`, unless the config has its own."""
    faces = len(numbers)
    channels = plane.channels or max(int(n.max(initial=0)) for n in numbers) + 1
    if plane.numbering is None:
        return [n % channels for n in numbers]
    if len(plane.numbering) != faces:
        raise InputError(f"numbering needs one entry for each of the {faces} faces")
    rules = zip(plane.numbering, numbers, strict=True)
    return [(rule.start + rule.step * np.arange(len(n))) % channels for rule, n in rules]


class _Channels:
    """Hands out a range of channel IDs to each plane of each anode."""

    def __init__(self, config: DetectorConfig) -> None:
        self.config = config
        self.taken: dict[tuple[int, int], range] = {}
        self.free = 0

    def first(self, anode: AnodeConfig, k: int, count: int) -> int:
        own = anode.planes[k]
        if own.shared_with is not None:
            if (own.shared_with, k) not in self.taken:
                raise InputError(f"shared_with: no earlier anode has the ident {own.shared_with}")
            self.taken[anode.ident, k] = self.taken[own.shared_with, k]
            return self.taken[anode.ident, k].start
        first = own.first_channel
        if first is None and len(self.taken) < 3:
            first = self.config.planes[k].first_channel
        if first is None:
            first = self.free
        for (ident, j), ids in self.taken.items() if first < self.free else ():
            if first < ids.stop and ids.start < first + count:
                raise InputError(
                    f"its channels {first} to {first + count - 1} run into those of anode {ident}, "
                    f"plane {PLANES[j]}; change first_channel, or give shared_with"
                )
        self.taken[anode.ident, k] = range(first, first + count)
        self.free = max(self.free, first + count)
        return first
