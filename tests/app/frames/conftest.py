import pytest

import wirelap as wl
from tests.app.frames.events import event
from wirelap.data import write_frames


@pytest.fixture(scope="module")
def cells():
    return wl.build("toy")


@pytest.fixture(autouse=True)
def folder(cells, tmp_path, monkeypatch):
    """A folder with map.h5, and in.tar.gz of two events."""
    monkeypatch.chdir(tmp_path)
    cells.save("map.h5")
    write_frames("in.tar.gz", [event(cells, 1), event(cells, 2)])
