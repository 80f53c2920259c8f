import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wirelap as wl
from benchmarks import imaging as benchmark
from benchmarks.parts import imaging_events
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.imaging.solver.bridges import bridge
from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Window
from wirelap.projection.backends import solving

CELLS = wl.build("toy")
IMAGER = wl.Imager(CELLS)
ROWS = len(CELLS.planes)
W = torch.from_numpy(CELLS.planes == 2)
EMPTY = wl.Frame(0, np.zeros((ROWS, 8), np.float32), CELLS.channel_ids, np.zeros((ROWS, 8), bool))


@pytest.fixture(scope="module")
def frame():
    return Simulator(CELLS, SimulationConfig(ticks=301, tracks=5, seed=1)).event(0, "gauss")


def same(a, b):
    return torch.equal(a.points, b.points) and torch.equal(a.electrons, b.electrons)


def track(folder, start, end, **changes):
    """A straight track's `gauss` frame, and its deposits."""
    points = np.linspace(start, end, int(np.linalg.norm(np.subtract(end, start))))
    rows = np.zeros((len(points), 7))
    rows[:, 1], rows[:, 2:5] = 5000, points
    np.savez(folder / "d.npz", depo_data_0=rows)
    config = SimulationConfig(deposits=folder / "d.npz", dead_fraction=0, **changes)
    return Simulator(CELLS, config).event(0, "gauss"), points, rows[:, 1]


@given(st.integers(1, 9), st.integers(0, 12), st.integers(1, 301))
@settings(max_examples=10)
def test_image_and_residual_add_up_to_the_rebinned_frame(frame, rebin, first, ticks):
    cut = replace(frame, data=frame.data[:, :ticks], dead=frame.dead[:, :ticks], first_tick=first)
    image, rebinned = wl.Imager(CELLS, rebin, 1.5, -3)(cut), cut.rebinned(rebin)
    electrons, active = image.electrons, image.active
    sums = torch.from_numpy(rebinned.data * rebin * ~rebinned.dead)
    torch.testing.assert_close(
        image.residual + active.scatter(electrons), sums, atol=0.1, rtol=1e-5
    )
    assert (electrons >= 1).all() and ((active.tick * len(CELLS) + active.cell).diff() > 0).all()
    assert image.residual[W][~rebinned.dead[W]].min() > -0.1
    assert float(image.measured[2]) == pytest.approx(float(sums[W].sum()), rel=1e-5)
    middles = (active.tick.numpy() + first // rebin) * rebin + (rebin - 1) / 2
    cell, drifted = active.cell.numpy(), 1.5 * (0.5 * middles[:, None] + 3)
    expected = CELLS.centers[cell] + CELLS.drift[CELLS.face[cell]] * drifted
    np.testing.assert_allclose(image.points, expected, atol=1e-3)


@pytest.mark.parametrize("rebin", [1, 4, 20])
@pytest.mark.parametrize("cell", [100, 9001])
def test_one_lit_cell_gets_its_charge(rebin, cell):
    data = torch.zeros(ROWS, 400)
    data[CELLS.cells_chans[:, cell].tolist(), 200:240] = 5000
    image = wl.Imager(CELLS, rebin)(data)
    assert image.electrons[image.active.cell == cell].sum() == pytest.approx(200_000, rel=0.02)
    depth = (image.points[:, 0] - CELLS.centers[cell, 0]).abs().mean()
    assert depth == pytest.approx(219.5 * 0.8, abs=0.05)


def test_a_frame_late_in_a_long_readout_is_only_shifted(frame):
    early, late = IMAGER(frame), IMAGER(replace(frame, first_tick=200_000))
    shifts = (late.points - early.points).norm(dim=1)
    assert torch.equal(late.electrons, early.electrons) and (shifts - 160_000).abs().max() < 0.1


def test_w_rows_that_nearest_cells_skip_keep_their_charge():
    cells = wl.build("dune-vd-crp", cells="nearest")
    config = SimulationConfig(ticks=100, tracks=3, steep_fraction=0, dead_fraction=0, seed=2)
    frame, w = Simulator(cells, config).event(0, "gauss"), cells.planes == 2
    assert len(np.unique(cells.cells_chans[2])) < 0.7 * w.sum()
    image, sums = wl.Imager(cells)(frame), torch.from_numpy(frame.rebinned(4).data * 4)
    assert 0.95 < image.electrons.sum() / sums[w].sum() < 1.0001 and image.explained[2] > 0.95
    imaged = image.active.scatter(image.electrons)
    torch.testing.assert_close(image.residual + imaged, sums, atol=0.1, rtol=1e-5)


def test_torchs_default_dtype_changes_nothing(frame):
    holed = replace(frame, dead=frame.dead | (np.arange(ROWS) % 40 < 4)[:, None])
    expected = IMAGER(holed)
    torch.set_default_dtype(torch.float64)
    try:
        assert near(expected, IMAGER(holed)) < 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_charge_lies_on_the_tracks_and_not_on_their_ghosts():
    simulator = Simulator(CELLS, SimulationConfig(ticks=300, tracks=8, steep_fraction=0, seed=4))
    frame, truth = simulator.event(0, "gauss"), simulator.truth(0, 4)
    image, times = IMAGER(frame), frame.rebinned(4).drift_times
    pairs = (torch.from_numpy(values) for values in truth[:2])
    true = wl.ActiveCells.of_pairs(IMAGER.projector, *pairs, 75).points(1.6, times), truth.electrons
    lit = IMAGER.projector.active(torch.from_numpy(frame.rebinned(4).data > 0))
    unsolved = benchmark.misplaced(*true, lit.points(1.6, times), np.ones(len(lit)))
    assert benchmark.score(image, *true) < min(15, unsolved / 3) and image.explained[2] > 0.97


@pytest.mark.parametrize("plane", range(3))
def test_a_track_crosses_dead_channels_whatever_they_hold(plane, tmp_path):
    frame, *deposits = track(tmp_path, [60, -150, -100], [300, 60, 90])
    rows = np.flatnonzero((CELLS.planes == plane) & (frame.data.sum(axis=1) > 1e4))[10:22]
    frame.dead[rows], frame.data[rows] = True, np.nan
    assert benchmark.score(image := IMAGER(frame), *deposits) < 10
    configured = wl.Imager(replace(CELLS, dead=frame.dead[:, 0]))
    for value in (0, 500):
        frame.data[rows] = value
        assert same(configured(torch.from_numpy(frame.data)), image)


@pytest.mark.parametrize("plane", range(2))
def test_a_track_that_one_plane_lost_is_placed_by_the_other_two(plane, tmp_path):
    along = CELLS.layout[0].planes[plane].along
    frame, *deposits = track(tmp_path, [50, *(-90 * along)], [330, *(90 * along)])
    frame.data[CELLS.planes == plane] = 0
    assert benchmark.score(IMAGER(frame), *deposits) < 20


def test_a_track_that_both_planes_lost_in_part_is_carried_along_w(tmp_path):
    frame, *deposits = track(tmp_path, [50, 31, 12], [350, 31, 12], noise=(0, 0, 0))
    frame.data[CELLS.planes < 2, 150:330] = 0
    image = IMAGER(frame)
    assert benchmark.score(image, *deposits) < 45 and image.explained[2] > 0.6


@pytest.mark.parametrize("slope", [0, -1.5, 4])
def test_a_bridge_follows_a_straight_track_and_only_across_dead_rows(slope):
    rows = CELLS.groups[0][10:40]
    line = torch.zeros(ROWS + 1, 200)
    for k, row in enumerate(rows):
        line[row, 100 + round(slope * (k - 15)) - 3 :][:7] = 1000
    dead = torch.zeros(line.shape, dtype=torch.bool)
    dead[rows[11:19].tolist()] = dead[CELLS.groups[0][50:58].tolist()] = True
    window = Window(line * ~dead, dead, dead)
    bridge(Grids(CELLS), window, 3.2)
    assert torch.equal(window.charge[~dead], line[~dead])
    drawn, true = window.charge[dead] > 0, line[dead] > 0
    assert (drawn & true).sum() > 0.85 * (drawn | true).sum() and window.charge.max() == 1000


def test_the_bits_depend_on_no_thread_count_layout_or_negative_value(frame, monkeypatch):
    monkeypatch.setattr("wirelap.imaging.imager.WINDOW", 7)
    expected, threads = IMAGER(frame), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert same(IMAGER(frame), expected)
    finally:
        torch.set_num_threads(threads)
    signed = np.where(frame.data > 0, frame.data, -np.random.default_rng(0).random(ROWS)[:, None])
    assert same(IMAGER(replace(frame, data=np.asfortranarray(signed))), expected)
    assert same(IMAGER(frame.on_rows(CELLS.channel_ids[::-1])), expected)
    assert same(pickle.loads(pickle.dumps(IMAGER))(frame), expected) and not IMAGER.state_dict()


def near(a, b):
    return benchmark.score(a, b.points.cpu().numpy(), b.electrons.cpu().numpy())


def test_the_primitives_of_a_gpu_give_the_same_image(frame, monkeypatch):
    expected = IMAGER(frame)
    if torch.cuda.is_available():
        imager = wl.Imager(CELLS).cuda()
    else:
        imager = IMAGER
        monkeypatch.setattr("wirelap.projection.backends.solving._ON_CPU", solving.__name__)
    image = imager(frame)
    assert near(expected, image) < 0.1 and same(imager(frame), image)
    assert not torch.equal(image.electrons.cpu(), expected.electrons)


def test_windows_leave_no_seam(frame, monkeypatch):
    whole = IMAGER(frame)
    monkeypatch.setattr("wirelap.imaging.imager.WINDOW", 5)
    parts = IMAGER(frame)
    assert near(whole, parts) < 2
    torch.testing.assert_close(parts.measured, whole.measured, rtol=1e-5, atol=0)


def test_a_rebinned_frame_and_another_row_order_give_the_same_image(frame):
    expected = IMAGER(frame)
    again = wl.Imager(CELLS, rebin=2)(frame.rebinned(2))
    assert near(expected, again) < 10 and torch.allclose(
        again.measured, expected.measured, rtol=1e-2
    )
    shuffled = CELLS.with_rows(np.random.default_rng(0).permutation(CELLS.channel_ids))
    assert near(expected, wl.Imager(shuffled)(frame)) < 0.1


@pytest.mark.parametrize("data", [torch.zeros(ROWS, 50), -torch.ones(ROWS, 9), torch.ones(ROWS, 0)])
def test_an_empty_frame_gives_an_empty_image(data):
    image = IMAGER(data)
    assert image.points.shape == (0, 3) and len(image.active) == len(image) == 0
    assert image.residual.shape == (ROWS, -(-data.shape[1] // 4)) and not image.residual.any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_value_that_is_no_charge_is_refused_by_its_place(value):
    data = torch.zeros(ROWS, 100)
    data[17, 41] = value
    with pytest.raises(wl.InputError, match=r"channel 17 holds .* near tick 40; .*NaN"):
        IMAGER(data)


def test_noise_is_refused_unless_a_threshold_removes_it():
    noise = torch.randn(ROWS, 100, generator=torch.Generator().manual_seed(0)) * 300
    smooth = Simulator(CELLS, SimulationConfig(tracks=0)).event(0, "tight_lf")
    for imager, frame in ((IMAGER, noise), (IMAGER, smooth), (wl.Imager(CELLS, rebin=1), noise)):
        with pytest.raises(wl.InputError, match="mostly noise"):
            imager(frame)
    assert len(wl.Imager(CELLS, threshold=1500)(noise)) == 0


def test_a_frame_too_busy_for_memory_is_refused(frame, monkeypatch):
    monkeypatch.setattr("wirelap.memory.available_memory", lambda: 1e6)
    monkeypatch.setattr("wirelap.memory._SMALL", 0)
    with pytest.raises(wl.InputError, match=r"too busy.* pairs.*memory"):
        IMAGER(frame)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.Imager("toy"), "must be a CellMap"),
        (lambda: wl.Imager(CELLS, rebin=0), "rebin must be"),
        (lambda: wl.Imager(CELLS, drift_speed=0), "drift_speed must be above"),
        (lambda: wl.Imager(CELLS, t0=np.nan), "t0 must be a finite"),
        (lambda: IMAGER(torch.zeros(40, ROWS)), r"\(252 channels, ticks\)"),
        (lambda: IMAGER(torch.zeros(ROWS, 4, dtype=torch.bool)), "must hold electrons"),
        (lambda: IMAGER(torch.zeros(ROWS, 4, dtype=torch.cfloat)), "must hold electrons"),
        (lambda: IMAGER(replace(EMPTY, data=np.ones((ROWS, 99)))), r"`dead`.*\(252, 99\)"),
        (lambda: IMAGER(replace(EMPTY, tick=0)), "`tick` be above 0"),
        (lambda: IMAGER("frames.h5"), "must be a Frame or an array"),
        (lambda: IMAGER(Simulator(CELLS, SimulationConfig(ticks=8)).event()), "give one"),
        (lambda: IMAGER(wl.Frame(0, *np.zeros((1, 1, 4)), [999], np.zeros((1, 4), bool))), "none"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.long
@pytest.mark.parametrize("name", ["sbnd", "icarus", "protodune-vd"])
def test_curved_tracks_and_specks_survive_on_other_detectors(name):
    cells = wl.build(name)
    imager = wl.Imager(cells)
    for kind, most in (("curved", 15), ("specks", 25)):
        frame, *deposits = imaging_events.event(cells, kind, 100)
        assert benchmark.score(imager(frame), *deposits) < most


@pytest.mark.long
def test_wire_cells_events_have_a_fraction_of_its_misplaced_charge(real_file):
    real_file("truth/nu0-frames.tar.bz2")
    cells = benchmark.truth_map()
    imager = wl.Imager(cells, drift_speed=benchmark.DRIFT_SPEED, t0=benchmark.T0)
    for name, peer in benchmark.WIRE_CELL.items():
        frame, *deposits = benchmark.truth_event(name, cells)
        fraction = {"sparse": 2 / 3, "nu": 1 / 3, "cosmic": 1 / 2}[name[:-1]]
        assert benchmark.score(imager(frame), *deposits) < fraction * peer
    assert imager(benchmark.read(benchmark.REAL, cells)).explained[2] > 0.97
