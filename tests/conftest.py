import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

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
