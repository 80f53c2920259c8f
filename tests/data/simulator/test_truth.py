import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import random_face, write_face
from wirelap.data.simulator import SimulationConfig, Simulator

CELLS = wl.build("toy")


def projected(cells, truth, ticks):
    frame = np.zeros((len(cells.planes), ticks))
    for rows in cells.cells_chans:
        np.add.at(frame, (rows[truth.cell], truth.tick), truth.electrons)
    return frame


def from_rows(folder, cells, points, sigma, tracks):
    rows, info = np.zeros((len(points), 7)), np.zeros((len(points), 4), np.int32)
    rows[:, 1], rows[:, 2:5], rows[:, 5:], info[:, 0] = 1000, points, sigma, tracks
    np.savez(folder / "d.npz", depo_data_0=rows, depo_info_0=info)
    still = {"longitudinal_diffusion": 0, "transverse_diffusion": 0, "lifetime": 1e12}
    return Simulator(cells, SimulationConfig(deposits=folder / "d.npz", ticks=64, **still))


@pytest.mark.parametrize("rebin", [1, 7])
def test_truth_projects_to_deposplat(rebin):
    simulator = Simulator(CELLS, SimulationConfig(ticks=200, tracks=4, seed=2))
    truth, splat = simulator.truth(1, rebin), simulator.event(1, "deposplat").rebinned(rebin).data
    assert (np.diff(truth.tick * len(CELLS) + truth.cell) > 0).all() and (truth.electrons > 0).all()
    assert set(truth.track) == {0, 1, 2, 3}
    difference = abs(projected(CELLS, truth, splat.shape[1]) - rebin * splat)
    assert difference.sum() < 0.02 * rebin * splat.sum()


@pytest.mark.parametrize("seed", range(4))
def test_truth_is_where_the_electrons_of_a_cloud_land(seed, tmp_path):
    write_face(tmp_path / "wires.json", random_face(seed))
    cells, random = wl.build(tmp_path / "wires.json"), np.random.default_rng(seed)
    face, centre = cells.layout[0], np.zeros(3)
    centre[face.axes], centre[face.axis] = face.region.mean(axis=0), face.depths[2] + 20 * face.side
    sigma = 0.4 * face.planes[2].pitch
    truth = from_rows(tmp_path, cells, [centre], sigma, 5).truth(0, rebin=64)
    rows = cells.rows_at(0, random.normal(centre, sigma, (50_000, 3)))
    landed = [(triple == rows.T).all(axis=1).mean() for triple in cells.cells_chans.T[truth.cell]]
    np.testing.assert_allclose(truth.electrons / 1000, landed, atol=0.04)
    assert sum(landed) > 0.95 * (rows[0] >= 0).mean() and set(truth.track) == {5}


@pytest.mark.parametrize("definition", ["overlap", "nearest"])
def test_a_pair_has_the_track_that_gave_most(definition, tmp_path):
    cells = wl.build("toy", cells=definition)
    cell = np.flatnonzero((cells.areas == cells.areas.max()) & (cells.face == 1))[3]
    point = cells.centers[cell] + cells.drift[1] * 8.4
    truth = from_rows(tmp_path, cells, [point] * 3, 0, [7, 9, 9]).truth()
    assert (truth.cell.tolist(), truth.tick.tolist(), truth.track.tolist()) == ([cell], [10], [9])
    assert truth.electrons == pytest.approx([3000], rel=1e-4)


def test_an_event_without_tracks_has_no_truth_and_a_bad_rebin_is_refused():
    simulator = Simulator(CELLS, SimulationConfig(tracks=0))
    assert [len(values) for values in simulator.truth()] == [0] * 4
    with pytest.raises(wl.InputError, match="rebin must be"):
        simulator.truth(0, 0)
