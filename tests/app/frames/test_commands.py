import json
import re
from dataclasses import replace

import h5py
import numpy as np
import pytest

import wirelap as wl
from tests.app.frames.events import event
from wirelap.data import write_frames
from wirelap.data.simulator import SimulationConfig, Simulator

HD_FRAMES = "frames/protodunehd-sp-frames-anode1.tar.bz2"
TAGS = ["mp2_roi", "mp3_roi"]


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
        ("project map.h5 in.tar.gz -o out.h5 --ticks 48 99", "which have ticks 8 to 48"),
        ("project map.h5 in.tar.gz -o out.h5 --ticks 20 20", "END must be above FIRST"),
        ("project map.h5 in.tar.gz -o out.h5 --threshold -1", "nearly everything counts as a hit"),
        ("project map.h5 in.tar.gz -o out.h5 --event 9", "no event is 9"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(command, message, cli, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = cli(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["project", "image"])
def test_another_detectors_frames_are_refused_unless_told_to_go_on(command, cli, tmp_path):
    simulator = Simulator(wl.build("iceberg", cells="nearest"), SimulationConfig(tracks=12))
    write_frames("other.h5", (simulator.event(ident, "deposplat") for ident in range(3)))
    words = [command, "map.h5", "other.h5", "--tag", "deposplat", "-o", "out.h5"]
    result = cli(*words)
    assert result.returncode == 2 and not (tmp_path / "out.h5").exists()
    assert re.match(r"wirelap: other.h5: event .*do not fit the map.*--no-check", result.stderr)
    assert cli(*words, "--no-check").returncode == 0


def test_writing_xz_says_that_wire_cell_cannot_read_it(cli):
    result = cli("project", "map.h5", "in.tar.gz", "-o", "out.tar.xz")
    assert result.returncode == 0 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("wirelap: warning: out.tar.xz: Wire-Cell cannot read")


def test_a_truncated_file_leaves_the_old_output(cli, tmp_path):
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "in.tar.gz").read_bytes()[:-100])
    (tmp_path / "out.h5").write_text("old")
    result = cli("project", "map.h5", "cut.tar.gz", "-o", "out.h5")
    assert result.returncode == 2 and result.stderr.startswith("wirelap: cut.tar.gz: ")
    assert "it is damaged or truncated" in result.stderr
    assert (tmp_path / "out.h5").read_text() == "old"


def test_the_real_protodune_frame(cli, real_file):
    wl.build(real_file("wires/protodunehd-wires-larsoft-v1.json.bz2"), anode=1).save("map.h5")
    frames = real_file(HD_FRAMES)
    result = cli("check", "map.h5", frames, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["hits"] == 325_035
    assert report["untested_faces"] == [{"anode": 1, "face": 0}]
    assert report["charge_in_mp3"] == pytest.approx({"U": 0.980, "V": 0.973, "W": 0.992}, abs=6e-4)

    cli("project", "map.h5", frames, "-o", "out.h5")
    pixels = next(wl.read_frames("out.h5", TAGS)).data.sum(axis=(1, 2))
    assert pixels == pytest.approx([4_048_706, 293_122], rel=5e-4)


def test_the_vertical_drift_frame_fits_its_own_wires_and_not_crp2(cli, real_file):
    frames = real_file("frames/protodunevd-sp-frames-anode0.tar.bz2")
    write_frames("vd.h5", wl.read_frames(frames))
    own, other = (
        real_file(f"wires/{name}.json.bz2")
        for name in ("protodunevd-wires-larsoft-v5", "dunevdcrp2-wires-larsoft-v1")
    )
    wl.build(other).save("map.h5")
    assert cli("check", own, "vd.h5").returncode == 0
    for wrong in ("map.h5", other):
        assert cli("check", wrong, "vd.h5").returncode == 1
        assert "do not fit the map" in cli("project", wrong, "vd.h5", "-o", "out.h5").stderr
