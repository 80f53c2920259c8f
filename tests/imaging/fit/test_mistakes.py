import numpy as np
import pytest

import wirelap as wl
from wirelap.imaging.fit.mistakes import diagnose
from wirelap.imaging.fit.score import Hits, Matcher


@pytest.fixture(scope="module")
def matcher():
    return Matcher(wl.build("toy"))


def lit_cells(cells, ticks=60, seed=0):
    """A `(C, T)` frame with two random cells lit at each tick."""
    random = np.random.default_rng(seed)
    frame = np.zeros((len(cells.planes), ticks), np.float32)
    for cell in random.integers(len(cells), size=(2, ticks)):
        frame[cells.cells_chans[:, cell], np.arange(ticks)] += random.uniform(1, 9, ticks)
    return frame


def judge(matcher, frame):
    hits = Hits.of(frame, frame > 0)
    score = matcher.score(hits)
    return score, [mistake.cause for mistake in diagnose(matcher, hits, score)]


def charge_in_mp3(cells, frame):
    mp3 = np.zeros(frame.shape, bool)
    cell, tick = np.nonzero((frame > 0)[cells.cells_chans].all(axis=0))
    mp3[cells.cells_chans[:, cell], tick] = True
    return [
        (frame * mp3)[cells.planes == k].sum() / frame[cells.planes == k].sum() for k in range(3)
    ]


def test_the_score_is_the_charge_in_mp3_and_chance_that_of_a_shifted_plane(matcher):
    cells, random = matcher.cells, np.random.default_rng(1)
    frame = lit_cells(cells, ticks=21)
    frame += (random.random(frame.shape) < 0.02) * random.random(frame.shape, np.float32)
    score, _ = judge(matcher, np.pad(frame, [(0, 0), (7, 90)]))
    np.testing.assert_allclose(score.in_mp3, charge_in_mp3(cells, frame), rtol=1e-5)
    for plane in range(3):
        own = (cells.planes == plane)[:, None]
        shifted = [np.where(own, np.roll(frame, shift, axis=1), frame) for shift in (5, 10, 15)]
        expected = np.mean([charge_in_mp3(cells, each)[plane] for each in shifted])
        assert score.chance[plane] == pytest.approx(expected, rel=1e-5)


def test_the_right_map_fits(matcher):
    score, causes = judge(matcher, lit_cells(matcher.cells))
    assert score.fits and score.in_mp3.tolist() == [1, 1, 1] and causes == []


@pytest.mark.parametrize("plane", range(3))
def test_a_reversed_plane_is_named(plane, matcher):
    frame, rows = lit_cells(matcher.cells), matcher.cells.planes == plane
    frame[rows] = frame[rows][::-1]
    score, causes = judge(matcher, frame)
    assert not score.fits and f"the {'UVW'[plane]} rows are reversed" in causes


@pytest.mark.parametrize(("shift", "words"), [(3, "3 ticks late"), (-100, "100 ticks early")])
def test_a_tick_offset_is_named(shift, words, matcher):
    frame, rows = np.pad(lit_cells(matcher.cells), [(0, 0), (200, 9)]), matcher.cells.planes == 1
    frame[rows] = np.roll(frame[rows], shift, axis=1)
    score, causes = judge(matcher, frame)
    assert not score.fits and causes == [f"the V plane is {words}"]


@pytest.mark.parametrize(("shift", "words"), [(3, "3 too high"), (-20, "20 too low")])
def test_a_row_offset_is_named(shift, words, matcher):
    frame, rows = lit_cells(matcher.cells), matcher.cells.planes == 0
    frame[rows] = np.roll(frame[rows], shift, axis=0)
    score, causes = judge(matcher, frame)
    assert not score.fits and causes[0] == f"the U rows are {words}"


def test_charge_that_a_plane_lost_does_not_count_against_the_map(matcher):
    cells, frame = matcher.cells, lit_cells(matcher.cells)
    frame[cells.planes == 0, :20] = frame[cells.planes == 1, 20:45] = 0
    score, causes = judge(matcher, frame)
    assert score.in_mp3.max() < 0.5 and score.fits and causes == []
    np.testing.assert_allclose(score.shared.matched, frame[cells.planes == 2, 45:].sum(), rtol=1e-6)
    assert not judge(matcher, np.random.default_rng(0).permutation(frame))[0].fits


@pytest.mark.parametrize(
    ("cause", "order"),
    [
        ("the U and V planes are swapped", np.r_[400:800, 0:400, 800:1280]),
        (
            "the U and V planes are swapped, and the W rows are reversed",
            np.r_[400:800, 0:400, 1279:799:-1],
        ),
        ("the faces of W are swapped", np.r_[0:800, 1040:1280, 800:1040]),
        (
            "the V rows are reversed within each face",
            np.r_[0:400, 599:399:-1, 799:599:-1, 800:1280],
        ),
    ],
)
def test_swapped_planes_and_faces_are_named(cause, order):
    matcher = Matcher(wl.build("iceberg", cells="nearest"))
    score, causes = judge(matcher, lit_cells(matcher.cells)[order])
    assert not score.fits and cause in causes


def test_spng_rows_are_named():
    cells = wl.build("protodune-hd", cells="nearest")
    cells = cells.select(np.arange(len(cells)) % 50 == 0)
    score, causes = judge(Matcher(cells), lit_cells(cells.with_rows("spng")))
    assert not score.fits and causes[0] == "the rows are in SPNG's order"


def test_shuffled_rows_have_no_usual_cause(matcher):
    frame = np.random.default_rng(0).permutation(lit_cells(matcher.cells))
    score, causes = judge(matcher, frame)
    assert not score.fits and causes == []


def test_a_map_of_one_face_fits_though_its_wrapped_channels_see_the_other(matcher):
    cells, frame = matcher.cells, lit_cells(matcher.cells)
    frame[np.setdiff1d(cells.cells_chans[2], cells.cells_chans[2, cells.face == 0])] = 0
    score, causes = judge(Matcher(cells.select(cells.face == 0)), frame)
    assert score.fits and score.in_mp3[0] < 0.7 and causes == []


def test_charge_that_is_no_number_weighs_nothing(matcher):
    frame = lit_cells(matcher.cells)
    frame[0, :2] = np.inf, np.nan
    assert judge(matcher, frame)[0].in_mp3.tolist() == [1, 1, 1]
