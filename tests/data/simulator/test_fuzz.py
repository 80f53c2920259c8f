"""A damaged deposit file either simulates or is refused by name. Warnings are failures."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest

import wirelap as wl
from tests.fuzzing import PLANES, mutated, mutated_member, trials
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.data.simulator.deposits import DepositFile

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore::DeprecationWarning", "ignore:Reading `.npy`"
)
CELLS = wl.build(wl.DetectorConfig(height=60.0, width=40.0, wrapped=True, planes=PLANES))
DATA = np.random.default_rng(0).uniform(1, 5, (9, 7))
INFO = np.arange(36).reshape(9, 4) % 3  # six of the nine are ancestors
ARRAYS = {"depo_data_0": DATA, "depo_info_0": INFO, "depo_data_1": DATA.T, "depo_info_1": INFO.T}


def archive(kind):
    np.savez(zipped := io.BytesIO(), **ARRAYS)
    if kind.endswith("npz"):
        return zipped.getvalue()
    mode = "w:" + kind.partition("tar")[2].lstrip(".")
    with zipfile.ZipFile(zipped) as old, tarfile.open(None, mode, out := io.BytesIO()) as new:
        for info in old.infolist():
            member = tarfile.TarInfo(info.filename)
            member.size = info.file_size
            new.addfile(member, old.open(info))
    return out.getvalue()


def simulate(path):
    """The number of deposits in each set, if the events that they give are finite."""
    simulator = Simulator(CELLS, SimulationConfig(deposits=path, placement="random", ticks=16))
    for ident in range(len(simulator.sets)):
        assert np.isfinite(simulator.event(ident, ["gauss", "deposplat"]).data).all()
        assert np.isfinite(simulator.truth(ident).electrons).all()
    return [len(simulator.deposits(ident).times) for ident in range(len(simulator.sets))]


@trials(60, 2000)
@pytest.mark.parametrize("kind", ["npz", "tar.gz", "tar.bz2", "tar.xz"])
def test_an_archive_with_checksums_gives_what_was_written(kind, count, tmp_path):
    path, clean, refused = tmp_path / f"d.{kind}", archive(kind), 0
    kept = DATA[INFO[:, 2] == 0, 2:5]
    for seed in range(count):
        path.write_bytes(mutated(clean, np.random.default_rng(seed)) if seed else clean)
        try:
            file = DepositFile(path)
            found = [file.read(number).points for number in file.sets]
        except wl.InputError as error:
            assert seed and str(error).startswith(f"{path}: ")
            refused += 1
        else:
            np.testing.assert_equal(found, [kept, kept], f"seed {seed}")
    assert refused > count // 10


@trials(60, 2000)
@pytest.mark.parametrize("kind", ["tar", "inside.tar.gz", "inside.npz"])
def test_damage_that_no_checksum_finds(kind, count, tmp_path):
    path, clean = tmp_path / f"d.{kind}", archive("npz" if "npz" in kind else "tar")
    for seed in range(count):
        content = (mutated_member if "npz" in kind else mutated)(clean, np.random.default_rng(seed))
        path.write_bytes(gzip.compress(content) if "gz" in kind else content)
        try:
            # A tar that was cut between two members, and then compressed, is a sound file.
            assert len(simulate(path)) == 2 or "gz" in kind, f"seed {seed}"
        except wl.InputError as error:
            assert str(error).startswith(f"{path}: ")


def test_a_tar_that_ends_between_its_members_is_refused(tmp_path):
    for end in range(512, 5121, 512):
        (tmp_path / "d.tar").write_bytes(archive("tar")[:end])
        with pytest.raises(wl.InputError, match="truncated"):
            simulate(tmp_path / "d.tar")


@trials(60, 1500)
def test_odd_values_and_shapes(count, tmp_path):
    path, refused = tmp_path / "d.npz", 0
    values = [0, -1, 1e-300, 1e4, 1e9, 1e15, 1e18, 1e30, 1e308, -1e308, np.nan, np.inf]
    for seed in range(count):
        random = np.random.default_rng(seed)
        data, info = DATA.copy(), np.zeros((9, 4))
        victim = info if seed % 4 == 0 else data
        rows = slice(None) if seed % 2 else random.integers(9)
        victim[rows, random.integers(victim.shape[1])] = random.choice(values)
        if seed % 5 == 0:
            info = [info[:-1], info[:, :3], info.T, info[0], info[:0]][random.integers(5)]
        np.savez(path, depo_data_0=data, depo_info_0=info)
        try:
            simulate(path)
        except wl.InputError as error:
            assert str(error).startswith(f"{path}: ")
            refused += 1
        else:
            assert info.shape == (9, 4), f"seed {seed}: ancestors would go unmarked"
    assert 0 < refused < count
