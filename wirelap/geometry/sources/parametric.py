"""The wires of a detector that a config gives as parameters."""

from dataclasses import replace

import numpy as np

from wirelap.configs import PLANES, AnodeConfig, DetectorConfig, PlaneConfig
from wirelap.errors import InputError, naming
from wirelap.geometry.limits import check_wires
from wirelap.geometry.sources.drawing import Grid, check_crossings, wrap
from wirelap.geometry.wires import FaceWires, Ints, Wires

_DEPTHS = (15.0, 10.0, 5.0)  # mm from the anode's position to U, V and W, unless given


def draw_detector(config: DetectorConfig) -> list[FaceWires]:
    """Every face of a resolved config."""
    anodes = config.anodes or (AnodeConfig(ident=0),)
    grids = [[_grid(config, anode, k) for k in range(3)] for anode in anodes]
    check_crossings(grids[0])
    check_wires(sum(grid.count for three in grids for grid in three) * (1 + bool(config.wrapped)))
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
    return Grid(plane.pitch, angle, (height, width), (y, z), plane.shift + own.shift, plane.count)


def _draw_plane(
    config: DetectorConfig, anode: AnodeConfig, k: int, grid: Grid, channels: "_Channels"
) -> list[Wires]:
    """Plane k on each face of an anode."""
    x, _, z = anode.position or (0.0, 0.0, 0.0)
    depth = config.planes[k].depth
    depth = (_DEPTHS[k] if depth is None else depth) * (1 if anode.facing == "+x" else -1)
    ends = [grid.ends(0, x + depth)]
    if config.wrapped:
        back = grid.turned(z)
        back = replace(back, shift=back.shift + config.planes[k].back_shift)
        ends.append(back.ends(0, x - depth))
    numbers = _numbers(config.planes[k], grid, len(ends), wraps=len(ends) == 2 and k < 2)
    first = channels.first(anode, k, max(int(n.max(initial=0)) for n in numbers) + 1)
    return [Wires(e, first + n) for e, n in zip(ends, numbers, strict=True)]


def _numbers(plane: PlaneConfig, grid: Grid, faces: int, wraps: bool) -> list[Ints]:
    """The channel of each wire on each face, counted from the plane's first."""
    wire = np.arange(grid.count)
    numbers = wrap(grid, plane.channels) if wraps else [wire + f * len(wire) for f in range(faces)]
    channels = plane.channels or max(int(n.max(initial=0)) for n in numbers) + 1
    if plane.numbering is None:
        return [n % channels for n in numbers]
    if len(plane.numbering) != faces:
        raise InputError(f"numbering needs one entry for each of the {faces} faces")
    return [(rule.start + rule.step * wire) % channels for rule in plane.numbering]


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
