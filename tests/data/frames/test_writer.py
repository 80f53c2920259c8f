import io
import resource
import tarfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

import wirelap as wl
from wirelap.data import write_frames

TAGS = ("mp2_roi", "mp3_roi")
pytestmark = pytest.mark.filterwarnings("ignore:.*Wire-Cell cannot read")


def frame(ident=3, ticks=5, first_tick=40):
    random = np.random.default_rng(ident)
    data = random.random((2, 5, ticks), np.float32)
    dead = random.random((5, ticks)) < 0.4
    return wl.Frame(ident, data, np.array([9, 2, 3, 7, 4]), dead, -250.0, 512.0, first_tick, TAGS)


@pytest.mark.parametrize(
    "suffix", [".h5", ".hdf5", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".npz"]
)
def test_what_is_written_reads_back(suffix, tmp_path):
    frames = [frame(3), frame(4, ticks=300), frame(5, ticks=0, first_tick=0)]
    write_frames(tmp_path / f"out{suffix}", iter(frames))
    read = wl.read_frames(tmp_path / f"out{suffix}", TAGS, frames[0].channel_ids)
    for old, new in zip(frames, read, strict=True):
        np.testing.assert_equal(vars(new), vars(old))


def test_an_archive_is_as_wire_cell_reads_it(tmp_path):
    write_frames(tmp_path / "out.tar", [frame(3), frame(4)])
    content = (tmp_path / "out.tar").read_bytes()
    dtypes = {"frame": "<f4", "channels": "<i4", "tickinfo": "<f8", "chanmask": "<i4"}
    idents = []
    with tarfile.open(tmp_path / "out.tar") as archive:
        for member in archive:
            assert member.offset_data == member.offset + 512, "Wire-Cell knows no extended headers"
            array = np.load(io.BytesIO(content[member.offset_data :]))
            assert array.dtype.str == dtypes[member.name.split("_")[0]]
            idents.append(member.name.split("_")[-1])
    assert idents == ["3.npy"] * 7 + ["4.npy"] * 7


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])
def test_a_large_archive_can_be_read_as_a_stream(codec, tmp_path):
    written = frame(ticks=100_000)
    written.data[..., 10:] = 0
    write_frames(path := tmp_path / f"out.tar.{codec}", [written])
    with tarfile.open(path, "r|*") as archive:
        assert (
            sum(len(archive.extractfile(member).read()) for member in archive) > written.data.nbytes
        )


def test_hdf5_is_in_wire_cells_layout(tmp_path):
    written = frame(ticks=600)
    written.data[..., 200:550] = 0
    write_frames(tmp_path / "out.h5", [written])
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["3/frame_mp3_roi"], written.data[1])
        assert file["3/channels_mp3_roi"][:].tolist() == [9, 2, 3, 7, 4]
        assert file["3/tickinfo_mp3_roi"][:].tolist() == [-250, 512, 40]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ident": 3}, "same ident"),
        ({"ident": 4.0}, "ident must be an integer"),
        ({"ident": "run4"}, "ident must be an integer"),
        ({"tick": 0}, "tick length above 0"),
        ({"first_tick": 0.5}, "whole numbers"),
        ({"tags": ("gauss",)}, "for 1 tags"),
        ({"tags": ("a", "a")}, "unique"),
        ({"tags": ("a", "../b")}, "tag '../b'"),
        ({"channel_ids": np.arange(5) + 2**31}, "int32"),
    ],
)
def test_a_failed_write_leaves_the_old_file(change, message, tmp_path):
    path = tmp_path / "out.tar"
    path.write_text("old")
    with pytest.raises(wl.InputError, match=f"out.tar: event .*{message}"):
        write_frames(path, [frame(3), replace(frame(4), **change)])
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_an_unknown_suffix_lists_the_known(tmp_path):
    with pytest.raises(wl.InputError, match=r"out\.root.*\.tar\.bz2"):
        write_frames(tmp_path / "out.root", [frame()])


def test_xz_is_written_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"Wire-Cell cannot read \.tar\.xz"):
        write_frames(tmp_path / "out.tar.xz", frame())


@pytest.mark.parametrize("suffix", [".h5", ".tar.gz", ".zip"])
def test_consecutive_frames_with_other_tags_are_one_event(suffix, tmp_path):
    one = replace(frame(), tags=("a0", "b0"))
    two = replace(frame(4), ident=3, tags=("a1", "b1"), channel_ids=one.channel_ids + 10)
    write_frames(path := tmp_path / f"out{suffix}", [one, two])
    (read,) = wl.read_frames(path, ["a", "b"], np.r_[one.channel_ids, two.channel_ids])
    np.testing.assert_array_equal(read.data, np.concatenate([one.data, two.data], axis=1))
    np.testing.assert_array_equal(read.dead, np.vstack([one.dead, two.dead]))
    with pytest.raises(wl.InputError, match="same ident"):
        write_frames(path, [one, frame(4), two])


@pytest.mark.parametrize("suffix", [".h5", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip"])
def test_a_disk_with_no_room_names_the_file_and_keeps_the_old(suffix, tmp_path):
    (path := tmp_path / f"out{suffix}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*out{suffix}"):
            write_frames(path, [frame(ident, ticks=1000) for ident in range(3)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
