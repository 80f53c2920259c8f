"""Many convex polygons at once, as (M, K, 2) vertices; one with fewer than K repeats its first."""

import numpy as np

from wirelap.geometry.face import Face
from wirelap.geometry.wires import Floats, Ints


def clip(polygons: Floats, normal: Floats, limit: Floats | float) -> Floats:
    """The part of each polygon where `point @ normal <= limit`, for one limit or (M,)."""
    excess = polygons[..., 0] * normal[0] + polygons[..., 1] * normal[1]
    excess -= np.reshape(limit, (-1, 1))
    inside = excess <= 0
    if inside.all():
        return polygons
    following = np.roll(np.arange(polygons.shape[1]), -1)
    crosses = inside != inside[:, following]
    stop = np.cumsum(inside.astype(np.int8) + crosses, axis=1)
    result = np.zeros((len(polygons), max(int(stop[:, -1].max()), 1), 2))
    m, k = np.nonzero(inside)
    result[m, stop[m, k] - crosses[m, k] - 1] = polygons[m, k]
    m, k = np.nonzero(crosses)
    share = excess[m, k] / (excess[m, k] - excess[m, following[k]])
    start = polygons[m, k]
    result[m, stop[m, k] - 1] = start + share[:, None] * (polygons[m, following[k]] - start)
    m, k = np.nonzero(np.arange(result.shape[1]) >= stop[:, -1:])
    result[m, k] = result[m, 0]
    return result


def between(polygons: Floats, normal: Floats, low: Floats | float, high: Floats | float) -> Floats:
    """The part of each polygon where `low <= point @ normal <= high`."""
    return clip(clip(polygons, normal, high), -normal, -low)


def area_and_centroid(polygons: Floats) -> tuple[Floats, Floats]:
    """(M,) areas and (M, 2) centroids, from a fan of triangles about the first vertex."""
    spokes = polygons - polygons[:, :1]
    a, b = spokes[:, :-1], spokes[:, 1:]
    doubled = np.abs(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    total = doubled.sum(axis=1)
    moment = np.einsum("mk,mkd->md", doubled, a + b)
    return total / 2, polygons[:, 0] + moment / np.maximum(3 * total, 1e-300)[:, None]


def rhombi(face: Face, wires: Ints) -> Floats:
    """Where the U and the V strip of (3, M) wires cross."""
    u, v = (
        plane.edges[plane.strip[w][:, None] + corners]
        for plane, w, corners in zip(face.planes, wires, ([0, 1, 1, 0], [0, 0, 1, 1]), strict=False)
    )
    polygons: Floats = u[..., None] * face.basis[0] + v[..., None] * face.basis[1]
    return polygons


def overlaps(face: Face, wires: Ints) -> Floats:
    """What the strips of (3, M) wires share inside the active region."""
    w = face.planes[2]
    strip = w.strip[wires[2]]
    polygons = between(rhombi(face, wires), w.direction, w.edges[strip], w.edges[strip + 1])
    for normal, low, high in zip(np.eye(2), *face.region, strict=True):
        polygons = between(polygons, normal, low, high)
    for plane, wire in zip(face.planes, wires, strict=True):
        if plane.split:
            polygons = between(polygons, plane.along, *plane.reach[wire].T)
    return polygons
