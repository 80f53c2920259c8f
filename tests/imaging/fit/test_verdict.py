from dataclasses import replace

import numpy as np
import pytest

import wirelap as wl
from wirelap.configs import detector_presets
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.imaging.fit import check, require_fit


@pytest.fixture(scope="module")
def cells():
    return wl.build("iceberg")


@pytest.fixture(scope="module")
def frame(cells):
    return Simulator(cells, SimulationConfig(tracks=12, ticks=1000)).event(0, "deposplat")


def rewired(frame, *cables):
    """With each (first, end, size) of the rows reversed in groups of that size."""
    order = np.arange(len(frame.data))
    for first, end, size in cables:
        order[first:end] = order[first:end].reshape(-1, size)[:, ::-1].ravel()
    return replace(frame, data=frame.data[order], dead=frame.dead[order])


def causes(cells, frame):
    verdict = check(cells, frame)
    assert not verdict and "does not fit" in str(verdict)
    return [mistake.cause for mistake in verdict.mistakes]


def test_the_verdict_is_true_short_and_on_any_row_order(cells, frame):
    empty = replace(frame, data=frame.data[:, :0], dead=frame.dead[:, :0])
    verdict = check(cells, iter([empty, frame.on_rows(cells.channel_ids[::-1])]))
    assert verdict and verdict.fits and verdict.untested == [] and verdict.mistakes == []
    assert verdict.hits == (frame.data > 0).sum() and min(verdict.charge_in_mp3.values()) > 0.95
    assert repr(verdict).startswith("Verdict(fits; in MP3: U ") and len(repr(verdict)) < 80


@pytest.mark.parametrize(
    ("cable", "planes"),
    [((0, 1280, 8), "U, V and W"), ((0, 1280, 16), "U, V and W"), ((400, 800, 4), "V")],
)
def test_cables_reversed_throughout_are_named(cable, planes, cells, frame):
    cause = f"the {planes} channels are reversed in groups of {cable[2]}"
    assert causes(cells, rewired(frame, cable))[0] == cause


def test_partly_mirrored_planes_are_named(cells, frame):
    (cause,) = causes(cells, rewired(frame, (100, 200, 100), (560, 608, 48)))
    assert set(cause.split(", and ")) == {
        "the U channels 100 to 199 are reversed",
        "the V channels 560 to 607 are reversed",
    }


def test_swapped_cables_are_named(cells, frame):
    order = np.r_[0:96, 160:192, 128:160, 96:128, 192:1280]
    swapped = replace(frame, data=frame.data[order])
    assert causes(cells, swapped) == ["the U channels 96 to 127 are swapped with 160 to 191"]


@pytest.mark.parametrize(
    ("cable", "cause"),
    [((0, 1280, 8), "reversed in groups of 8"), ((100, 200, 100), "the U channels 10")],
)
def test_miswiring_is_named_without_tracks(cable, cause, cells):
    random, data = np.random.default_rng(0), np.zeros((1280, 600), np.float32)
    data[cells.cells_chans[:, random.integers(len(cells), size=600)], np.arange(600)] = 1
    points = wl.Frame(0, data, cells.channel_ids, data < 0)
    assert check(cells, points) and cause in causes(cells, rewired(points, cable))[0]


def test_a_few_stray_hits_name_no_miswiring(cells):
    random = np.random.default_rng(0)
    data = (random.random((1280, 900)) < 0.01 * (cells.planes < 2)[:, None]).astype(np.float32)
    data[900, 100] = data[1100, 500] = 1
    with pytest.raises(wl.InputError, match="cannot test a map"):
        check(cells, wl.Frame(0, data, cells.channel_ids, data < 0))


@pytest.mark.parametrize(("preset", "ident"), [("iceberg", 7), ("toy", 46), ("dune-vd-crp", 9)])
def test_noise_that_a_reversal_would_move_onto_a_track_is_no_miswiring(preset, ident):
    cells = wl.build(preset)
    assert check(cells, Simulator(cells, SimulationConfig(tracks=1)).event(ident, "gauss"))


def test_a_face_with_no_charge_is_named_as_untested(cells, frame):
    data = frame.data.copy()
    data[cells.wire_rows(1, 2)] = 0
    verdict = check(cells, replace(frame, data=data))
    assert verdict and verdict.untested == [cells.faces[1]]
    assert "Not tested, for too little charge: anode 0, face 1." in str(verdict)


def test_bad_arguments_and_frames_that_cannot_tell_raise(cells, frame):
    for arguments, message in [
        ((cells, "frames.h5"), "must be Frames"),
        ((cells, replace(frame, data=frame.data[None])), "of one tag"),
        (("toy", frame), "must be a CellMap"),
        ((cells, []), "nothing to check"),
        ((cells, frame, -1), "cannot test a map"),
    ]:
        with pytest.raises(wl.InputError, match=message):
            check(*arguments)


QUICK = ("toy", "dune-vd-crp")


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.long)
        for name in detector_presets()
    ],
)
def test_simulated_events_fit_every_preset(preset):
    cells = wl.build(preset)
    for ident, tag in enumerate(["deposplat", "gauss"] * 2):
        frame = Simulator(cells).event(ident, tag)
        require_fit(cells, frame)
        assert check(cells, frame)


@pytest.fixture(scope="module")
def protodune(real_file):
    return wl.build(real_file("wires/protodunehd-wires-larsoft-v1.json.bz2"), anode=1)


def test_the_real_frame_miswired(protodune, real_file):
    (frame,) = wl.read_frames(real_file("frames/protodunehd-sp-frames-anode1.tar.bz2"))
    verdict = check(protodune, rewired(frame, (0, 800, 800)))
    assert verdict.mistakes[0].cause == "the U rows are reversed"
    assert verdict.charge_in_mp3 == pytest.approx({"U": 0.35, "V": 0.31, "W": 0.39}, abs=6e-3)
    for cable, cause in [
        ((1600, 2560, 960), "the W rows are reversed"),  # nearly a symmetry: 90% stays in MP3
        ((0, 2560, 8), "the U, V and W channels are reversed in groups of 8"),
        ((208, 224, 16), "the U channels 2768 to 2783 are reversed"),
    ]:
        assert causes(protodune, rewired(frame, cable))[0] == cause


@pytest.mark.long
@pytest.mark.parametrize("name", ["sparse0", "sparse1", "nu0", "nu1", "cosmic0", "cosmic1"])
def test_wire_cells_simulation_fits_unless_miswired(name, protodune, real_file):
    (frame,) = wl.read_frames(real_file(f"truth/{name}-frames.tar.bz2"))
    require_fit(protodune, frame)
    assert check(protodune, frame)
    for size in (8, 16):
        assert causes(protodune, rewired(frame, (0, 2560, size)))[0].endswith(f"groups of {size}")
