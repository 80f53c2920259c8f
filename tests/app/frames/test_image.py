import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from matplotlib.image import imread

import wirelap as wl
from wirelap.data import write_frames
from wirelap.data.simulator import SimulationConfig, Simulator


@pytest.fixture(scope="module")
def frames(cells):
    simulator = Simulator(cells, SimulationConfig(ticks=160, tracks=4))
    return [replace(simulator.event(n, "gauss"), time=-2000.0, first_tick=9) for n in (3, 5)]


def test_image_writes_the_imagers_points_and_what_they_explain(cli, cells, frames):
    write_frames("in.h5", frames)
    result = cli("image", "map.h5", "in.h5", "-o", "out.h5", "--drift-speed", 2, "--t0", -10)
    images = [wl.Imager(cells, 4, 2, -10)(frame) for frame in frames]
    shares = sum(i.measured * i.explained for i in images) / sum(i.measured for i in images)
    assert (
        "2 events" in result.stdout
        and "U {:.1%}, V {:.1%}, W {:.1%}".format(*shares) in result.stdout
    )
    cell, column = images[1].active.cell.numpy(), images[1].active.tick.numpy()
    with h5py.File("out.h5") as file:
        assert list(file) == ["3", "5"] and file.attrs["format_version"] == 2 and len(cell) > 100
        np.testing.assert_array_equal(file["5/cell"], cell)
        np.testing.assert_array_equal(file["5/tick"], column + 2)
        np.testing.assert_array_equal(file["5/electrons"], images[1].electrons)
        np.testing.assert_array_equal(file["5/points"], images[1].points)
        means = frames[1].rebinned(4).data
        np.testing.assert_array_equal(file["5/charge"], means[cells.cells_chans[:, cell], column].T)


def test_ghosts_are_the_other_lit_pairs_and_have_no_charge(cli, cells, frames):
    write_frames("in.h5", frames[:1])
    cli("image", "map.h5", "in.h5", "-o", "out.h5", "--keep-ghosts")
    image = wl.Imager(cells)(frames[0])
    held = (frames[0].rebinned(4).data > 0)[cells.cells_chans].all(axis=0)
    held[image.active.cell, image.active.tick] = True
    column, cell = np.nonzero(held.T)
    distance = 1.6 * (-2 + 0.5 * (4 * (column + 2) + 1.5))
    expected = cells.centers[cell] + cells.drift[cells.face[cell]] * distance[:, None]
    with h5py.File("out.h5") as file:
        electrons = file["3/electrons"][:]
        np.testing.assert_array_equal(file["3/cell"], cell)
        np.testing.assert_allclose(file["3/points"], expected, atol=1e-3)
    np.testing.assert_array_equal(electrons[electrons > 0], image.electrons)
    assert (electrons == 0).sum() > 100


@pytest.mark.parametrize(
    ("options", "geometry"), [((), "sbnd"), (("--bee-geometry", "icarus"), "icarus")]
)
def test_bee_gets_each_event_in_cm(options, geometry, cli, cells, frames):
    replace(cells, source="SBND-wires.json").save("map.h5")
    write_frames("in.h5", frames)
    cli("image", "map.h5", "in.h5", "-o", "bee.zip", *options)
    with zipfile.ZipFile("bee.zip") as archive:
        assert archive.namelist() == ["data/0/0-wirelap.json", "data/1/1-wirelap.json"]
        layer = json.loads(archive.read("data/1/1-wirelap.json"))
    image = wl.Imager(cells)(frames[1])
    np.testing.assert_allclose([layer.pop(axis) for axis in "xyz"], image.points.T / 10, atol=0.006)
    np.testing.assert_allclose(layer.pop("q"), image.electrons, atol=0.06)
    assert layer == {"runNo": 0, "subRunNo": 0, "eventNo": 5, "type": "wirelap", "geom": geometry}


def test_the_page_loads_nothing_and_shows_a_file_name_as_text(cli, frames):
    write_frames("<b>x.h5", frames)
    result = cli("image", "map.h5", "<b>x.h5", "-o", "out.html")
    page = Path("out.html").read_text(encoding="utf-8")
    assert "points of event 3" in result.stdout and "&lt;b&gt;x.h5, event 3" in page
    assert not re.search(r"<(script|link)[^<>]* (src|href)=", page)


def test_the_page_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("wirelap.app.frames.image.find_spec", lambda name: None)
    result = cli("image", "map.h5", "in.tar.gz", "-o", "out.html")
    assert result.returncode == 2 and "wirelap[view]" in result.stderr


_TURN = """<script>setTimeout(async () => {
  const view = document.getElementById("image"), picture = () => Plotly.toImage(view);
  const before = await picture();
  await Plotly.relayout(view, {"scene.camera.eye": {x: 0.3, y: 0.2, z: 1}});
  document.title = `${view._fullData[0].x.length} points, turned ${before != await picture()}`;
}, 1000)</script>"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_draws_and_turns_in_chromium(cli, cells, frames, tmp_path):
    write_frames("in.h5", frames)
    cli("image", "map.h5", "in.h5", "-o", "out.html")
    page = tmp_path / "out.html"
    page.write_text(page.read_text("utf-8").replace("</body>", f"{_TURN}</body>"), "utf-8")
    options = ["--headless", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has no sandbox for root
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += ["--virtual-time-budget=10000", "--screenshot=shot.png", "--dump-dom"]
    shown = subprocess.run(["chromium", *options, page.as_uri()], capture_output=True, timeout=200)
    assert f"<title>{len(wl.Imager(cells)(frames[0]))} points, turned true" in shown.stdout.decode()
    view = imread("shot.png")[100:-50, 100:-200, :3]  # without the colour bar
    assert (np.ptp(view, axis=2) > 0.3).sum() > 100


def test_every_simulated_deposit_lies_within_a_pitch_and_a_tick_of_a_point(cli, cells):
    config = SimulationConfig(tracks=8, ticks=200, in_time=True, dead_fraction=0)
    simulator = Simulator(cells, config)
    write_frames("tracks.h5", [simulator.event(0, "deposplat")])
    cli(
        "image",
        "map.h5",
        "tracks.h5",
        "-o",
        "out.h5",
        "--tag",
        "deposplat",
        "--rebin",
        1,
        "--keep-ghosts",
    )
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


@pytest.mark.parametrize("threshold", [0, 1e9])
def test_image_draws_the_points_under_any_file_name(threshold, cli, frames):
    write_frames(r"$\nonsense{$.zip", frames)
    result = cli("image", "map.h5", r"$\nonsense{$.zip", "-o", "out.png", "--threshold", threshold)
    assert result.returncode == 0 and imread("out.png").std() > 0
    assert ("out.png: 0 points" in result.stdout) == bool(threshold)


def test_demo_draws_and_prints_its_timings(cli):
    result = cli("demo", "-o", "shown")
    assert result.returncode == 0 and result.stdout.count(" ms") >= 8
    assert "2,560 channels x 600 ticks" in result.stdout
    assert re.search(r"The image has .* 9\d\.\d% of the charge", result.stdout)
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
