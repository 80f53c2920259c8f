import bz2
import fcntl
import io
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from wirelap.data import list_frames
from wirelap.data.frames import archives
from wirelap.data.frames.alignment import UnknownRowsError
from wirelap.data.frames.reader import read_parts

ARCHIVES = [".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip", ".npz"]
VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def event(ident=7, tag="gauss1", frame=VALUES, channels=(10, 11, 14), first=0, tick=500.0):
    return {
        f"frame_{tag}_{ident}": np.asfortranarray(frame),
        f"channels_{tag}_{ident}": np.array(channels, np.int32),
        f"tickinfo_{tag}_{ident}": np.array([-250.0, tick, first]),
    }


def npy(array):
    if isinstance(array, bytes):
        return array
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def save(path, arrays):
    """Write arrays, named as in an archive, without wirelap's own writer."""
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                name, ident = name.rsplit("_", 1)
                file[f"{ident}/{name}"] = array
    elif path.suffix in (".zip", ".npz"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, array in arrays.items():
                archive.writestr(name + ".npy", npy(array))
    else:
        with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
            for name, array in arrays.items():
                info = tarfile.TarInfo(name + ".npy")
                info.size = len(npy(array))
                archive.addfile(info, io.BytesIO(npy(array)))
    return path


@pytest.fixture(params=[".tar", ".tar.gz", ".zip", ".h5"])
def path(request, tmp_path):
    return tmp_path / f"frames{request.param}"


@pytest.mark.parametrize("suffix", [*ARCHIVES, ".h5"])
def test_every_kind_of_file_gives_its_events(suffix, tmp_path):
    arrays = event(2, first=5) | event(2, "wiener1") | event(10, frame=VALUES.astype(">i2") * 2)
    path = save(tmp_path / f"frames{suffix}", arrays)
    first, second = wl.read_frames(path)
    assert (first.ident, first.time, first.tick, first.first_tick) == (2, -250, 500, 5)
    assert first.channel_ids.tolist() == [10, 11, 14]
    assert first.tick_times.tolist() == [2250, 2750, 3250, 3750]
    assert first.data.flags.c_contiguous and second.data.dtype == np.float32
    np.testing.assert_array_equal(first.data, VALUES)
    np.testing.assert_array_equal(second.data, 2 * VALUES)
    assert first.dead.shape == (3, 4) and not first.dead.any()
    assert list_frames(path) == {2: ["gauss1", "wiener1"], 10: ["gauss1"]}
    (alone,) = wl.read_frames(path, ident=10)
    np.testing.assert_array_equal(alone.data, second.data)
    with pytest.raises(wl.InputError, match="no event is 3"):
        list(wl.read_frames(path, ident=3))


@given(
    stored=st.lists(st.integers(0, 8), min_size=1, max_size=6),
    wanted=st.lists(st.integers(0, 8), unique=True),
    first=st.integers(-50, 50),
    window=st.tuples(st.integers(-60, 60), st.integers(0, 200)),
    layout=st.sampled_from([".npz", ".h5", ".old.h5"]),
)
def test_rows_match_by_id_and_columns_by_tick(
    stored, wanted, first, window, layout, tmp_path_factory
):
    wanted = list(dict.fromkeys([*wanted, stored[0]]))
    values = np.random.default_rng(0).integers(-9, 9, (len(stored), 150)).astype(np.float32)
    frame = values.T if layout == ".old.h5" else values
    path = tmp_path_factory.mktemp("frames") / f"frames{layout}"
    save(path, event(frame=frame, channels=stored, first=first))
    start, length = window
    expected = np.zeros((len(wanted), length))
    for (row, column), value in np.ndenumerate(values):
        if stored[row] in wanted and 0 <= first + column - start < length:
            expected[wanted.index(stored[row]), first + column - start] += value
    (read,) = wl.read_frames(path, "gauss", wanted, (start, start + length))
    assert read.first_tick == start
    np.testing.assert_array_equal(read.data, expected)


def test_a_list_of_tags_shares_one_window(path):
    save(path, event(first=10) | event(tag="loose_lf1", channels=(9, 10, 11), first=12))
    (frame,) = wl.read_frames(path, ["loose_lf", "gauss"])
    assert frame.first_tick == 10 and frame.data.shape == (2, 4, 6)
    np.testing.assert_array_equal(frame.data[0], np.pad(VALUES, [(0, 1), (2, 0)]))
    np.testing.assert_array_equal(frame.data[1], np.pad(VALUES, [(1, 0), (0, 2)]))
    assert next(wl.read_frames(path, ["gauss"])).data.shape == (1, 3, 4)


@pytest.mark.parametrize(
    ("stored", "asked"),
    [("", ""), ("*", "*"), ("mp2_roi12", "mp2_roi"), ("gauss1", "gauss1"), ("a_b_3", "a_b_3")],
)
def test_odd_tags(stored, asked, path):
    save(path, event(tag=stored) | event(tag="gauss10", frame=-VALUES))
    np.testing.assert_array_equal(next(wl.read_frames(path, asked)).data, VALUES)


def test_a_tag_joins_its_anodes_unless_they_share_channels(path):
    save(path, event(tag="gauss0", channels=(0, 1, 2)) | event(frame=-VALUES))
    np.testing.assert_array_equal(next(wl.read_frames(path)).data, np.vstack([VALUES, -VALUES]))
    save(path, event(tag="gauss0") | event())
    with pytest.raises(wl.InputError, match="'gauss0' or 'gauss1'"):
        list(wl.read_frames(path))


def test_an_event_with_no_traces_is_zero(path):
    save(path, event(1, "raw", tick=250.0) | event(2, channels=(1, 2, 3)) | event(3))
    frames = list(wl.read_frames(path, "gauss", [10, 11], (0, 4)))
    assert [(f.ident, f.data.shape, f.data.sum()) for f in frames] == [
        (1, (2, 4), 0),
        (2, (2, 4), 0),
        (3, (2, 4), 36),
    ]
    assert frames[0].tick == 250


def test_only_the_bad_mask_is_dead_and_its_ticks_are_absolute(path):
    masks = {
        "chanmask_bad_7": np.array([[11, 0, 101], [11, 103, 999], [5, 0, 999], [14, 0, 50]]),
        "chanmask_noisy_7": np.array([[10, 0, 999]]),
    }
    (frame,) = wl.read_frames(save(path, event(first=100) | masks), channel_ids=[14, 11, 10])
    assert frame.dead.tolist() == [[0, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("order", ["name", "tag"])
def test_members_need_not_be_grouped_by_event(order, path):
    arrays = {f"chanmask_bad_{i}": np.array([[10, 0, i]]) for i in (1, 2) if order == "name"}
    for tag, sign in ("gauss", 1), ("wiener", -1):
        arrays |= event(1, tag, sign * VALUES) | event(2, tag, sign * 2 * VALUES)
    save(path, dict(sorted(arrays.items())) if order == "name" else arrays)
    frames = list(wl.read_frames(path, ["gauss", "wiener"]))
    assert [frame.ident for frame in frames] == [1, 2]
    for frame in frames:
        np.testing.assert_array_equal(frame.data, frame.ident * np.stack([VALUES, -VALUES]))
        assert frame.dead.sum() == (frame.ident if order == "name" else 0)
    assert [frame.ident for frame in wl.read_frames(path, "gauss")] == [1, 2]


@pytest.mark.parametrize("between", [{}, event(3, "raw")])
def test_a_mask_that_comes_after_its_event_is_never_dropped_unseen(between, tmp_path):
    late = {"chanmask_bad_1": np.array([[10, 0, 4]])}
    path = save(tmp_path / "frames.tar.gz", event(1) | event(2) | between | late)
    with pytest.raises(wl.InputError, match=r"chanmask_bad_1\.npy lies apart"):
        list(wl.read_frames(path))
    assert next(wl.read_frames(path, ident=1)).dead.sum() == 4


def test_repacked_and_joined_archives(tmp_path):
    extras = {"._frame_gauss1_1": b"AppleDouble", "README": b"text"}
    one = save(tmp_path / "1.tar", {f"./run/{k}": v for k, v in (event(1) | extras).items()})
    two = save(tmp_path / "2.tar", event(2))
    (tmp_path / "joined").write_bytes(one.read_bytes() + two.read_bytes())
    assert [frame.ident for frame in wl.read_frames(tmp_path / "joined")] == [1, 2]
    (tmp_path / "twice").write_bytes(two.read_bytes() * 2)
    with pytest.raises(wl.InputError, match=r"frame_gauss1_2\.npy occurs twice"):
        list(wl.read_frames(tmp_path / "twice"))


def test_a_square_hdf5_frame_needs_its_orientation(tmp_path):
    path = save(tmp_path / "frames.h5", event(frame=VALUES[:, :3]))
    with pytest.raises(wl.InputError, match="--orientation"):
        list(wl.read_frames(path))
    (frame,) = wl.read_frames(path, orientation="ticks-channels")
    np.testing.assert_array_equal(frame.data, VALUES[:, :3].T)
    (frame,) = wl.read_frames(save(tmp_path / "frames.tar", event(frame=VALUES[:, :3])))
    np.testing.assert_array_equal(frame.data, VALUES[:, :3])


def test_a_file_without_channels_needs_its_row_order(path):
    save(path, {k: v for k, v in event().items() if not k.startswith("channels")})
    with pytest.raises(wl.InputError, match="--rows"):
        list(wl.read_frames(path, channel_ids=[1, 2, 3]))
    (frame,) = wl.read_frames(path, channel_ids=[1, 2, 3], rows=[3, 2, 1])
    np.testing.assert_array_equal(frame.data, VALUES[::-1])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (event(tag="wiener1"), {"tag": "gaus"}, "no tag 'gaus'.*'gauss1', 'wiener1'"),
        ({}, {"channel_ids": range(5)}, "10 to 14, and the map 0 to 4"),
        ({}, {"orientation": "ticks-channels"}, "orientation is not ticks-channels"),
        ({}, {"ticks": (0, 2**31)}, "limit for one array is 8 GiB"),
        (event(tag="raw", first=2**31), {"tag": ["gauss", "raw"]}, "limit for one array"),
        (event(tag="raw", tick=250), {"tag": ["gauss", "raw"]}, "tick length"),
        (event(channels=(10, 11)), {}, r"event 7: frame_gauss1 has shape \(3, 4\), for 2 channels"),
        (event(frame=VALUES[:, 0]), {}, "has shape"),
        (event(frame=VALUES * 1j), {}, "not real numbers"),
        (event(tick=0), {}, "tickinfo_gauss1 must be"),
        (event(first=np.nan), {}, "tickinfo_gauss1 must be"),
        (event(first=0.5), {}, "whole numbers"),
        ({"channels_gauss1_7": np.array([1, 2.5, 3])}, {}, "whole numbers"),
        ({"chanmask_bad_7": np.ones((2, 2), int)}, {}, r"shape \(n, 3\)"),
    ],
)
def test_bad_files_are_refused_by_name_and_cause(change, options, message, path):
    save(path, event() | change)
    with pytest.raises(wl.InputError, match=f"{path.name}: .*{message}"):
        list(wl.read_frames(path, **options))


@pytest.mark.parametrize(
    "options",
    [{"tag": []}, {"ticks": (5, 1)}, {"ticks": 5}, {"channel_ids": [1, 1]}, {"orientation": "up"}],
)
def test_bad_arguments_are_refused_at_the_call(options):
    with pytest.raises(wl.InputError, match=next(iter(options))):
        wl.read_frames("frames.tar", **options)


def test_missing_empty_and_foreign_files(path):
    with pytest.raises(wl.InputError, match="No such file"):
        list(wl.read_frames(path))
    for content in b"", b"text", bz2.compress(b'{"Store": {}}' * 99):
        path.write_bytes(content)
        with pytest.raises(wl.InputError, match="not a tar, zip, npz or HDF5 file"):
            list(wl.read_frames(path))
    with pytest.raises(wl.InputError, match="holds no frames"):
        list(wl.read_frames(save(path, {"depo_data_0": VALUES})))


def test_a_tar_cut_between_events_is_refused(tmp_path):
    path = save(tmp_path / "frames.tar", event(1) | event(2))
    path.write_bytes(path.read_bytes()[: 6 * 512])
    with pytest.raises(wl.InputError, match="truncated"):
        list(wl.read_frames(path))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.xz", ".tar.zst", ".zip"])
def test_a_truncated_archive_names_the_event(suffix, tmp_path):
    noise = np.random.default_rng(0).random((3, 40_000), np.float32)
    path = save(tmp_path / f"frames{suffix}", event(1) | event(2, frame=noise))
    path.write_bytes(path.read_bytes()[:-50_000])
    with pytest.raises(wl.InputError, match=r"event 2\b.*truncated|truncated.*event 2\b"):
        list(wl.read_frames(path))


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_damage_names_the_event(suffix, tmp_path):
    noise = np.random.default_rng(0).random((3, 9000), np.float32)
    path = save(tmp_path / f"frames{suffix}", event(1) | event(2, frame=noise))
    if suffix == ".h5":
        with h5py.File(save(path, event(1) | event(2)), "a") as file:
            del file["2/frame_gauss1"]
            file.create_dataset("2/frame_gauss1", data=noise, compression="gzip")
    content = bytearray(path.read_bytes())
    content[-50_000] ^= 255
    path.write_bytes(content)
    with pytest.raises(wl.InputError, match="event 2: it is damaged"):
        list(wl.read_frames(path))


def test_nothing_is_unpickled(tmp_path):
    path = save(tmp_path / "frames.npz", event(frame=VALUES.astype(object)))
    with pytest.raises(wl.InputError, match="holds object"):
        list(wl.read_frames(path))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("ticks", "message"), [(2**30, "limit.*8 GiB"), (2**28, "damaged")])
def test_a_huge_array_is_refused_before_its_memory_is_taken(ticks, message, path):
    if path.suffix == ".h5":
        with h5py.File(save(path, event()), "a") as file:
            del file["7/frame_gauss1"]
            file.create_dataset("7/frame_gauss1", (3, 2**30), "f4", chunks=True)
        message = "limit.*8 GiB"
    else:
        header = io.BytesIO()
        fields = {"descr": "<f4", "fortran_order": False, "shape": (3, ticks)}
        np.lib.format.write_array_header_1_0(header, fields)
        save(path, event() | {"frame_gauss1_7": header.getvalue()})

    def read():
        with pytest.raises(wl.InputError, match=message):
            list(wl.read_frames(path))

    assert peak_bytes(read) < 2**22


def test_memory_does_not_grow_with_the_events(path):
    big = np.ones((3, 2**17), np.float32)
    save(path, {k: v for ident in range(12) for k, v in event(ident, frame=big).items()})
    assert peak_bytes(lambda: all(f.data.all() for f in wl.read_frames(path))) < 6 * big.nbytes


@pytest.mark.parametrize("one_tag", [False, True])
def test_a_detector_is_read_part_by_part(one_tag, path):
    arrays = event(tag="gauss1", channels=(10, 11, 14)) | event(7, "gauss0", -VALUES, (0, 1, 2))
    if one_tag:
        arrays = event(frame=np.vstack([VALUES, -VALUES]), channels=(10, 11, 14, 0, 1, 2))
    save(path, arrays | {"chanmask_bad_7": np.array([[1, 0, 4]])} | event(8, "raw"))
    *found, (_, empty) = read_parts(path, "gauss", [[0, 1, 2], [5, 6], [10, 11, 12]])
    frames = dict(found)
    assert sorted(frames) == [0, 2] and (empty.ident, empty.data.size) == (8, 0)
    np.testing.assert_array_equal(frames[0].data, -VALUES)
    np.testing.assert_array_equal(frames[2].data, VALUES * [[1], [1], [0]])
    assert (frames[0].dead.sum(), frames[2].dead.sum()) == (4, 0)
    assert (frames[0].absent, frames[2].absent) == ((), (12,))


@pytest.mark.parametrize("one_tag", [False, True])
def test_memory_does_not_grow_with_the_anodes(one_tag, tmp_path, monkeypatch):
    big, ids = np.ones((3, 2**16), np.float32), np.arange(72).reshape(-1, 3)
    monkeypatch.setattr(archives, "_HELD_BYTES", big.nbytes)
    if one_tag:
        path = save(tmp_path / "a.h5", event(frame=np.tile(big, (24, 1)), channels=ids.ravel()))
    else:
        anodes = (event(7, f"gauss{n}", big * n, own) for n, own in enumerate(ids))
        path = save(tmp_path / "a.tar.gz", {k: v for anode in anodes for k, v in anode.items()})
    means = []
    peak = peak_bytes(
        lambda: means.extend(f.data.mean() for _, f in read_parts(path, "gauss", list(ids)))
    )
    assert means == ([1] * 24 if one_tag else list(range(24))) and peak < 9 * big.nbytes


def test_a_window_may_be_required_to_reach_some_event(path):
    save(path, event(1) | event(2, first=100))
    frames = wl.read_frames(path, ticks=(103, 200), require_ticks=True)
    assert [frame.data.sum() for frame in frames] == [0, VALUES[:, 3].sum()]
    with pytest.raises(wl.InputError, match=r"ticks 104 to 200 .* which have ticks 0 to 104"):
        next(wl.read_frames(path, ticks=(104, 200), require_ticks=True))
    with pytest.raises(wl.InputError, match=r"which have ticks 0 to 4$"):
        next(wl.read_frames(path, ticks=(103, 200), ident=1, require_ticks=True))
    assert not next(wl.read_frames(path, ticks=(104, 200))).data.any()


def test_a_bare_array_starts_at_tick_0(tmp_path):
    path = save(tmp_path / "plane.h5", {"frame_gauss_7": VALUES})
    with pytest.raises(UnknownRowsError):
        next(wl.read_frames(path))
    (frame,) = wl.read_frames(path, rows=[1, 2, 3])
    assert (frame.time, frame.tick, frame.first_tick, frame.data.sum()) == (0, 500, 0, 78)


def test_a_locked_file_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    with save(tmp_path / "frames.h5", event()).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(wl.InputError, match=r"frames\.h5: HDF5 cannot lock"):
            next(wl.read_frames(held.name))


def test_reading_does_not_import_torch(tmp_path):
    path = save(tmp_path / "frames.tar", event())
    code = (
        "import sys, wirelap as w; list(w.read_frames(sys.argv[1])); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"


def test_real_frames(real_file):
    (frame,) = wl.read_frames(real_file("frames/protodunehd-sp-frames-anode1.tar.bz2"))
    assert frame.data.shape == (2560, 5999) and (frame.data > 0).sum() == 325_035
    assert frame.channel_ids.tolist() == list(range(2560, 5120))
    assert frame.dead[2577 - 2560].all()
    (frame,) = wl.read_frames(real_file("frames/protodunevd-sp-frames-anode0.tar.bz2"), "wiener")
    assert frame.data.shape == (1536, 6400)
