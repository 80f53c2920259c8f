"""`find`, `coarsen` and `neighbors`, against loops over every cell."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from tests.geometry.detectors import random_face, write_face
from tests.projection import oracle
from wirelap.geometry import Detector, neighbors


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    """Irregular faces; a tall wrapped anode, with cells that share a triple; stacked faces."""
    path = tmp_path_factory.mktemp("wires") / "w.json"
    found = [wl.build(write_face(path, random_face(seed))) for seed in range(4)]
    for base, height in (("toy", 90.0), ("protodune-vd", 40.0)):
        found.append(Detector(wl.DetectorConfig(extends=base, height=height, width=25.0)).build())
    assert found[4].count_ambiguous()
    return found


def varied(maps, seed):
    rng, cells = np.random.default_rng(seed), maps[seed % len(maps)]
    cells = cells.with_rows(rng.permutation(cells.channel_ids))
    return cells.select(rng.random(len(cells)) < rng.choice([0, 0.1, 1, 1])), rng


SEEDS = st.integers(0, 999)


@given(SEEDS)
def test_find(maps, seed):
    cells, rng = varied(maps, seed)
    first = {triple: n for n, triple in reversed(list(enumerate(map(tuple, cells.cells_chans.T))))}
    size = len(cells.planes)
    # A row past the end must not pass for a step in the row before it.
    aliases = cells.cells_chans + np.array([[0], [-1], [size]])
    rows = np.hstack([cells.cells_chans, aliases, rng.integers(-2, size + 2, (3, 200))])
    assert cells.find(rows).tolist() == [first.get(triple, -1) for triple in map(tuple, rows.T)]


@given(SEEDS, st.sampled_from([1, 2, 3, 8, 10**20]))
def test_coarsen(maps, seed, k):
    cells, _ = varied(maps, seed)
    coarse = cells.coarsen(k)
    for rows, merged in zip(cells.groups, coarse.groups, strict=True):
        assert coarse.parents[rows].tolist() == [merged[i // k] for i in range(len(rows))]
    assert np.concatenate(coarse.groups).tolist() == list(range(coarse.parents.max() + 1))
    assert np.array_equal(coarse.planes[coarse.parents], cells.planes)
    triples = coarse.parents[cells.cells_chans]
    assert list(map(tuple, coarse.cells_chans.T)) == sorted(set(map(tuple, triples.T)))
    assert np.array_equal(coarse.find(triples), coarse.cell_parents)
    members = (coarse.cells_chans[..., None] == triples[:, None]).all(axis=0) * cells.areas
    np.testing.assert_allclose(coarse.areas, members.sum(axis=1), rtol=1e-5)
    centers = members.astype(float) @ cells.centers / coarse.areas[:, None]
    np.testing.assert_allclose(coarse.centers, centers, rtol=1e-5, atol=1e-3)


def test_coarsening_twice_and_projecting():
    cells = wl.build(wl.DetectorConfig(extends="toy", dead_channels=[0, 1, 2, 3, 4]))
    half, quarter = cells.coarsen(2), cells.coarsen(4)
    again = half.coarsen(2)
    assert np.array_equal(again.parents[half.parents], quarter.parents)
    assert np.array_equal(again.cells_chans, quarter.cells_chans)
    assert quarter.channel_ids[quarter.dead].tolist() == [0]
    frame, index = torch.rand(len(quarter.planes), 3), torch.tensor(quarter.cells_chans).long()
    found = wl.Projector(quarter).coincidence(frame)
    torch.testing.assert_close(tuple(found), oracle.coincidence(index, frame))


@given(SEEDS, st.sampled_from([0, 1, 2, 5, 10**20]))
def test_neighbors(maps, seed, reach):
    cells, _ = varied(maps, seed)
    apart = np.abs(cells.wires[:, :, None] - cells.wires[:, None]).max(axis=0)
    joined = (apart <= min(reach, 999)) & (cells.face[:, None] == cells.face) & (apart > 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbors, "_BLOCK", 3000)
        edges = cells.neighbors(reach)
    assert edges.dtype == np.int64 and np.array_equal(edges, np.nonzero(joined))


def test_bad_arguments(maps, monkeypatch):
    monkeypatch.setattr("wirelap.memory.available_memory", lambda: 1e9)
    for call, message in (
        (lambda: wl.build("toy").neighbors(999), r"about 126,\d\d\d,\d\d\d edges"),
        (lambda: maps[0].neighbors(-1), "at least 0"),
        (lambda: maps[0].coarsen(0), "at least 1"),
        (lambda: maps[0].coarsen(2.0), "whole number"),
        (lambda: maps[0].find([[1, 2, 3]]), r"\(3, K\)"),
        (lambda: maps[0].find(np.ones((3, 2))), "integers"),
    ):
        with pytest.raises(wl.InputError, match=message):
            call()
