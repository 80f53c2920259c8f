from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from wirelap.models.metrics import THRESHOLDS, Scores

CELLS = wl.build(wl.DetectorConfig(extends="toy", height=100.0, width=60.0))
C, HALF = len(CELLS.planes), list(THRESHOLDS).index(0.5)


def covered(rois, other):
    """The share of the runs of `rois` that are at least half in `other`."""
    runs = [
        [b for _, b in run]
        for row in zip(rois.tolist(), other.tolist(), strict=True)
        for inside, run in groupby(zip(*row, strict=True), lambda pair: pair[0])
        if inside
    ]
    return np.mean([np.mean(run) >= 0.5 for run in runs]) if runs else np.nan


@given(st.integers(0, 1000), st.integers(1, 12), st.integers(15, 35), st.integers(0, 2))
def test_figures_agree_with_counting_by_loops(seed, ticks, level, plane):
    probability, a, b = torch.rand(3, C, ticks, generator=torch.Generator().manual_seed(seed))
    signal, live, scores = a > 0.5, b > 0.1, Scores(CELLS)
    scores.add(probability, signal, live)
    rows = torch.tensor(CELLS.planes == plane)
    true, predicted = ((x & live)[rows] for x in (signal, probability > THRESHOLDS[level]))
    both = (true & predicted).sum()
    expected = [both / true.sum(), both / predicted.sum()]
    expected += [covered(true, predicted), covered(predicted, true)]
    figures = [curve[level] for curve in scores.curves([plane]).values()]
    np.testing.assert_allclose(figures, expected, rtol=1e-6)


def test_angles_go_to_true_pixels_and_to_false_ones_nearby():
    probability, angle = torch.zeros(2, C, 100)
    angle[3, :10], angle[12, :10] = 10, 88
    probability[3, :10] = probability[12, :4] = probability[13, :6] = probability[12, 60] = 1
    scores = Scores(CELLS)
    scores.add(probability, angle > 0, torch.ones(C, 100, dtype=torch.bool), angle)

    def figures(angles):
        return [curve[HALF] for curve in scores.curves([0], angles).values()]

    assert figures((0, 45)) == [1, 1, 1, 1]
    assert figures((80, 90)) == [0.4, 0.4, 0, 0.5]
    assert figures(None) == [0.7, 14 / 21, 0.5, 0.5]
    assert np.isnan(figures((45, 70))).all()
    assert scores.efficiency_at(0.9, [0], (0, 45), local=True) == 1
    assert np.isnan(scores.efficiency_at(0.9, [0], (0, 45)))


def test_efficiency_is_interpolated_to_a_purity():
    probability, signal = torch.zeros(C, 9), torch.zeros(C, 9, dtype=torch.bool)
    probability[0, [0, 2, 4, 6]] = torch.tensor([0.9, 0.3, 0.3, 0.3])
    signal[0, [0, 2]] = True
    scores = Scores(CELLS)
    scores.add(probability, signal, torch.ones_like(signal))
    assert [scores.efficiency_at(p, [0]) for p in (0.4, 0.75, 1)] == pytest.approx([1, 0.75, 0.5])
    assert np.isnan(scores.efficiency_at(0.9, [1]))


def test_lighting_everything_is_never_pure():
    signal, scores = torch.zeros(C, 9, dtype=torch.bool), Scores(CELLS)
    signal[:, 4] = True
    scores.add(torch.ones(C, 9), signal, torch.ones_like(signal))
    assert not scores.curves([0, 1, 2])["roi_purity"].any()
