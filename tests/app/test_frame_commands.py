import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from matplotlib.image import imread

import wirelap as wl
from wirelap.data import write_frames
from wirelap.data.simulator import SimulationConfig, Simulator

HD_FRAMES = "frames/protodunehd-sp-frames-anode1.tar.bz2"
TAGS = ["mp2_roi", "mp3_roi"]


@pytest.fixture(scope="module")
def cells():
    return wl.build("toy")


@pytest.fixture(autouse=True)
def folder(cells, tmp_path, monkeypatch):
    """A folder with map.h5, and in.tar.gz of two events."""
    monkeypatch.chdir(tmp_path)
    cells.save("map.h5")
    write_frames("in.tar.gz", [event(cells, 1), event(cells, 2)])


def event(cells, ident, ticks=40):
    """Two random cells are lit at each tick."""
    random = np.random.default_rng(ident)
    data = np.zeros((len(cells.planes), ticks), np.float32)
    for cell in random.integers(len(cells), size=(2, ticks)):
        data[cells.cells_chans[:, cell], np.arange(ticks)] += random.integers(1, 9, ticks)
    dead = np.zeros(data.shape, bool)
    dead[3, 5:20] = True
    return wl.Frame(ident, data, cells.channel_ids, dead, -2000.0, 500.0, 8, ("gauss0",))


def coincidence(cells, hits):
    mp2, seen = np.zeros_like(hits), hits[cells.cells_chans]
    for k in range(3):
        cell, tick = np.nonzero(seen[k - 1] & seen[k - 2])
        mp2[cells.cells_chans[k, cell], tick] = True
    return np.stack([mp2, mp2 & hits])


def test_check_passes_the_right_map(cli, cells):
    result = cli("check", "map.h5", "in.tar.gz", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert report["charge_in_mp3"] == {"U": 1, "V": 1, "W": 1}
    assert report["fits"] and report["events"] == 2 and max(report["chance"].values()) < 0.5
    assert report["hits"] == sum((event(cells, ident).data > 0).sum() for ident in (1, 2))
    assert "The map fits" in cli("check", "map.h5", "in.tar.gz").stdout


def test_check_names_the_cause_and_the_event(cli, cells):
    ids = cells.channel_ids.copy()
    ids[cells.planes == 0] = ids[cells.planes == 0][::-1]
    write_frames("in.zip", [event(cells, 1), replace(event(cells, 2), channel_ids=ids)])
    result = cli("check", "map.h5", "in.zip")
    assert result.returncode == 1
    assert "the U rows are reversed. With that undone, event 2" in result.stdout
    assert cli("check", "map.h5", "in.zip", "--event", 1).returncode == 0


def test_check_fails_frames_that_lack_a_plane(cli, cells):
    frame = event(cells, 1)
    frame.data[cells.planes == 2] = 0
    write_frames("in.h5", [frame])
    result = cli("check", "map.h5", "in.h5")
    assert result.returncode == 1 and "no charge on W" in result.stdout


@pytest.mark.parametrize(("tracks", "ident", "code"), [(3, 1, 0), (1, 38, 2)])
def test_check_does_not_blame_the_map_for_steep_tracks(tracks, ident, code, cli, cells):
    simulator = Simulator(cells, SimulationConfig(tracks=tracks))
    write_frames("in.h5", [simulator.event(ident, "tight_lf")])
    result = cli("check", "map.h5", "in.h5", "--tag", "tight_lf", "--threshold", 600)
    assert result.returncode == code and ("cannot test a map" in result.stderr) == bool(code)


def test_a_file_without_channels_takes_a_row_order(cli, cells):
    with h5py.File("bare.h5", "w") as file:
        file["0/frame_gauss"] = event(cells, 1, ticks=len(cells.planes)).data.T
        file["0/tickinfo_gauss"] = [0, 500, 0]
    command = ["check", "map.h5", "bare.h5"]
    assert "--rows" in cli(*command).stderr
    assert "--orientation" in cli(*command, "--rows", "map").stderr
    assert cli(*command, "--rows", "ascending", "--orientation", "ticks-channels").returncode == 0


@pytest.mark.parametrize("name", ["out.h5", "out.tar.bz2"])
def test_project_writes_mp2_and_mp3(name, cli, cells):
    assert cli("project", "map.h5", "in.tar.gz", "-o", name).returncode == 0
    frames = list(wl.read_frames(name, TAGS))
    assert [(f.ident, f.time, f.tick, f.first_tick) for f in frames] == [
        (ident, -2000, 500, 8) for ident in (1, 2)
    ]
    for frame in frames:
        source = event(cells, frame.ident)
        np.testing.assert_array_equal(frame.data, coincidence(cells, source.data > 0))
        np.testing.assert_array_equal(frame.dead, source.dead)


def test_project_rebins_then_thresholds_then_scales(cli, cells):
    options = ["--rebin", 4, "--threshold", 1, "--scale", 4000, "--event", 2, "--ticks", 12, 44]
    cli("project", "map.h5", "in.tar.gz", "-o", "out.npz", *options)
    (frame,) = wl.read_frames("out.npz", TAGS)
    hits = event(cells, 2).data[:, 4:36].reshape(-1, 8, 4).mean(axis=2) > 1
    assert (frame.ident, frame.tick, frame.first_tick) == (2, 2000, 3)
    np.testing.assert_array_equal(frame.data, 4000 * coincidence(cells, hits))


def test_project_counts_dead_channels_as_hit_on_request(cli, cells):
    dead = np.arange(len(cells.planes)) == len(cells.planes) - 5
    replace(cells, dead=dead).save("map.h5")
    cli("project", "map.h5", "in.tar.gz", "-o", "out.h5", "--dead-as-hit", "--exclusive")
    source = event(cells, 1)
    hits = (source.data > 0) | source.dead | dead[:, None]
    mp2, mp3 = coincidence(cells, hits)
    np.testing.assert_array_equal(next(wl.read_frames("out.h5", TAGS)).data, [mp2 & ~hits, mp3])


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


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check map.h5 none.tar", "none.tar: No such file"),
        ("check none.h5 in.tar.gz", "none.h5"),
        ("check in.tar.gz map.h5", "in.tar.gz: not a map"),
        ("check map.h5 map.h5", "map.h5: it holds no frames"),
        ("check map.h5 in.tar.gz --tag raw", "the tags present are 'gauss0'"),
        ("check map.h5 in.tar.gz --threshold 99", "nothing to check"),
        ("check map.h5 in.tar.gz --threshold -1", "cannot test a map"),
        ("check map.h5 in.tar.gz --threshold nan", "--threshold must be a finite number"),
        ("check map.h5 in.tar.gz --device gpu", "--device gpu"),
        ("check map.h5 in.tar.gz --rows spng", "800 U"),
        ("project map.h5 in.tar.gz -o in.tar.gz", "overwrite the input"),
        ("project map.h5 in.tar.gz -o out.root", "must end in"),
        ("project map.h5 in.tar.gz -o out.h5 --scale 0", "--scale must be"),
        ("project map.h5 in.tar.gz -o out.h5 --event 9", "no event is 9"),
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


def test_a_truncated_file_leaves_the_old_output(cli, tmp_path):
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "in.tar.gz").read_bytes()[:-100])
    (tmp_path / "out.h5").write_text("old")
    result = cli("project", "map.h5", "cut.tar.gz", "-o", "out.h5")
    assert result.returncode == 2 and result.stderr.startswith("wirelap: cut.tar.gz: ")
    assert "it is damaged or truncated" in result.stderr
    assert (tmp_path / "out.h5").read_text() == "old"


def test_demo_draws_and_prints_its_timings(cli):
    result = cli("demo", "-o", "shown")
    assert result.returncode == 0 and result.stdout.count(" ms") >= 6
    assert "2,560 channels x 600 ticks" in result.stdout
    assert imread("shown/demo.png").std() > 0.05


def test_the_real_protodune_frame(cli, real_file):
    wl.build(real_file("wires/protodunehd-wires-larsoft-v1.json.bz2"), anode=1).save("map.h5")
    frames = real_file(HD_FRAMES)
    result = cli("check", "map.h5", frames, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["hits"] == 325_035
    assert report["charge_in_mp3"] == pytest.approx({"U": 0.980, "V": 0.973, "W": 0.992}, abs=6e-4)

    cli("project", "map.h5", frames, "-o", "out.h5")
    pixels = next(wl.read_frames("out.h5", TAGS)).data.sum(axis=(1, 2))
    assert pixels == pytest.approx([4_048_706, 293_122], rel=5e-4)
    cli("image", "map.h5", frames, "-o", "points.h5")
    with h5py.File("points.h5") as file:
        assert len(file["40896/points"]) == pytest.approx(1_126_448, rel=5e-4)

    (frame,) = wl.read_frames(frames)
    frame.data[:800] = frame.data[:800][::-1]
    write_frames("reversed.npz", [frame])
    result = cli("check", "map.h5", "reversed.npz", "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 1 and report["mistakes"][0]["cause"] == "the U rows are reversed"
    assert report["charge_in_mp3"] == pytest.approx({"U": 0.35, "V": 0.31, "W": 0.39}, abs=6e-3)

    # This one is nearly a symmetry of the anode: over 90% of the charge stays in MP3.
    write_frames(
        "reversed.npz", [replace(frame, data=frame.data[np.r_[799:-1:-1, 800:1600, 2559:1599:-1]])]
    )
    result = cli("check", "map.h5", "reversed.npz")
    assert result.returncode == 1 and "Likely cause: the W rows are reversed." in result.stdout


@pytest.mark.parametrize("anode", [None, "all"])
def test_the_vertical_drift_frame_does_not_fit_crp2(anode, cli, real_file):
    wl.build(real_file("wires/dunevdcrp2-wires-larsoft-v1.json.bz2"), anode=anode).save("map.h5")
    result = cli("check", "map.h5", real_file("frames/protodunevd-sp-frames-anode0.tar.bz2"))
    assert result.returncode == 1 and "does not fit" in result.stdout
