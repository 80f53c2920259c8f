"""Configs that change a preset or a wires file."""

import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import faces_of, moved, triples, write_face
from wirelap.geometry import write_wires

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


def test_a_resized_preset_keeps_its_halves_and_shared_planes():
    cells = build("all", extends="icarus", height=90.0, width=120.0)
    assert len(cells.faces) == 8 and sizes(cells)[0] == 8 * 30
    assert np.array_equal(cells.wire_rows(0, 1), cells.wire_rows(4, 1))
    assert cells.areas.sum() == pytest.approx(4 * 90 * 120, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dead_channels": [252]}, "no channel has the ID 252"),
        ({"planes": {"W": {"count": 99}}}, "planes.W: 99 wires .* do not fit"),
        ({"planes": {"V": {"first_channel": 5}}}, "run into those of anode 0, plane U"),
        ({"planes": {"V": {"angle": 35.7}}}, "parallel"),
        ({"planes": {"V": {"numbering": [{}]}}}, "each of the 2 faces"),
        ({"anodes": [{"ident": 0, "planes": {"U": {"shared_with": 4}}}]}, "no earlier anode"),
    ],
)
def test_impossible_configs(changes, message):
    with pytest.raises(wl.InputError, match=message):
        build(extends="toy", **changes)
