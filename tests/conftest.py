import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

# Two workers share two cores, and a thread that spins while it waits would take one of them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

pytest_plugins = ["tests.backends"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_file():
    """Find a real detector file, such as "wires/pdsp-wires.json.bz2", or skip the test."""
    folder = Path(os.environ.get("WIRELAP_TEST_DATA", ROOT.parent / "shared"))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is not under WIRELAP_TEST_DATA ({folder})")
        return folder / name

    return find


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `wirelap ARGS...` in this process."""
    from wirelap.app.main import main

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["wirelap", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(args, stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def any_size(monkeypatch):
    """Have `cellwise` fuse even tiny jobs, in several blocks; it is an error if it cannot."""
    from wirelap.projection.cellwise import blocks, eager

    monkeypatch.setattr(blocks, "FUSE_CELLS", 2)
    monkeypatch.setattr(blocks, "FUSE_ELEMENTS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(blocks, "WARN_ELEMENTS", 1)
    monkeypatch.setattr(blocks, "FUSED_GPU_BLOCK", 4096)
    monkeypatch.setattr(blocks, "FUSED_BLOCK", 4096)
    monkeypatch.setattr(blocks, "FUSED_CELLS", 1)
    monkeypatch.setattr(eager, "_warned", set())
    warnings.simplefilter("error", eager.NotFusedWarning)  # pytest restores the filters
