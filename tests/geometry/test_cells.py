"""The cell finders against the definitions, stated again with shapely."""

from itertools import groupby, pairwise

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from tests.geometry.detectors import moved, random_face, triples, write_face

FAR = 1e3


class Plane:
    """The strips of one plane as polygons, each with its channel and its wire's position."""

    def __init__(self, wires):
        ends = np.array([[a[1:], b[1:]] for _, a, b in wires])
        span = max(ends[:, 1] - ends[:, 0], key=np.linalg.norm)
        self.along = span / np.linalg.norm(span)
        self.across = np.array([-self.along[1], self.along[0]])
        rows = sorted(
            (round(float(e[0] @ self.across), 6), *sorted(e @ self.along), wire[0])
            for e, wire in zip(ends, wires, strict=True)
        )
        lines = [(q, list(parts)) for q, parts in groupby(rows, lambda row: row[0])]
        q = np.array([line[0] for line in lines])
        edges = [1.5 * q[0] - q[1] / 2, *(q[1:] + q[:-1]) / 2, 1.5 * q[-1] - q[-2] / 2]
        self.pitch = np.median(np.diff(q))
        self.strips = []
        for (position, parts), (low, high) in zip(lines, pairwise(edges), strict=True):
            cuts = [(a[2] + b[1]) / 2 for a, b in pairwise(parts) if a[3] != b[3]]
            channels = [channel for channel, _ in groupby(part[3] for part in parts)]
            for channel, (s, t) in zip(channels, pairwise([-FAR, *cuts, FAR]), strict=True):
                corners = np.array([[low, s], [high, s], [high, t], [low, t]])
                polygon = shapely.Polygon(corners @ [self.across, self.along])
                self.strips.append((channel, position, polygon))
        points = ends.reshape(-1, 2)
        if min(abs(self.along)) < 1e-9:
            middle = (points @ self.along).mean() * self.along
            points = np.r_[points, middle + np.outer([edges[0], edges[-1]], self.across)]
        self.box = shapely.box(*points.min(axis=0), *points.max(axis=0))


def planes_and_region(face):
    u, v, w = map(Plane, face)
    return u, v, w, u.box & v.box & w.box


def brute_overlap(face):
    u, v, w, region = planes_and_region(face)
    least = 1e-3 * u.pitch * v.pitch / abs(u.across @ v.along)
    found = {}
    for a, _, strip_u in u.strips:
        for b, _, strip_v in v.strips:
            if (rhombus := strip_u & strip_v & region).area:
                pieces = shapely.intersection(rhombus, [strip[2] for strip in w.strips])
                for i in np.flatnonzero(shapely.area(pieces) > least):
                    found[a, b, w.strips[i][0]] = pieces[i]
    return found


def brute_nearest(face):
    u, v, w, region = planes_and_region(face)
    near = 0.01 * w.pitch
    region = region.buffer(near, join_style="mitre")
    found = {}
    for a, p, strip_u in u.strips:
        for b, q, strip_v in v.strips:
            xy = np.linalg.solve([u.across, v.across], [p, q])
            if shapely.contains_xy([strip_u, strip_v, region], *xy).all():
                probe = shapely.LineString([xy - near * w.across, xy + near * w.across])
                if held := [c for c, _, strip in w.strips if strip.intersects(probe)]:
                    found[a, b, min(held)] = xy
    return found


def keys(cells):
    return [tuple(ids) for ids in cells.channel_ids[cells.cells_chans].T.tolist()]


@pytest.mark.parametrize("seed", range(30))
def test_overlap_is_the_intersection_of_strips(seed, tmp_path):
    face = random_face(seed)
    cells, wanted = wl.build(write_face(tmp_path / "w.json", face)), brute_overlap(face)
    assert sorted(keys(cells)) == sorted(wanted)
    pieces = [wanted[key] for key in keys(cells)]
    np.testing.assert_allclose(cells.areas, shapely.area(pieces), rtol=1e-3)
    centroids = shapely.get_coordinates(shapely.centroid(pieces))
    np.testing.assert_allclose(cells.centers, np.insert(centroids, 0, 3, axis=1), atol=1e-4)
    outlines = shapely.convex_hull(shapely.multipoints(cells.polygons(0)))
    assert shapely.hausdorff_distance(outlines, pieces).max() < 1e-3
    assert (np.lexsort(cells.wires[::-1]) == np.arange(len(cells))).all()
    assert (cells.rows_at(0, cells.centers) == cells.cells_chans).all()


@pytest.mark.parametrize("seed", range(20))
def test_nearest_is_each_crossing(seed, tmp_path):
    face = random_face(seed)
    cells = wl.build(write_face(tmp_path / "w.json", face), cells="nearest")
    wanted = brute_nearest(face)
    assert sorted(keys(cells)) == sorted(wanted)
    np.testing.assert_allclose(cells.centers[:, 1:], [wanted[k] for k in keys(cells)], atol=1e-4)
    assert (np.lexsort(cells.wires[::-1]) == np.arange(len(cells))).all()


@pytest.mark.parametrize("step", [1, -1])
def test_a_crossing_on_a_boundary_takes_the_lower_channel(step):
    # U and V wires run along y and z, so that every crossing lies on a boundary of diagonal strips.
    planes = {
        "U": {"pitch": 4.0, "angle": 0.0},
        "V": {"pitch": 4.0, "angle": 90.0},
        "W": {
            "pitch": 8**0.5,
            "angle": 45.0,
            "numbering": [{"start": 19 * (step < 0), "step": step}],
        },
    }
    cells = wl.build(wl.DetectorConfig(height=40, width=40, planes=planes), cells="nearest")
    assert len(cells) == 100
    along_pitch = np.array([0, -0.1, 0.1])
    sides = [cells.rows_at(0, cells.centers + way * along_pitch)[2] for way in (1, -1)]
    assert (sides[0] != sides[1]).all()
    assert (cells.cells_chans[2] == np.minimum(*sides)).all()


@pytest.mark.parametrize("definition", ["overlap", "nearest"])
@given(
    seed=st.integers(0, 10**6),
    offset=st.tuples(*[st.floats(-5e4, 5e4)] * 3),
    axes=st.permutations([0, 1, 2]),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_triples_do_not_depend_on_how_wires_are_written(
    definition, seed, offset, axes, signs, tmp_path_factory
):
    path = tmp_path_factory.getbasetemp() / "invariance.json"
    face, rng = random_face(seed), np.random.default_rng(seed)
    before = wl.build(write_face(path, face), cells=definition)
    shuffled = [[wires[i] for i in rng.permutation(len(wires))] for wires in face]
    swapped = [[(c, *rng.permutation([a, b])) for c, a, b in wires] for wires in face]
    translated = moved(face, lambda point: point + offset)
    for other in (shuffled, swapped, translated):
        assert wl.build(write_face(path, other), cells=definition).fingerprint == before.fingerprint
    turned = wl.build(write_face(path, moved(face, lambda p: p[axes] * signs)), cells=definition)
    assert np.array_equal(triples(turned), triples(before))
    assert np.array_equal(turned.drift[0], before.drift[0][axes] * signs)


def test_blocks_join_in_order_and_tile_the_region():
    cells = wl.build("iceberg")
    assert (np.lexsort([*cells.wires[::-1], cells.face]) == np.arange(len(cells))).all()
    for f, face in enumerate(cells.layout):
        assert cells.areas[cells.face == f].sum() == pytest.approx(face.area, rel=1e-4)
