"""The cell finders. Each walks the U x V rhombi of a face, a block at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from wirelap.geometry.face import Face
from wirelap.geometry.polygons import area_and_centroid, between, overlaps
from wirelap.geometry.wires import Bools, Floats, Ints, ranges

Definition = Literal["overlap", "nearest"]
SLIVER = 1e-3  # of a rhombus's area: less is rounding in the source
NEAR = 0.01  # of a W pitch
_BLOCK = 65_536  # cells


class Block(NamedTuple):
    """M cells of one face."""

    wires: Ints  # (3, M)
    centers: Floats  # (2, M) on the face's axes
    areas: Floats  # (M,)

    def take(self, index: Ints) -> "Block":
        return Block(self.wires.take(index, 1), self.centers.take(index, 1), self.areas[index])


def estimate_cells(face: Face, definition: Definition) -> int:
    """About how many cells there are: lines cut a region into as many pieces as they cross."""
    pairs = [(0, 1)] if definition == "nearest" else [(0, 1), (0, 2), (1, 2)]
    spans = (_crossed(face, *pair) for pair in pairs)
    return sum(int(np.maximum(stop - first - 1, 0).sum()) for first, stop in spans)


def find_cells(face: Face, definition: Definition) -> Iterator[Block]:
    """The cells of a face, ordered by U, V and W wire."""
    first, stop = _crossed(face, 0, 1)
    done = np.cumsum(np.maximum(stop - first, 0))
    marks = np.linspace(0, done[-1], estimate_cells(face, definition) // _BLOCK + 2)
    for low, high in pairwise(np.unique(np.r_[0, done.searchsorted(marks[1:-1]), len(done)])):
        u, v = ranges(first[low:high], stop[low:high])
        block = FINDERS[definition](face, u + low, v)
        if any(plane.split for plane in face.planes):
            block = block.take(np.lexsort(block.wires[::-1]))
        yield Block(
            block.wires.astype(np.int32, copy=False),
            *(part.astype(np.float32) for part in block[1:]),
        )


def _crossed(face: Face, j: int, k: int) -> tuple[Ints, Ints]:
    """For each strip of plane j, the range of strips of plane k that it meets in the region."""
    plane, other = face.planes[j], face.planes[k]
    margin = NEAR * face.planes[2].pitch
    (a, b), (c, d) = face.region + np.array([[-margin], [margin]])
    region = np.broadcast_to([[a, b], [c, b], [c, d], [a, d]], (len(plane.positions), 4, 2))
    parts = between(region, plane.direction, plane.edges[:-1], plane.edges[1:])
    across = parts @ other.direction
    first, stop = other.strips_between(across.min(axis=1), across.max(axis=1))
    return first, np.where(np.ptp(across, axis=1) > 0, stop, first)


def _overlap(face: Face, u: Ints, v: Ints) -> Block:
    """Slice each rhombus with the W strips in closed form, and clip only those at an edge."""
    plane_u, plane_v, plane_w = face.planes
    slope = face.basis @ plane_w.direction
    # A rhombus is corner + s * side_u + r * side_v for s, r in [0, 1], with W rising along both.
    sides, corner = [], np.zeros((2, len(u)))
    for plane, strip, axis, rise in zip((plane_u, plane_v), (u, v), face.basis, slope, strict=True):
        start = plane.edges[strip + int(rise < 0)]
        sides.append(plane.edges[strip + int(rise > 0)] - start)
        corner += axis[:, None] * start
    rise_u, rise_v = sides[0] * slope[0], sides[1] * slope[1]
    base = plane_w.direction @ corner
    first, stop = plane_w.strips_between(base, base + rise_u + rise_v)
    pair, w = ranges(first, stop)

    # A slice is what lies below its upper edge, less what lies below the slice before it.
    below = _moments_below(plane_w.edges[w + 1] - base[pair], rise_u[pair], rise_v[pair])
    moments = below.copy()
    moments[:, 1:] -= below[:, :-1] * (pair[1:] == pair[:-1])
    outer = pair[w == 0]
    moments[:, w == 0] -= _moments_below(
        plane_w.edges[0] - base[outer], rise_u[outer], rise_v[outer]
    )
    moments[1:] /= np.maximum(moments[0], 1e-12)
    moments[1] *= sides[0][pair]
    moments[2] *= sides[1][pair]
    centers = face.basis.T @ moments[1:]
    centers += corner.take(pair, 1)
    scale = abs(np.linalg.det(face.basis))
    areas = moments[0] * (np.abs(sides[0] * sides[1]) * scale)[pair]
    block = Block(np.stack([u[pair], v[pair], w], dtype=np.int32), centers, areas)

    lengths = np.linalg.norm(face.basis, axis=1)
    size = sum(np.abs(side).max(initial=0) * n for side, n in zip(sides, lengths, strict=True))
    least = SLIVER * plane_u.pitch * plane_v.pitch * scale
    at_edge = ~face.holds(centers[0], centers[1], margin=-size) & (areas > least)
    for k, plane in enumerate(face.planes):
        if plane.split:
            block, at_edge = _share_out(face, k, block, at_edge, size)
    edge = np.flatnonzero(at_edge)
    block.areas[edge], centroids = area_and_centroid(overlaps(face, block.wires[:, edge]))
    block.centers[:, edge] = centroids.T
    return block.take(np.flatnonzero(block.areas > least))


def _moments_below(t: Floats, a: Floats, b: Floats) -> Floats:
    """(3, M): the integrals of 1, s and r over the part of the unit square where as + br < t.

    That part is a right triangle, less the two similar ones that stick out of the square.
    """
    t = np.minimum(np.maximum(t, 0), a + b)
    past_a, past_b = np.maximum(t - a, 0), np.maximum(t - b, 0)
    whole, out_a, out_b = t * t, past_a * past_a, past_b * past_b
    cubes = (whole * t - out_a * past_a - out_b * past_b) / 3
    moments = np.stack([whole - out_a - out_b, cubes / a - out_a, cubes / b - out_b])
    moments *= 0.5 / (a * b)
    return moments


def _share_out(
    face: Face, k: int, block: Block, at_edge: Bools, size: float
) -> tuple[Block, Bools]:
    """Turn plane k's strips into wires: a cell within `size` of a cut goes to both sides."""
    plane = face.planes[k]
    distance = plane.along @ block.centers
    first, last = (plane.wire_in(block.wires[k], distance + d) for d in (-size, size))
    cell, wire = ranges(first, last + 1)
    block = block.take(cell)
    block.wires[k] = wire
    return block, (at_edge | (last > first))[cell]


def _nearest(face: Face, u: Ints, v: Ints) -> Block:
    """Each crossing of a U and a V wire, with the area of its whole rhombus."""
    plane_u, plane_v, plane_w = face.planes
    near = NEAR * plane_w.pitch
    centers = face.basis.T @ np.stack([plane_u.positions[u], plane_v.positions[v]])
    across = plane_w.direction @ centers
    first, stop = plane_w.strips_between(across - near, across + near)
    keep = np.flatnonzero(face.holds(centers[0], centers[1], margin=near) & (stop > first))
    u, v, centers = u[keep], v[keep], centers.take(keep, 1)
    lower, upper = (plane_w.wire_in(w[keep], plane_w.along @ centers) for w in (first, stop - 1))
    wires = np.stack(
        [
            plane_u.wire_in(u, plane_u.along @ centers),
            plane_v.wire_in(v, plane_v.along @ centers),
            np.where(plane_w.channels[upper] < plane_w.channels[lower], upper, lower),
        ]
    )
    areas = np.diff(plane_u.edges)[u] * np.diff(plane_v.edges)[v] * abs(np.linalg.det(face.basis))
    return Block(wires, centers, areas)


FINDERS: dict[str, Callable[[Face, Ints, Ints], Block]] = {"overlap": _overlap, "nearest": _nearest}
