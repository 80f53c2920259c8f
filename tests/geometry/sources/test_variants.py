"""Configs that change a preset or a wires file."""

import re

import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import faces_of, moved, triples, write_face
from wirelap.geometry import write_wires

pytestmark = pytest.mark.filterwarnings("ignore:.*channel IDs differ")
TWO = [{"ident": 0}, {"ident": 1, "position": [0, 0, 300]}]


def build(anode=None, **keys):
    return wl.build(wl.DetectorConfig(**keys), anode)


def sizes(cells):
    return np.bincount(cells.planes).tolist()


@pytest.fixture(scope="module")
def toy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("wires") / "toy.json"
    write_wires(build("all", extends="toy", anodes=TWO).layout, path)
    return str(path)


@pytest.mark.parametrize(
    ("changes", "channels"),
    [
        ({"planes": {"W": {"pitch": 3.0}}}, [78, 78, 160]),
        ({"planes": {"U": {"pitch": 10.0}}}, [38, 78, 96]),
        ({"planes": {"U": {"angle": 60.0}, "V": {"angle": -60.0}}}, [48, 48, 96]),
        ({"width": 120.0, "height": 200.0}, [38, 38, 48]),
        ({"wrapped": False}, [86, 86, 48]),
        ({"planes": {"W": {"offset": [3, 1], "depth": 2}, "V": {"shift": 0.5}}}, [78, 78, 96]),
    ],
)
def test_a_wires_file_varies_as_its_preset_does(changes, channels, toy_file):
    preset = build("all", extends="toy", anodes=TWO, **changes)
    from_file = build("all", wires=toy_file, **changes)
    assert sizes(preset) == [2 * n for n in channels]
    assert np.array_equal(preset.channel_ids, np.arange(2 * sum(channels)))
    assert np.array_equal(triples(from_file), triples(preset))
    first = preset.face == 0
    np.testing.assert_allclose(from_file.centers[first], preset.centers[first], atol=1e-2)


def test_a_one_faced_file_can_be_wrapped(tmp_path):
    write_wires(build(extends="toy", wrapped=False).layout, tmp_path / "w.json")
    wrapped, toy = build(wires=str(tmp_path / "w.json"), wrapped=True), wl.build("toy")
    assert np.array_equal(wrapped.cells_chans, toy.cells_chans)
    np.testing.assert_allclose(wrapped.centers, toy.centers, atol=1e-2)


def test_an_anode_of_a_file_can_be_moved(toy_file):
    before = wl.build(toy_file, "all")
    after = build("all", wires=toy_file, anodes=[{"ident": 1, "position": [50, 60, 300]}])
    wanted = np.outer(before.face >= 2, [50, 60, 0])
    np.testing.assert_allclose(after.centers - before.centers, wanted, atol=1e-3)


def test_what_a_file_cannot_vary(toy_file, tmp_path):
    with pytest.raises(wl.InputError, match=r"planes\.U\.channels comes from the wires file"):
        build(wires=toy_file, planes={"U": {"channels": 4}})
    path = write_face(tmp_path / "front.json", faces_of(wl.build("toy"))[0])
    with pytest.raises(wl.InputError, match=r"planes\.U: its wires are split or joined"):
        build(wires=str(path), planes={"U": {"pitch": 4.0}})


def test_a_file_with_another_drift_axis_varies(tmp_path):
    face = faces_of(build(extends="toy", wrapped=False))[0]
    path = write_face(tmp_path / "y.json", moved(face, lambda point: point[[1, 0, 2]]))
    cells = build(wires=str(path), planes={"W": {"pitch": 3.0}})
    assert sizes(cells) == [86, 86, 80] and cells.drift.tolist() == [[0, 1, 0]]


def test_only_dependent_numbers_are_dropped():
    base, finer = wl.build("iceberg"), build(extends="iceberg", planes={"W": {"pitch": 3.0}})
    assert sizes(finer) == [400, 400, 768]
    assert all(np.array_equal(base.wire_rows(1, k), finer.wire_rows(1, k)) for k in (0, 1))
    assert build(extends="iceberg", planes={"W": {"pitch": 4.79}}).fingerprint == base.fingerprint


def test_a_new_height_keeps_the_channels_of_a_wrapped_anode():
    base, lower = wl.build("iceberg"), build(extends="iceberg", height=500.0)
    assert sizes(lower) == [400, 400, 480]
    assert np.array_equal(lower.wire_rows(0, 2), base.wire_rows(0, 2))


@pytest.mark.parametrize("anode", [0, 5])
def test_stacked_faces_share_their_induction_wires(anode):
    cells = build(anode, extends="protodune-vd", height=100.0, width=120.0)
    upper, lower = cells.layout
    assert upper.region[0, 0] == pytest.approx(lower.region[1, 0], abs=0.1)
    assert upper.side == lower.side and len(cells.groups) == 4
    # Just either side of the cut, U and V read alike, and W does not.
    z = np.linspace(*upper.region[:, 1], 200)[25:-25]
    above, below = (
        cells.rows_at(f, np.c_[0 * z, 0 * z + y, z])
        for f, y in enumerate([upper.region[0, 0], lower.region[1, 0]])
    )
    assert above.min() >= 0 and np.array_equal(above[:2], below[:2])
    assert (above[2] - below[2] == 24).all()


def test_a_resized_preset_keeps_its_halves_and_shared_planes():
    cells = build("all", extends="icarus", height=90.0, width=120.0)
    assert len(cells.faces) == 8 and sizes(cells)[0] == 8 * 30
    assert np.array_equal(cells.wire_rows(0, 1), cells.wire_rows(4, 1))
    assert cells.areas.sum() == pytest.approx(4 * 90 * 120, rel=1e-3)


def test_build_says_when_the_channel_ids_are_not_the_parents(cli, tmp_path):
    (path := tmp_path / "v.toml").write_text('extends = "iceberg"\nplanes.W.pitch = 4.8')
    said = "differ from those of iceberg in 2 of 6 planes.*face 0, plane W .* 800, 801.* 1040, 1041"
    with pytest.warns(UserWarning, match=said):
        cells = wl.build(path)
    # The faces' channels are swapped, as they always were for this config.
    assert cells.layout[0].planes[2].channels.tolist() == list(range(800, 1040))
    run = cli("build", path, "-o", tmp_path / "wires.json")
    assert run.returncode == 0 and re.search(said, run.stderr)


def test_a_redrawn_plane_of_a_file_moves_later_anodes_ids(toy_file):
    with pytest.warns(UserWarning, match=r"toy.json in 6 of 6 planes"):
        build(1, wires=toy_file, planes={"W": {"pitch": 3.0}})


@pytest.mark.filterwarnings("error")
def test_the_same_ids_are_not_remarked_on(toy_file):
    changes = {"dead_channels": [3], "planes": {"W": {"offset": [1, 1]}}}
    for parent in ({"extends": "toy"}, {"wires": toy_file}):
        assert build(**parent, **changes).dead.sum() == 1


@pytest.mark.filterwarnings("error")
def test_the_pitches_and_angles_that_info_prints_change_nothing(cli, tmp_path):
    parent = wl.build("iceberg")
    parent.save(tmp_path / "map.h5")
    row = re.search(r"\+x.*%(.*)", cli("info", tmp_path / "map.h5").stdout)[1].split()
    planes = {p: {"pitch": float(row[k]), "angle": float(row[3 + k])} for k, p in enumerate("UVW")}
    assert build(extends="iceberg", planes=planes).fingerprint == parent.fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dead_channels": [252]}, "no channel has the ID 252"),
        ({"planes": {"W": {"count": 99}}}, "planes.W: 99 wires .* do not fit"),
        ({"planes": {"V": {"first_channel": 5}}}, "run into those of anode 0, plane U"),
        ({"stacked": True}, "neither `wrapped`"),
        ({"planes": {"V": {"angle": 35.7}}}, "parallel"),
        ({"planes": {"V": {"numbering": [{}]}}}, "each of the 2 faces"),
        ({"anodes": [{"ident": 0, "planes": {"U": {"shared_with": 4}}}]}, "no earlier anode"),
    ],
)
def test_impossible_configs(changes, message):
    with pytest.raises(wl.InputError, match=message):
        build(extends="toy", **changes)
