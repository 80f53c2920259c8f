import copy
import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import triples

TOY = wl.build("toy")


def variant(base="toy", anode=None, **changes):
    return wl.geometry.Detector(wl.DetectorConfig(extends=base, **changes)).build(anode)


def test_attributes():
    assert np.array_equal(TOY.channel_ids, np.arange(252))
    assert TOY.faces == [(0, 0), (0, 1)]
    assert TOY.drift.tolist() == [[1, 0, 0], [-1, 0, 0]]
    assert (TOY.planes[TOY.cells_chans].T == [0, 1, 2]).all()
    assert np.array_equal(TOY.centers[:, 0], np.where(TOY.face, -5, 5))
    assert TOY.areas.sum() == pytest.approx(2 * 400 * 240, rel=1e-4)
    for k in range(3):
        back = TOY.face == 1
        assert np.array_equal(TOY.wire_rows(1, k)[TOY.wires[k, back]], TOY.cells_chans[k, back])


@pytest.mark.parametrize(
    "clone", [lambda c: c, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_immutable(clone):
    cells = clone(TOY)
    with pytest.raises(ValueError, match="read-only"):
        cells.cells_chans[0, 0] = 1
    with pytest.raises(FrozenInstanceError):
        cells.areas = None
    cells.groups[0][:] = 0
    assert cells.groups[0][1] == 1
    assert cells.fingerprint == TOY.fingerprint


def test_groups_are_rings_for_wrapped_planes_and_runs_otherwise():
    spans = [(0, 78), (78, 156), (156, 204), (204, 252)]
    assert [g.tolist() for g in TOY.groups] == [list(range(*span)) for span in spans]
    crp = wl.build("dune-vd-crp", [110, 120])
    ends = [crp.channel_ids[g[[0, -1]]].tolist() for g in crp.groups]
    assert ends == [[0, 475], [1427, 952], [1904, 2195], [2196, 2487]]


def test_a_wrapped_wire_leaves_one_face_where_it_enters_the_other():
    heights = np.linspace(-150, 150, 97)
    for z in (-119.999, 119.999):
        points = np.stack([0 * heights, heights, z + 0 * heights], axis=1)
        front, back = (TOY.rows_at(f, points)[:2] for f in (0, 1))
        assert np.mean(front == back) > 0.95


def test_rows_at_is_minus_one_outside():
    points = [[99, 0, 0], [0, 201, 0], [0, 0, -121], [0, np.nan, 0]]
    rows = TOY.rows_at(0, points)
    assert (rows[:, 0] >= 0).all() and (rows[:, 1:] == -1).all()
    with pytest.raises(wl.InputError, match=r"\(P, 3\)"):
        TOY.rows_at(0, [1, 2, 3])


def test_with_rows_keeps_the_channels_of_cells_and_groups():
    cells = variant(dead_channels=[3, 200])
    order = np.random.default_rng(0).permutation(252)
    other = cells.with_rows(order)
    assert np.array_equal(order[other.cells_chans], cells.cells_chans)
    assert np.array_equal(other.planes, cells.planes[order])
    assert sorted(order[other.dead]) == [3, 200]
    assert all(np.array_equal(order[a], b) for a, b in zip(other.groups, cells.groups, strict=True))
    assert np.array_equal(other.rows_at(0, other.centers[:50]), other.cells_chans[:, :50])
    assert other.fingerprint != cells.fingerprint == other.with_rows(range(252)).fingerprint
    assert order.flags.writeable


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (range(251), "251 is missing"),
        ([0, *range(252)], "0 is repeated"),
        (range(253), "no channel 252"),
        (np.arange(252.0), "integers"),
        ("spng", "800 U"),
        ("other", "no row order"),
    ],
)
def test_with_rows_refuses(ids, message):
    with pytest.raises(wl.InputError, match=message):
        TOY.with_rows(ids)


def test_spng_order():
    cells = wl.build("protodune-hd", 1, "nearest").with_rows("spng")
    corners = cells.channel_ids[[0, 799, 800, 1199, 1200, 1599, 1600, 2079, 2080, 2559]] - 2560
    assert corners.tolist() == [0, 799, 1199, 800, 1599, 1200, 2080, 2559, 1600, 2079]


def test_select():
    mask = TOY.centers[:, 1] > 100
    part = TOY.select(mask)
    assert len(part) == mask.sum() and part.faces == TOY.faces
    for name in ("cells_chans", "wires"):
        assert np.array_equal(getattr(part, name), getattr(TOY, name)[:, mask])
    for name in ("face", "centers", "areas"):
        assert np.array_equal(getattr(part, name), getattr(TOY, name)[mask])
    with pytest.raises(wl.InputError, match="bool"):
        TOY.select(mask.astype(int))


def test_anodes_wired_alike_share_a_fingerprint_and_join_in_one_map():
    anodes = [{"ident": 7}, {"ident": 3, "position": [0, 0, 300]}]
    first, second, both = (variant(anode=a, anodes=anodes) for a in (None, 3, "all"))
    assert first.fingerprint == second.fingerprint != both.fingerprint
    assert both.faces == [(7, 0), (7, 1), (3, 0), (3, 1)]
    assert np.array_equal(triples(both), np.r_[triples(first), triples(second)])
    for wrong in (0, "every", [], 7.5):
        with pytest.raises(wl.InputError, match="the idents are 7, 3"):
            variant(anode=wrong, anodes=anodes)


def test_count_ambiguous():
    tall = variant(height=2000.0)
    _, counts = np.unique(triples(tall), return_counts=True)
    assert tall.count_ambiguous() == counts[counts > 1].sum() > 0


@pytest.mark.parametrize(
    "method",
    [TOY.polygons, lambda f: TOY.wire_rows(f, 2), lambda f: TOY.rows_at(f, TOY.centers[:9])],
)
def test_a_face_is_an_index_into_faces(method):
    np.testing.assert_array_equal(method(-1), method(np.int64(1)))
    for face in (2, -3, TOY.faces[1]):
        with pytest.raises(wl.InputError, match="face must be an index from 0 to 1"):
            method(face)


def test_ascending_undoes_any_order():
    again = TOY.with_rows(TOY.channel_ids[::-1]).with_rows("ascending")
    np.testing.assert_array_equal(again.cells_chans, TOY.cells_chans)


def test_what_is_no_detector_is_refused():
    with pytest.raises(wl.InputError, match=r"or a DetectorConfig, not .*extends"):
        wl.build({"extends": "toy"})
