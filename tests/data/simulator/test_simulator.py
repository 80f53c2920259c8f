import io
import math
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.data.simulator.deposits import DepositFile

CELLS = wl.build("toy")
QUIET = {"noise": (0.0, 0.0, 0.0), "dead_fraction": 0.0}


def at(face, depth, y=3.0, z=7.0):
    """A point `depth` mm into a face's drift volume, beside the middle of the face."""
    layout = CELLS.layout[face]
    return [layout.depths[2] + layout.side * depth, *(layout.region.mean(axis=0) + [y, z])]  # noqa: RUF005


def from_file(folder, times, electrons, points, **settings):
    rows = np.zeros((len(points), 7))
    rows[:, 0], rows[:, 1], rows[:, 2:5] = np.multiply(times, 1000), -electrons, points
    np.savez(folder / "depos.npz", depo_data_0=rows)
    return Simulator(CELLS, SimulationConfig(deposits=folder / "depos.npz", **QUIET | settings))


@pytest.mark.parametrize("face", [0, 1])
def test_a_deposit_drifts_diffuses_and_decays(tmp_path, face):
    truth = from_file(tmp_path, -1900, 1e5, [at(face, 3200)]).event(0, "deposplat").data
    drift = 3200 / 1.6
    for plane, row in enumerate(CELLS.rows_at(face, [at(face, 0)])[:, 0]):
        charge = truth * (CELLS.planes == plane)[:, None]
        assert charge.sum() == pytest.approx(1e5 * math.exp(-drift / 1e4), rel=1e-4)
        assert charge.sum(axis=1).argmax() == row
        times, shares = (np.arange(512) + 0.5) * 0.5, charge.sum(axis=0) / charge.sum()
        assert shares @ times == pytest.approx(100, abs=0.01)
        variance = 2 * 4e-4 * drift / 1.6**2 + 0.5**2 / 12
        assert shares @ (times - 100) ** 2 == pytest.approx(variance, rel=0.01)
    strips, sigma = CELLS.layout[face].planes[2], math.sqrt(2 * 8.8e-4 * drift)
    z = (strips.edges - at(face, 0)[2]) / sigma / math.sqrt(2)
    on_wires = truth[CELLS.wire_rows(face, 2)].sum(axis=1)
    expected = np.diff([math.erf(x) / 2 for x in z])
    np.testing.assert_allclose(on_wires / on_wires.sum(), expected, atol=1e-3)


def test_induction_is_bipolar_and_collection_unipolar(tmp_path):
    raw, loose, _, truth, _ = from_file(tmp_path, 100, 1e5, [at(0, 1)]).event(0).data
    u, _, w = (raw[CELLS.planes == plane].sum(axis=0) for plane in range(3))
    assert abs(u.sum()) < 1e-3 * abs(u).sum()
    assert u.argmax() < u.argmin()
    assert w.min() > -1e-3 * w.max()
    assert 0.75e5 < w.max() < 1e5
    for plane in range(3):
        pulse, true = (d[CELLS.planes == plane].sum(axis=0) for d in (loose, truth))
        assert pulse.argmax() == true.argmax()
        assert pulse[190:213].sum() == pytest.approx(1e5, rel=0.06)


def test_a_track_along_the_drift_cancels_on_induction_planes(tmp_path):
    points = [at(0, depth) for depth in np.arange(1, 300, 0.1)]
    raw = from_file(tmp_path, 20, 500, points).event(0, "raw").data[:, 150:300]
    assert abs(raw[CELLS.planes < 2]).max() < 0.01 * raw[CELLS.planes == 2].max()


def test_noise_has_the_stated_charge():
    raw = Simulator(CELLS, SimulationConfig(tracks=0, dead_fraction=0, ticks=2000)).event(0, "raw")
    for plane, enc in enumerate((650, 650, 550)):
        assert raw.data[CELLS.planes == plane].std() == pytest.approx(enc, rel=0.02)


def test_dead_channels_are_silent_but_keep_their_truth():
    cells = wl.build(wl.DetectorConfig(extends="toy", dead_channels=(5,)))
    event = Simulator(cells, SimulationConfig(dead_fraction=0.3, tracks=20)).event(0)
    dead = event.dead[:, 0]
    assert dead[5] and 0.2 < dead.mean() < 0.4
    assert not event.data[:3, dead].any()
    assert event.data[3, dead].any() and event.data[0, ~dead].any(axis=1).all()


@given(st.integers(0, 2**31 - 1), st.integers(1, 300))
def test_an_event_depends_on_its_ident_alone(ident, ticks):
    simulator = Simulator(CELLS, SimulationConfig(ticks=ticks))
    whole = simulator.event(ident)
    assert whole.data.shape == (6, 252, ticks) and np.isfinite(whole.data).all()
    assert not np.array_equal(simulator.event(ident + 1).data, whole.data)
    np.testing.assert_array_equal(simulator.event(ident, "tight_lf").data, whole.data[2])


def test_row_order_does_not_change_the_truth():
    order = np.random.default_rng(0).permutation(252)
    shuffled = Simulator(CELLS.with_rows(CELLS.channel_ids[order])).event(0, "deposplat")
    np.testing.assert_array_equal(shuffled.data, Simulator(CELLS).event(0, "deposplat").data[order])


def test_the_angle_tag_is_the_slope_in_the_picture():
    simulator = Simulator(CELLS, SimulationConfig(tracks=1, steep_fraction=0))
    checked = 0
    for ident in range(12):
        charge, weighted = simulator.event(ident, ["deposplat", "deposplat_angle"]).data
        rows = max(CELLS.groups[2:], key=lambda group: charge[group].sum())
        wire, tick = np.nonzero(charge[rows])
        spread = np.cov([wire * 5.0, tick * 0.8], aweights=charge[rows][wire, tick])
        sizes, axes = np.linalg.eigh(spread)
        if sizes[1] > 200 * sizes[0]:
            seen = np.degrees(np.arctan2(*abs(axes[::-1, 1])))
            assert weighted[rows].sum() / charge[rows].sum() == pytest.approx(seen, abs=0.5)
            checked += 1
    assert checked >= 4


def test_tracks_in_time_light_their_own_cells():
    simulator = Simulator(CELLS, SimulationConfig(in_time=True, tracks=6))
    deposits, truth = simulator.deposits(0), simulator.event(0, "deposplat").data
    checked = 0
    for number, face in enumerate(CELLS.layout):
        ticks = np.floor(face.side * (deposits.points[:, 0] - face.depths[2]) / 0.8).astype(int)
        rows = CELLS.rows_at(number, deposits.points)
        seen = (rows[0] >= 0) & (ticks >= 0) & (ticks < 512)
        assert (truth[rows[:, seen], ticks[seen]] > 100).all()
        checked += seen.sum()
    assert checked > 500


@pytest.mark.parametrize("count", [3, 4, 7])
@pytest.mark.parametrize("turned", [False, True])
def test_deposits_read_either_way_round_without_their_ancestors(tmp_path, count, turned):
    data = np.arange(count * 7.0).reshape(count, 7) * [1, -1, 1, 1, 1, 1, 1]
    info = np.zeros((count, 4), np.int32)
    info[:, 0], info[1, 2] = 10 + np.arange(count), 1
    arrays = {"depo_data_3": data, "depo_info_3": info}
    np.savez(tmp_path / "d.npz", **{k: v.T if turned else v for k, v in arrays.items()})
    file = DepositFile(tmp_path / "d.npz")
    deposits, kept = file.read(3), np.delete(data, 1, axis=0)
    assert file.sets == [3] and deposits.tracks.tolist() == [10, *range(12, 10 + count)]
    np.testing.assert_allclose(deposits.times, kept[:, 0] / 1000)
    np.testing.assert_array_equal(deposits.electrons, -kept[:, 1])
    np.testing.assert_array_equal(deposits.points, kept[:, 2:5])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"other": np.ones(3)}, "no array named depo_data"),
        ({"depo_data_0": np.ones((5, 6))}, r"depo_data_0 must be numbers of shape"),
        ({"depo_data_0": np.ones((7, 7))}, "orientation"),
        ({"depo_data_0": np.full((2, 7), np.nan)}, "NaN"),
        ({"depo_data_0": np.array([{}])}, "holds object"),
        ({"depo_data_0": np.full((2, 7), 1e6)}, "no deposit reaches this anode.*x 1000000"),
    ],
)
def test_bad_deposits_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(wl.InputError, match=rf"d\.npz: .*{cause}"):
        Simulator(CELLS, SimulationConfig(deposits=tmp_path / "d.npz"))


def test_damaged_deposits_read_or_are_refused(tmp_path):
    path, random = tmp_path / "d.npz", np.random.default_rng(0)
    np.savez_compressed(path, depo_data_0=np.ones((9, 7)), depo_info_0=np.zeros((9, 4), int))
    whole, refused = np.fromfile(path, np.uint8), 0
    for trial in range(400):
        damaged = whole[: None if trial % 10 else random.integers(len(whole))].copy()
        damaged[random.integers(len(whole)) :][:1] = random.integers(256)
        damaged.tofile(path)
        try:
            file = DepositFile(path)
            assert file.read(file.sets[0]).electrons.sum() == 9
        except wl.InputError as error:
            assert "d.npz" in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("header", [b"(900, 7,, ", b"(9000000000, 7)"])
def test_a_damaged_header_of_deposits_is_refused(tmp_path, header):
    path = tmp_path / "d.npz"
    np.savez(path, depo_data_0=np.ones((900, 7)))
    path.write_bytes(path.read_bytes().replace(b"(900, 7), }     ", header.ljust(15) + b"}"))
    with pytest.raises(wl.InputError, match=r"d\.npz: .*(damaged|limit)"):
        DepositFile(path).read(0)


def test_tracks_that_would_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr("wirelap.memory.available_memory", lambda: 1e8)
    with pytest.raises(wl.InputError, match="10,000 tracks needs"):
        Simulator(CELLS, SimulationConfig(tracks=10_000))


@pytest.mark.parametrize("ident", [-1, 0.5, "raw"])
def test_an_ident_counts_from_zero(ident):
    with pytest.raises(wl.InputError, match="ident must be an integer"):
        Simulator(CELLS).event(ident)


def test_held_out_events_share_no_deposits(tmp_path):
    config = SimulationConfig(deposits=tmp_path / "d.npz", placement="random")
    for count, expected in ((1, ([0], [])), (2, ([0], [1])), (10, ([*range(8)], [8, 9]))):
        np.savez(config.deposits, **{f"depo_data_{n}": np.ones((2, 7)) for n in range(count)})
        assert tuple(part.sets for part in Simulator(CELLS, config).split(0.2)) == expected


def write_tar(path, arrays):
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
        for name, array in arrays:
            np.save(stored := io.BytesIO(), array)
            member = tarfile.TarInfo(f"{name}.npy")
            member.size = stored.tell()
            archive.addfile(member, io.BytesIO(stored.getvalue()))


@pytest.mark.parametrize("name", ["d.tar", "d.tar.gz", "d.tar.bz2", "d.tar.xz"])
def test_deposits_in_a_tar_are_those_of_an_npz(tmp_path, name):
    random = np.random.default_rng(0)
    arrays = {f"depo_data_{n}": random.random((9, 7)) for n in (4, 0)}
    arrays["depo_info_4"] = random.integers(2, size=(9, 4))
    np.savez(tmp_path / "d.npz", **arrays)
    write_tar(tmp_path / name, [(f"./{key}", array) for key, array in arrays.items()])
    tar, npz = DepositFile(tmp_path / name), DepositFile(tmp_path / "d.npz")
    assert tar.sets == npz.sets == [0, 4]
    np.testing.assert_equal([tar.read(4), tar.read(0)], [npz.read(4), npz.read(0)])

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
    with pytest.raises(wl.InputError, match=r"d\.tar.*truncated"):
        DepositFile(tmp_path / name)
    write_tar(tmp_path / name, [("depo_data_0", np.ones((2, 7)))] * 2)
    with pytest.raises(wl.InputError, match="depo_data_0 occurs twice"):
        DepositFile(tmp_path / name)


@pytest.mark.parametrize("name", ["muon-depos.npz", "genie-depos.tar.bz2"])
def test_real_deposits_can_be_moved_into_view(real_file, name):
    config = SimulationConfig(deposits=real_file(f"depos/{name}"), placement="random")
    truth = Simulator(CELLS, config).event(0, "deposplat").data
    u, v, w = (truth[CELLS.planes == plane].sum() for plane in range(3))
    assert w > 1e5 and u == pytest.approx(w, rel=0.05) and v == pytest.approx(w, rel=0.05)


def test_simulating_needs_no_torch(tmp_path):
    code = (
        "import sys; from wirelap.app.main import app\n"
        "app(['simulate', '-o', sys.argv[1], '--events', '1'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.h5"], check=True)
    assert next(wl.read_frames(tmp_path / "a.h5", "raw")).data.shape == (252, 512)
