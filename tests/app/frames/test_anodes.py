"""A detector in place of a map."""

import json
import weakref
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import wirelap as wl
from tests.app.frames.events import event
from wirelap.app.frames import anodes
from wirelap.data import list_frames, write_frames

ANODES = ", ".join(f"{{ ident = {n + 5}, position = [0, 0, {500 * n}] }}" for n in range(4))


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "row.toml"
    path.write_text(f'extends = "toy"\nanodes = [{ANODES}]\n')
    return path, {anode: wl.build(path, anode) for anode in (5, 7, 8)}


@pytest.fixture
def detector(maps):
    """in.tar.gz has two events on three of the four anodes."""
    write_frames(
        "in.tar.gz",
        (
            replace(event(cells, 10 * ident + anode), ident=ident, tags=(f"gauss{anode}",))
            for ident in (1, 2)
            for anode, cells in maps[1].items()
        ),
    )
    return maps[0]


def test_project_writes_each_anode_as_its_own_map_would(detector, maps, cli):
    assert "2 events" in cli("project", detector, "in.tar.gz", "-o", "out.tar.gz").stdout
    tags = [f"mp{n}_roi{anode}" for n in (2, 3) for anode in (5, 7, 8)]
    assert list_frames("out.tar.gz") == {1: tags, 2: tags}
    maps[1][7].save("map.h5")
    cli("project", "map.h5", "in.tar.gz", "-o", "alone.h5")
    ids = maps[1][7].channel_ids
    whole, alone = (wl.read_frames(path, "mp2_roi", ids) for path in ("out.tar.gz", "alone.h5"))
    np.testing.assert_equal([vars(frame) for frame in whole], [vars(frame) for frame in alone])


def test_image_joins_the_anodes_in_one_coordinate_system(detector, maps, cli):
    assert cli("image", detector, "in.tar.gz", "-o", "out.h5", "--keep-ghosts").returncode == 0
    parts = []
    for cells in maps[1].values():
        cells.save("map.h5")
        cli("image", "map.h5", "in.tar.gz", "-o", "alone.h5", "--keep-ghosts")
        with h5py.File("alone.h5") as file:
            parts.append(file["2/points"][:])
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["2/points"], np.vstack(parts))
    assert [round(np.median(part[:, 2]) / 500) for part in parts] == [0, 2, 3]


def test_check_names_the_anode_that_does_not_fit(detector, maps, cli):
    frames = [replace(event(cells, 1), tags=(f"gauss{n}",)) for n, cells in maps[1].items()]
    frames[1].data[:] = frames[1].data[::-1]
    frames[2].data[:] = 0
    write_frames("in.h5", frames)
    result = cli("check", detector, "in.h5", "--json")
    reports = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 1
    assert {report["anode"]: report["fits"] for report in reports} == {5: True, 7: False, 8: None}
    assert "in.h5, anode 8: no charge" in cli("check", detector, "in.h5").stdout


def test_only_a_few_maps_are_kept(maps, monkeypatch):
    monkeypatch.setattr(anodes, "_KEPT_CELLS", len(maps[1][5]))
    source = anodes.Anodes(str(maps[0]))
    made = []

    def make(cells):
        made.append(weakref.ref(cells))

    for part in source.parts * 2:
        source.prepared(part, make)
    assert len(made) == 6 and sum(ref() is not None for ref in made) == 2


def test_anodes_that_share_channels_are_one_part():
    parts = anodes.Anodes("icarus").parts
    assert [(part.anode, len(part.channel_ids)) for part in parts] == [
        (anode, 2 * 1056 + 2 * 5600) for anode in (110, 111, 112, 113)
    ]


def test_bad_input_with_a_detector(detector, cells, cli):
    assert "does not tell its anode" in cli("check", detector, "in.tar.gz", "--rows", "map").stderr
    assert "toy" in cli("check", "toi", "in.tar.gz").stderr
    write_frames("far.h5", replace(event(cells, 1), channel_ids=cells.channel_ids + 9000))
    result = cli("project", detector, "far.h5", "-o", "out.h5")
    assert "no channel in common" in result.stderr and not Path("out.h5").exists()


def test_frames_that_lie_half_outside_the_detector_are_refused(cells, cli):
    write_frames("wide.h5", event(cells, 1).on_rows(np.arange(504)))
    result = cli("project", "toy", "wide.h5", "-o", "out.h5")
    assert result.returncode == 2 and "it lacks 252 of their 504 channels" in result.stderr
    assert cli("project", "toy", "wide.h5", "-o", "out.h5", "--no-check").returncode == 0
    cells.save("map.h5")  # which may be one anode of a larger detector
    assert cli("project", "map.h5", "wide.h5", "-o", "out.h5").returncode == 0
