import shutil
from pathlib import Path

import pytest
import torch

from tests.app.training.helpers import OWN, SMALL, UNLIKE


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty folder with two detectors and a user's classes, and one thread for tiny tensors."""
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(SMALL)
    Path("unlike.toml").write_text(UNLIKE)
    shutil.copy(OWN, "own.py")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def ok(cli):
    """Run a command that must succeed."""

    def run(*args):
        done = cli(*args)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def train(ok):
    return lambda *args: ok("train", "--device", "cpu", *args)


@pytest.fixture
def evaluate(ok, monkeypatch):
    """Without rendering the plots, which takes most of the time."""
    monkeypatch.setattr("wirelap.app.training.evaluate.save", lambda figure, path: None)
    return lambda *args: ok("evaluate", *args, "--displays", 0)
