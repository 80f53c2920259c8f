import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from wirelap.imaging import hits as matching


def detector(seed):
    """Small, wrapped for odd seeds, with its rows shuffled and some of its cells left out."""
    rng = np.random.default_rng(seed)
    angles = {"U": rng.uniform(25, 60), "V": -rng.uniform(25, 60), "W": 0}
    planes = {name: {"pitch": rng.uniform(4, 6), "angle": angle} for name, angle in angles.items()}
    cells = wl.build(wl.DetectorConfig(height=40, width=25, wrapped=bool(seed % 2), planes=planes))
    return cells.with_rows(rng.permutation(cells.channel_ids)).select(rng.random(len(cells)) < 0.9)


MAPS = [detector(seed) for seed in range(4)]


def brute_force(cells, ids, times, widths, tolerance):
    for cell, channels in enumerate(cells.channel_ids[cells.cells_chans].T):
        for triple in itertools.product(*(np.flatnonzero(ids == one) for one in channels)):
            if all(
                abs(times[a] - times[b]) <= tolerance * np.hypot(widths[a], widths[b])
                for a, b in itertools.combinations(triple, 2)
            ):
                yield cell, *triple


def random_hits(cells, rng, count, whole=False):
    times, widths = rng.uniform(0, 30, count), rng.lognormal(0, 1, count)
    if whole:  # ties, widths of zero, and differences that are exactly at the limit
        times, widths = times.round(), widths.round()
    return rng.choice(cells.channel_ids, count), times, widths


@given(
    st.sampled_from(MAPS),
    st.integers(0, 99),
    st.integers(0, 90),
    st.booleans(),
    st.sampled_from([0, 1, 2.0]),
)
def test_equals_brute_force(cells, seed, count, whole, tolerance):
    hits = random_hits(cells, np.random.default_rng(seed), count, whole)
    found = wl.match_hits(cells, *hits, tolerance)
    ours = sorted(map(tuple, torch.vstack([found.cell, found.hits]).T.tolist()))
    assert ours == sorted(brute_force(cells, *hits, tolerance))
    assert found.time.isfinite().all() and found.chi2.isfinite().all()


def test_time_and_chi2_with_their_gradients(monkeypatch):
    monkeypatch.setattr(matching, "_FIRST_GUESS", 0)
    ids, *rest = random_hits(MAPS[1], np.random.default_rng(0), 80)
    times, widths = (torch.tensor(x, requires_grad=True) for x in rest)
    found = wl.match_hits(MAPS[1], ids, times, widths)
    t, weights = times[found.hits], widths[found.hits] ** -2
    mean = (t * weights).sum(0) / weights.sum(0)
    chi2 = ((t - mean) ** 2 * weights).sum(0)
    assert len(found) > 50
    ours, plain = (
        (a, b, torch.autograd.grad((a.sin() + b).sum(), [times, widths]))
        for a, b in [(found.time, found.chi2), (mean, chi2)]
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("width", [0, 1e-200])
def test_a_hit_with_no_width_fixes_the_time(width):
    ids = MAPS[0].channel_ids[MAPS[0].cells_chans[:, 7]]
    found = wl.match_hits(MAPS[0], ids, [9, 10, 12], [1, width, 2])
    assert (found.cell.tolist(), found.time.tolist(), found.chi2.tolist()) == ([7], [10], [2])


@pytest.mark.parametrize(
    ("hits", "message"),
    [
        (([0, 999, 998], [1, 2, 3], [1, 1, 1]), "hit 1 has the channel 999.*2 hits in all"),
        (([0], [np.nan], [1]), "hit 0 has the time nan"),
        (([0], [1], [np.inf]), "width inf, which is not finite"),
        (([0], [1], [-1]), "width -1.0, which is negative"),
        (([0, 1], [1], [1]), "2 channel_ids, but 1 times"),
        (([0.5], [1], [1]), "channel_ids must be integers"),
        (([[0]], [1], [1]), "one entry a hit"),
        (([0], ["a"], [1]), "times must be numbers"),
        (([0], [1], [1], -1), "tolerance"),
        (([0], [1], [1], None), "tolerance"),
    ],
)
def test_bad_hits_are_named(hits, message):
    with pytest.raises(wl.InputError, match=message):
        wl.match_hits(MAPS[0], *hits)


@pytest.mark.parametrize("none", [[], torch.tensor([])])
def test_no_hits_give_no_points(none):
    assert wl.match_hits(MAPS[0], none, none, none).hits.shape == (3, 0)


def test_too_many_points_are_refused(monkeypatch):
    monkeypatch.setattr(matching, "available_memory", lambda: 1000 * matching.BYTES_A_POINT)
    ids = MAPS[0].channel_ids.repeat(200)
    with pytest.raises(wl.InputError, match="over 1,000 space points"):
        wl.match_hits(MAPS[0], ids, np.ones(len(ids)), np.ones(len(ids)))
