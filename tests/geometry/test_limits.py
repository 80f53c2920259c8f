"""Input past a limit is refused by name, in a process with little memory and time."""

import bz2
import subprocess
import sys

import pytest

import wirelap as wl
from wirelap.geometry.sources import wires_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")
CAPPED = """
import os, resource
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (800 << 20, 800 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from wirelap.app.main import main
main()
"""


def refusal(path):
    command = [sys.executable, "-c", CAPPED, "build", path, "-o", path.with_name("map.h5")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ("height = 6e4\nwidth = 6e4", "500M cells"),
        ("height = 1e9\nwidth = 1e9", "500M cells"),
        ("planes.W.pitch = 1e-9", "500M cells"),
        ("planes.W.count = 2000000000", "5M wires"),
        ("height = 2e4\nwidth = 2e4", "memory available"),
    ],
)
def test_too_many_cells(keys, limit, tmp_path):
    (tmp_path / "big.toml").write_text(f'extends = "toy"\n{keys}')
    assert limit in refusal(tmp_path / "big.toml")


def test_a_wires_file_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(wires_file, "_KEPT_BYTES", 1000)
    monkeypatch.setattr(wires_file, "MAX_FILE_BYTES", 2**21)
    (path := tmp_path / "big.json.bz2").write_bytes(bz2.compress(b" " * 2**20) * 2000)
    with pytest.raises(wl.InputError, match="over the limit of 1 GiB"):
        wl.build(path)


@pytest.mark.long
def test_a_wires_file_over_1_gib(tmp_path):
    (tmp_path / "big.json.bz2").write_bytes(bz2.compress(b" " * 2**24) * 200)
    assert "1 GiB" in refusal(tmp_path / "big.json.bz2")


def test_json_that_would_fill_the_memory(tmp_path):
    (tmp_path / "big.json").write_text("[" + "{}," * 20_000_000 + "{}]")
    assert "memory available" in refusal(tmp_path / "big.json")
