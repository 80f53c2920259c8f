from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.imaging.fit import require_fit, require_sparse


@pytest.fixture(scope="module")
def maps():
    return {name: wl.build(name) for name in ("toy", "iceberg", "dune-vd-crp")}


def events(cells, count=16, tag="deposplat", **settings):
    simulator = Simulator(cells, SimulationConfig(**settings))
    return (simulator.event(ident, tag) for ident in range(count))


def refusal(cells, frames):
    try:
        require_fit(cells, (frame.on_rows(cells.channel_ids) for frame in frames))
    except wl.InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("tag", ["deposplat", "loose_lf"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("toy", "iceberg"),
        ("iceberg", "toy"),
        ("iceberg", "dune-vd-crp"),
        ("dune-vd-crp", "iceberg"),
    ],
)
def test_another_detectors_frames_are_refused(source, target, tag, maps):
    assert "do not fit the map" in refusal(maps[target], events(maps[source], tag=tag))


def test_tracks_in_the_other_half_of_a_split_anode_pass(maps):
    # The file lists the U and V channels that the halves share, and none of this half's W.
    other = wl.build("dune-vd-crp", anode=120)
    assert refusal(maps["dune-vd-crp"], events(other, 2, tracks=8, ticks=1000)) is None


def test_shuffled_rows_are_refused(maps):
    cells, random = maps["iceberg"], np.random.default_rng(0)
    order = np.concatenate(
        [random.permutation(np.flatnonzero(cells.planes == k)) for k in range(3)]
    )
    shuffled = (replace(frame, data=frame.data[order]) for frame in events(cells, tracks=2))
    assert "chance alone puts" in refusal(cells, shuffled)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    tracks=st.sampled_from([0, 1, 2, 5]),
    steep=st.sampled_from([0.25, 1.0]),
    tag=st.sampled_from(["raw", "loose_lf", "tight_lf", "deposplat", "gauss"]),
    cut=st.sampled_from([-np.inf, 0, 300, 600, 2000]),
)
def test_right_frames_pass_however_sparse_noisy_or_thresholded(seed, tracks, steep, tag, cut, maps):
    frames = events(maps["toy"], 2, tag, seed=seed, tracks=tracks, steep_fraction=steep)
    assert not refusal(maps["toy"], (replace(f, data=f.data * (f.data > cut)) for f in frames))


@pytest.mark.parametrize(
    "change",
    [
        lambda data, planes: data[:, :0],
        lambda data, planes: data[:, :1],
        lambda data, planes: data * np.nan,
        lambda data, planes: np.where(data > 0, np.inf, data),
        lambda data, planes: data * (planes != 0)[:, None],
        lambda data, planes: data + 900 * (1 + planes[:, None]),
    ],
    ids=["no ticks", "one tick", "nan", "inf", "a silent plane", "pedestals"],
)
def test_odd_frames_pass(change, maps):
    cells = maps["toy"]
    (frame,) = events(cells, 1, tracks=8)
    data = change(frame.data, cells.planes).astype(np.float32)
    assert not refusal(cells, [replace(frame, data=data, dead=np.zeros(data.shape, bool))])


def test_no_more_events_are_read_than_it_takes(maps):
    frames = events(maps["iceberg"], tracks=8)
    require_fit(maps["iceberg"], frames)
    assert next(frames).ident == 1


def test_a_threshold_in_the_noise_is_refused(maps):
    (noisy,), (clean,) = (events(maps["toy"], 1, tag) for tag in ("loose_lf", "deposplat"))
    for frame, bad, good in ((noisy, 0, 2000), (clean, -1, 0)):
        require_sparse(frame, good)
        with pytest.raises(wl.InputError, match="nearly everything counts as a hit"):
            require_sparse(frame, bad)
