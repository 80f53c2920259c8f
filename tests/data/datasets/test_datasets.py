import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import wirelap as wl
from wirelap.configs.training import DataConfig, TrainingConfig
from wirelap.data import Frame, write_frames
from wirelap.data.datasets import Crops, FileEvents, SimulatedEvents, open_events
from wirelap.data.datasets.file_pairs import pair_files
from wirelap.data.datasets.samples import rebinned
from wirelap.data.simulator import SimulationConfig, Simulator

CELLS = wl.build("toy")
IDS = CELLS.channel_ids


def frame(ident, tags, value=1.0, ticks=range(8), ids=IDS, dead=(), **clock):
    data = np.broadcast_to(np.float32(value), (len(tags), len(ids), len(ticks)))
    mask = np.repeat(np.isin(ids, dead)[:, None], len(ticks), axis=1)
    return Frame(ident, data, ids, mask, first_tick=ticks.start, tags=tuple(tags), **clock)


@pytest.fixture
def opened(tmp_path):
    def open_files(files, maps=(CELLS,), **settings):
        for name, frames in files.items():
            write_frames(tmp_path / name, frames)
        paths = {
            key: [tmp_path / name for name in files if name.startswith(start)]
            for key, start in (("files", "rec"), ("truth_files", "tru"))
        }
        config = DataConfig(**{"inputs": ["a"], "truth": "t", "scale": 1.0} | paths | settings)
        return FileEvents.open(maps, config, tmp_path / "cache")

    return open_files


@given(st.integers(-20, 20), st.integers(0, 30), st.integers(1, 7), st.booleans())
def test_rebinning_averages_absolute_ticks(first, length, size, windowed):
    values = np.random.default_rng(0).random((1, 2, length), np.float32)
    config = DataConfig(rebin=size, ticks=(3, 17) if windowed else None)
    result = rebinned(frame(0, "a", values, range(first, first + length), IDS[:2]), config)
    expected = np.zeros_like(result.data)
    for column, tick in enumerate(range(first, first + length)):
        if not windowed or 3 <= tick < 17:
            expected[..., (tick - 3 * windowed) // size - result.first_tick] += values[..., column]
    np.testing.assert_allclose(result.data, expected / size, rtol=1e-5)


@pytest.mark.parametrize("suffix", [".h5", ".tar.gz", ".npz"])
def test_truth_is_paired_by_ident_channel_and_tick(opened, suffix):
    inputs = [frame(i, ["a0"], 10 * i, range(6, 24), dead=[9]) for i in (5, 2)]
    truth = [frame(i, ["t0"], 300, range(11, 15), IDS[[20 + i, 3]]) for i in (2, 5)]
    events = opened({f"rec{suffix}": inputs, f"tru{suffix}": truth}, scale=10.0)
    for ident, sample in zip((2, 5), events, strict=True):
        assert sample.name.endswith(f"rec{suffix}: event {ident}")
        assert sample.frame[0, 0].tolist() == [ident / 2, *[ident] * 4]
        # Ticks 12 to 14 average 225 in the bin from 12; tick 11 alone averages 75.
        assert np.argwhere(sample.signal[0]).tolist() == [[3, 2], [20 + ident, 2]]
        assert np.flatnonzero(~sample.live[0].all(axis=1)).tolist() == [9]
        assert not sample.frame[0, 9].any() and not sample.angle.size


@pytest.mark.parametrize("suffix", [".h5", ".tar"])
def test_simulated_events_are_the_same_from_a_file(tmp_path, suffix):
    simulator, path = Simulator(CELLS, SimulationConfig(ticks=90)), tmp_path / f"sim{suffix}"
    write_frames(path, map(simulator.event, range(2)))
    config = DataConfig(files=[path])
    stored = FileEvents.open([CELLS], config, tmp_path / "cache")
    for read, made in zip(stored, SimulatedEvents(simulator, config, range(2)), strict=True):
        live = made.live
        assert (read.live == live).all() and (read.signal == made.signal)[live].all()
        np.testing.assert_array_equal(read.frame, made.frame)
        np.testing.assert_array_equal(read.angle[live], made.angle[live])


def test_each_anode_gives_its_own_samples(opened):
    detector = wl.DetectorConfig(extends="toy", anodes=[{"ident": 0}, {"ident": 1}])
    maps = [wl.build(detector, anode) for anode in (0, 1)]
    both = np.r_[maps[0].channel_ids, maps[1].channel_ids]
    files = {
        "rec1.h5": [frame(0, ["a1", "t1"], 7, ids=maps[1].channel_ids)],
        "rec2.h5": [frame(1, "at", both[:, None], ids=both)],
    }
    events = opened(files, maps)
    assert [sample.frame[0, 1, 0] for sample in events] == [7, 1, 253]
    assert [len(part) for part in events.split()] == [1, 2]


def test_an_absent_tag_is_empty_and_counted(opened):
    files = {
        "rec1.h5": [frame(0, "abt", 200), frame(1, "at", 200), frame(2, "ab", 200)],
        "rec2.h5": [frame(3, "at", 200)],
        "rec3.h5": [frame(4, "t", 200)],
    }
    events = opened(files, inputs=["a", "b"])
    assert events.absent == {"a": 1, "b": 3, "t": 1}
    seen = [(*sample.frame[:, 0, 0], sample.signal.all()) for sample in events]
    assert seen == [(200, 200, 1), (200, 0, 1), (200, 200, 0), (200, 0, 1), (0, 0, 1)]


@pytest.mark.parametrize(
    ("inputs", "truth", "message"),
    [
        ([frame(4, "b")], [frame(4, "t")], r"rec.h5: no event .* tag 'a'; event 4 has 'b'"),
        ([frame(4, "a")], [frame(4, "x")], r"tru.h5: no event .* tag 't'; event 4 has 'x'"),
        ([frame(4, "a"), frame(6, "a")], [frame(4, "t")], r"rec.h5: event 6 is unpaired: .*tru"),
        ([frame(4, "a")], [frame(4, "t"), frame(6, "t")], r"tru.h5: event 6 is unpaired: .*rec"),
        ([frame(4, "a", np.nan)], [frame(4, "t")], r"rec.h5: event 4: tag 'a' holds NaN"),
        ([frame(4, "a")], [frame(4, "t", ids=IDS + 999)], r"tru.h5: no channel in common"),
        ([frame(4, "a")], [frame(4, "t", tick=400.0)], r"rec.h5: event 4: a tick is 500 ns"),
        ([frame(4, "a")], [frame(4, "t", time=2000.0)], r"event 4: .*truth_offset.*: 4 to follow"),
    ],
)
def test_faults_name_the_file_and_the_event(opened, inputs, truth, message):
    with pytest.raises(wl.InputError, match=message):
        opened({"rec.h5": inputs, "tru.h5": truth})


@pytest.mark.parametrize("ticks", [None, (0, 8)])
def test_the_truth_can_be_offset(opened, ticks):
    files = {"rec.h5": [frame(0, "a")], "tru.h5": [frame(0, "t", 200, range(4), time=2000.0)]}
    assert opened(files, truth_offset=4, ticks=ticks)[0].signal[0, 0].tolist() == [False, True]


@pytest.mark.parametrize("name", ["rec.h5", "rec.tar", "rec.tar.gz", "rec.npz"])
def test_the_cache_is_used_until_its_file_changes(opened, tmp_path, name):
    noise = np.random.default_rng(0).random((252, 8))
    config = opened({name: [frame(ident, "at", noise) for ident in range(3)]}).config
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    assert len(FileEvents.open([CELLS], config, tmp_path / "cache")) == 3
    assert stamps == {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(wl.InputError, match=f"{name}: .*truncated"):
        FileEvents.open([CELLS], config, tmp_path / "cache")


def test_files_pair_by_their_wildcards(tmp_path):
    folder = tmp_path / "set [1]"
    folder.mkdir()
    for name in ("rec-1.h5", "rec-10.h5", "1_tru.h5", "10_tru.h5"):
        (folder / name).touch()
    patterns = [folder / "rec-*.h5"] * 2, [folder / "*_tru.h5"] * 2
    names = [(a.name, b.name) for a, b in pair_files(*patterns)]
    assert names == [("rec-1.h5", "1_tru.h5"), ("rec-10.h5", "10_tru.h5")]
    (folder / "10_tru.h5").rename(folder / "11_tru.h5")
    with pytest.raises(wl.InputError, match=r"rec-10.h5 is unpaired"):
        pair_files(*patterns)
    with pytest.raises(wl.InputError, match=r"none\*: no such file"):
        pair_files([folder / "none*"], [])


def test_crops_take_each_event_in_turn_and_pad_short_ones(opened):
    lengths = (3, 10, 40)
    frames = [frame(n, "at", n * 100 + np.arange(n), range(n)) for n in lengths]
    crops = Crops(opened({"rec.h5": frames}, rebin=1, crop=5), seed=1)
    rows = np.array([crops[index].frame[0, 0] for index in range(30)])
    assert (np.sort(rows[:, 0].reshape(10, 3) // 100) == lengths).all()
    assert len(np.unique(rows[:, 0])) > 8
    short = crops[int(rows[:, 0].argmin())]
    assert short.frame[0, 0].tolist() == [300, 301, 302, 0, 0]
    assert short.live[0, 0].tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_workers_give_the_same_batches(opened, start):
    files = opened({"rec.h5": [frame(n, "at", n, range(4 * n + 4)) for n in range(4)]})
    simulated = SimulatedEvents(Simulator(CELLS), DataConfig(crop=9), range(100))
    for events in (files, simulated):
        alone, shared = (
            DataLoader(Crops(events), 2, sampler=range(8), **options)
            for options in ({}, {"num_workers": 2, "multiprocessing_context": start})
        )
        assert all(torch.equal(a.frame, b.frame) for a, b in zip(alone, shared, strict=True))


def test_held_out_events_are_never_trained_on(opened, tmp_path):
    training, held_out = open_events([CELLS], TrainingConfig(), tmp_path)
    assert not any(ident in training.idents for ident in held_out.idents)
    files = {f"rec{n}.h5": [frame(ident, "at") for ident in range(5)] for n in range(3)}
    training, held_out = opened(files, held_out=0.25).split()
    assert {sample.name[-1] for sample in training} == set("0123")
    assert [sample.name[-1] for sample in held_out] == ["4"] * 3


@pytest.mark.long
def test_real_frames_find_their_anode(real_file, tmp_path):
    path = real_file("frames/protodunehd-sp-frames-anode1.tar.bz2")
    maps = [wl.build("protodune-hd", anode) for anode in (3, 1)]
    config = DataConfig(files=[path], inputs=["wiener"], truth="gauss", rebin=10, ticks=(0, 6000))
    (sample,) = FileEvents.open(maps, config, tmp_path)
    gauss = next(wl.read_frames(path, "gauss", maps[1].channel_ids, (0, 6000))).data
    signal = gauss.reshape(2560, 600, 10).mean(axis=2) > 100
    assert signal.sum() > 10_000 and (sample.signal[0] != signal)[sample.live[0]].sum() < 3
