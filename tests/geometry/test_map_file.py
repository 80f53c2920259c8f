import pickle
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import wirelap as wl

STORED = Path(__file__).parent / "map_v1.h5"
ARRAYS = ["channel_ids", "planes", "dead", "cells_chans", "wires", "face", "centers", "areas"]


@pytest.fixture
def saved(tmp_path):
    wl.build("toy").save(tmp_path / "map.h5")
    return tmp_path / "map.h5"


@pytest.mark.parametrize("kept", [0.0, 0.5])
def test_round_trip(kept, tmp_path):
    config = wl.DetectorConfig(extends="toy", name="tøy", dead_channels=[5])
    cells = wl.build(config, cells="nearest").with_rows(np.arange(252)[::-1])
    cells = cells.select(np.random.default_rng(0).random(len(cells)) < kept)
    cells.save(tmp_path / "map.h5")
    back = wl.load(tmp_path / "map.h5")
    for name in [*ARRAYS, "drift"]:
        assert np.array_equal(getattr(back, name), getattr(cells, name))
    for name in ("faces", "fingerprint", "config", "source", "source_hash", "definition"):
        assert getattr(back, name) == getattr(cells, name)
    with h5py.File(tmp_path / "map.h5") as file:
        assert np.array_equal(file["cells_chans"], cells.cells_chans)
        assert np.array_equal(file["channel_ids"], cells.channel_ids)


def test_a_map_of_format_1_still_opens():
    cells = wl.load(STORED)
    assert (len(cells), cells.fingerprint) == (68, "655a8ff0c7046b00")
    assert cells.channel_ids[cells.dead].tolist() == [3]
    assert wl.build(cells.config).fingerprint == cells.fingerprint


def test_newer_format(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(wl.InputError, match=r"map\.h5: format_version 2 is newer"):
        wl.load(saved)


@pytest.mark.parametrize("name", ARRAYS)
def test_damaged_datasets(name, saved):
    with h5py.File(saved, "r+") as file:
        file[name][0] = 77
    with pytest.raises(wl.InputError, match=f"damaged map: {name} does not match"):
        wl.load(saved)
    with h5py.File(saved, "r+") as file:
        del file[name]
    with pytest.raises(wl.InputError, match=f"{name} is missing"):
        wl.load(saved)
    with h5py.File(saved, "r+") as file:
        file.create_dataset(name, (3, 2**40), "i4", chunks=(1, 1024))
    with pytest.raises(wl.InputError, match="does not fit"):
        wl.load(saved)


def test_files_that_are_no_map(saved):
    saved.write_bytes(saved.read_bytes()[:50_000])
    with pytest.raises(wl.InputError, match=r"damaged map.*truncated"):
        wl.load(saved)
    h5py.File(saved, "w").close()
    with pytest.raises(wl.InputError, match="no format_version"):
        wl.load(saved)
    saved.write_text("hello")
    with pytest.raises(wl.InputError, match="not HDF5"):
        wl.load(saved)
    with pytest.raises(FileNotFoundError, match="absent"):
        wl.load(saved.with_name("absent.h5"))


def test_a_killed_write_leaves_the_old_map(saved):
    old = saved.read_bytes()
    script = (
        "import os, sys, h5py, wirelap\n"
        "create = h5py.Group.create_dataset\n"
        "h5py.Group.create_dataset = lambda self, name, **options: (\n"
        "    os.kill(os.getpid(), 9) if name == 'areas' else create(self, name, **options))\n"
        "wirelap.build('iceberg').save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == old


def test_a_config_pickled_by_the_first_release_is_whole():
    config = wl.build("toy").config
    del config.__dict__["stacked"]
    assert pickle.loads(pickle.dumps(config)) == wl.build("toy").config
