"""A face: three planes of strips, their active region and their drift direction."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from wirelap.configs import PLANES
from wirelap.errors import InputError, naming
from wirelap.geometry.strips import Strips, find_strips
from wirelap.geometry.wires import Bools, FaceWires, Floats, Wires, by_anode

_PARALLEL = 1e-3  # the sine of the least angle between two planes
_FLAT = 1e-2  # a plane's thickness over its size
_FARTHEST = 1e10  # mm; rounding starts to move wires beyond this


@dataclass(frozen=True, eq=False, repr=False)
class Face:
    """Points on a face are (..., 2): the detector coordinates `axes`, in mm."""

    source: FaceWires
    axis: int  # the drift axis: 0, 1, 2 for x, y, z
    side: int  # +1 or -1: the side of the wires, along `axis`, where the drift volume lies
    depths: Floats  # (3,) the coordinate of U, V and W along `axis`
    planes: tuple[Strips, ...]

    def __repr__(self) -> str:
        height, width = np.ptp(self.region, axis=0)
        wires = [len(plane.strip) for plane in self.planes]
        return f"Face({self.source}, drift={self.drift}, {height:.0f} x {width:.0f} mm, {wires=})"

    @property
    def drift(self) -> str:
        """Where the drift volume lies from the wires, such as "+x"."""
        return ("+" if self.side > 0 else "-") + "xyz"[self.axis]

    @property
    def axes(self) -> list[int]:
        """The two detector axes that the face spans."""
        return _other_axes(self.axis)

    @cached_property
    def region(self) -> Floats:
        """(2, 2): the lowest and the highest corner of the active region."""
        boxes = np.stack([plane.box for plane in self.planes])
        return np.stack([boxes[:, 0].max(axis=0), boxes[:, 1].min(axis=0)])

    @property
    def area(self) -> float:
        """The area of the active region, in mm²."""
        return float(np.prod(self.region[1] - self.region[0]))

    @cached_property
    def basis(self) -> Floats:
        """(2, 2): `[u, v] @ basis` is the point with the pitch coordinates u and v."""
        return np.linalg.inv(np.stack([plane.direction for plane in self.planes[:2]], axis=1))

    def holds(self, a: Floats, b: Floats, margin: float = 0.0) -> Bools:
        """Whether the points (a, b) lie in the active region, grown by `margin`."""
        low, high = self.region[0] - margin, self.region[1] + margin
        inside: Bools = (a >= low[0]) & (a <= high[0]) & (b >= low[1]) & (b <= high[1])
        return inside


def measure_faces(faces: list[FaceWires]) -> tuple[Face, ...]:
    """Find the strips of each face, or say why it can have no cells."""
    measured, anodes = [], by_anode(faces)
    for wires in faces:
        with naming(wires):
            measured.append(_measure(wires, anodes[wires.anode]))
    return tuple(measured)


def _other_axes(axis: int) -> list[int]:
    return [other for other in range(3) if other != axis]


def _measure(wires: FaceWires, anode: list[FaceWires]) -> Face:
    if len(wires.planes) != 3:
        raise InputError(f"has {len(wires.planes)} planes; a cell needs three")
    for name, plane in zip(PLANES, wires.planes, strict=True):
        if len(plane.ends) < 2:
            raise InputError(f"plane {name} has {len(plane.ends)} wires; a pitch needs two")
        for channel in plane.channels[~(np.abs(plane.ends) < _FARTHEST).all(axis=(1, 2))][:1]:
            raise InputError(
                f"an end of channel {channel} is not finite, or is past {_FARTHEST:g} mm"
            )
    extent = np.max([np.ptp(plane.ends, axis=(0, 1)) for plane in wires.planes], axis=0)
    axis = int(extent.argmin())
    if extent[axis] > _FLAT * extent.max():
        _check_one_depth(wires, _FLAT * extent.max())
        raise InputError("its planes do not lie at right angles to x, y or z")
    planes = tuple(_strips(*item, axis) for item in zip(PLANES, wires.planes, strict=True))
    for j, k in combinations(range(3), 2):
        if abs(planes[j].direction @ planes[k].along) < _PARALLEL:
            raise InputError(
                f"planes {PLANES[j]} and {PLANES[k]} are parallel; a cell needs three angles"
            )
    depths = np.array([plane.ends[..., axis].mean() for plane in wires.planes])
    # Electrons pass U before they reach W. Flattened planes face away from the anode's other face.
    lead = depths[0] - depths[2]
    if abs(lead) < 1e-6:
        siblings = [f.planes[-1] for f in anode if f.planes]
        lead = depths[2] - np.concatenate([plane.ends[..., axis] for plane in siblings]).mean()
    face = Face(wires, axis, -1 if lead < -1e-6 else 1, depths, planes)
    if (face.region[1] <= face.region[0]).any():
        raise InputError("its three planes do not overlap")
    return face


def _check_one_depth(wires: FaceWires, tolerance: float) -> None:
    """Name the cause where each wire lies flat, but a plane is in several layers."""
    for axis in range(3):
        depths = [plane.ends[..., axis] for plane in wires.planes]
        if max(np.ptp(ends, axis=1).max() for ends in depths) < 1e-3 * tolerance:
            for name, ends in zip(PLANES, depths, strict=True):
                if np.ptp(ends) > tolerance / 2:
                    raise InputError(
                        f"plane {name} has wires from {'xyz'[axis]} = {ends.min():g} to "
                        f"{ends.max():g} mm, so this is several faces; give each its own number "
                        "(in a LArSoft dump, in the tpc column)"
                    )


def _strips(name: str, wires: Wires, axis: int) -> Strips:
    with naming(f"plane {name}"):
        return find_strips(wires.ends[..., _other_axes(axis)], wires.channels)
