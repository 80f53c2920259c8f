"""A training set of one file a plane gives the right samples, or is refused by name."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import wirelap as wl
from tests.fuzzing import PLANES, mutated, trials
from wirelap.configs.training import DataConfig
from wirelap.data.datasets import FileEvents

CELLS = wl.build(wl.DetectorConfig(height=60.0, width=40.0, wrapped=True, planes=PLANES))
ON = [CELLS.planes == plane for plane in range(3)]
DATA = np.random.default_rng(0).uniform(0, 200, (2, len(CELLS.planes), 6)).astype(np.float32)
FRAME = wl.Frame(0, DATA, CELLS.channel_ids, DATA[0] < 0, tags=("a", "t"))


def write(path, plane, **changes):
    """An .h5 file has bare arrays, as the published sets do."""
    frame = replace(FRAME.on_rows(CELLS.channel_ids[ON[plane]]), **changes)
    if path.suffix != ".h5":
        return wl.write_frames(path, [frame, replace(frame, ident=1)])
    with h5py.File(path, "w") as file:
        for ident in range(2):
            for tag, layer in zip(frame.tags, frame.data, strict=True):
                file[f"{ident}/frame_{tag}"] = layer


def samples(folder, suffix):
    files = [folder / f"rec-{{plane}}{suffix}"]
    config = DataConfig(files=files, inputs="a", truth="t", rebin=1, scale=1.0, rows="map")
    return list(FileEvents.open([CELLS], config, folder / "cache"))


def assert_right(found, seed=0):
    wanted = [(DATA[:1], DATA[1:] > 100)] * 2
    np.testing.assert_equal([sample[:2] for sample in found], wanted, f"seed {seed}")


def write_set(folder, suffix):
    paths = [folder / f"rec-{plane}{suffix}" for plane in range(3)]
    for plane, path in enumerate(paths):
        write(path, plane)
    assert_right(samples(folder, suffix))
    return paths


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Reading `.npy`")
@trials(25, 800)
@pytest.mark.parametrize("suffix", [".h5", ".tar.gz", ".npz"])
def test_one_damaged_file(suffix, count, tmp_path):
    paths, refused = write_set(tmp_path, suffix), 0
    for seed in range(count):
        clean = (path := paths[seed % 3]).read_bytes()
        path.write_bytes(mutated(clean, np.random.default_rng(seed)))
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        try:
            found = samples(tmp_path, suffix)
        except wl.InputError as error:
            assert str(error).startswith(f"{tmp_path}/rec-"), f"seed {seed}"
            refused += 1
        else:
            assert [sample.frame.shape[:2] for sample in found] == [(1, len(ON[0]))] * 2
            if suffix != ".h5":  # HDF5 has no checksum over values.
                assert_right(found, seed)
        path.write_bytes(clean)
    assert refused > count // 10


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tick": 250.0}, "250 ns"),
        ({"time": 8000.0}, "8000 ns"),
        ({"first_tick": 2**31 - 100}, "needs"),
        ({"channel_ids": CELLS.channel_ids[ON[0]][: ON[1].sum()]}, "channel 0"),
    ],
)
def test_planes_that_do_not_go_together_are_refused(changes, cause, tmp_path):
    write(write_set(tmp_path, ".npz")[1], 1, **changes)
    with pytest.raises(wl.InputError, match=rf"rec-.*event 0.*{cause}"):
        samples(tmp_path, ".npz")


@trials(12, 300)
def test_a_cache_that_is_cut_short_or_wiped_is_made_again(count, tmp_path):
    write_set(tmp_path, ".h5")
    for seed in range(count):
        random = np.random.default_rng(seed)
        content = (path := sorted((tmp_path / "cache").iterdir())[seed % 2]).read_bytes()
        end = random.integers(len(content))
        damaged = [content[:end], bytes(len(content)), content.replace(b'"stamp"', b'"st"amp')]
        path.write_bytes(damaged[seed % 3])
        assert_right(samples(tmp_path, ".h5"), seed)
