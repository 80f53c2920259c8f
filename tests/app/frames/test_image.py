import h5py
import numpy as np
import pytest
from matplotlib.image import imread

from tests.app.frames.events import event
from wirelap.data import write_frames
from wirelap.data.simulator import SimulationConfig, Simulator


def test_image_writes_the_lit_cells_as_points(cli, cells):
    cli("image", "map.h5", "in.tar.gz", "-o", "out.h5", "--drift-speed", 2, "--t0", -10)
    data = event(cells, 2).data
    column, cell = np.nonzero((data > 0)[cells.cells_chans].all(axis=0).T)
    distance = 2 * (10 - 2 + 0.5 * (8 + column))
    expected = cells.centers[cell] + cells.drift[cells.face[cell]] * distance[:, None]
    with h5py.File("out.h5") as file:
        assert list(file) == ["1", "2"]
        np.testing.assert_array_equal(file["2/cell"], cell)
        np.testing.assert_array_equal(file["2/tick"], column + 8)
        np.testing.assert_array_equal(file["2/charge"], data[cells.cells_chans[:, cell], column].T)
        np.testing.assert_allclose(file["2/points"], expected, atol=1e-3)


def test_every_simulated_deposit_lies_within_a_pitch_and_a_tick_of_a_point(cli, cells):
    config = SimulationConfig(tracks=8, ticks=200, in_time=True, dead_fraction=0)
    simulator = Simulator(cells, config)
    write_frames("tracks.h5", [simulator.event(0, "deposplat")])
    cli("image", "map.h5", "tracks.h5", "-o", "out.h5", "--tag", "deposplat")
    with h5py.File("out.h5") as file:
        points = file["0/points"][:]
    deposits, step = simulator.deposits(0).points, config.drift_speed * config.tick
    for index, face in enumerate(cells.layout):
        drifted = (deposits[:, 0] - face.depths[2]) * face.side
        inside = (cells.rows_at(index, deposits)[0] >= 0) & (drifted > 0) & (drifted < 199 * step)
        assert inside.sum() > 50
        for deposit in deposits[inside]:
            in_time = points[np.abs(points[:, 0] - deposit[0]) <= step]
            assert np.linalg.norm(in_time[:, 1:] - deposit[1:], axis=1).min() <= 5


@pytest.mark.parametrize("threshold", [0, 99])
def test_image_draws_the_points_under_any_file_name(threshold, cli, cells):
    write_frames(r"$\nonsense{$.zip", [event(cells, 1)])
    result = cli("image", "map.h5", r"$\nonsense{$.zip", "-o", "out.png", "--threshold", threshold)
    assert result.returncode == 0 and imread("out.png").std() > 0
    assert ("out.png: 0 points" in result.stdout) == bool(threshold)


def test_demo_draws_and_prints_its_timings(cli):
    result = cli("demo", "-o", "shown")
    assert result.returncode == 0 and result.stdout.count(" ms") >= 6
    assert "2,560 channels x 600 ticks" in result.stdout
    assert imread("shown/demo.png").std() > 0.05


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("image map.h5 in.tar.gz -o ./map.h5", "overwrite the input"),
        ("image map.h5 in.tar.gz -o out.txt", "must end in"),
        ("image map.h5 in.tar.gz -o out.h5 --drift-speed -1", "--drift-speed must be"),
        ("image map.h5 in.tar.gz -o out.png --drift-speed 1e38", "--drift-speed must be"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(command, message, cli, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = cli(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
