"""What importing wirelap does, each time in a new process."""

import subprocess
import sys
from importlib.metadata import version

import torch

import wirelap as wl


class Scatter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.index = wl.PersistentIndex([0, 1, 0], 2)

    def forward(self, x):
        return self.index.scatter(x)


WIRELAP_FIRST = """
import importlib.util, sys
import wirelap
assert importlib.util.find_spec("torch") and wirelap.build("toy") and wirelap.__version__
assert "torch" not in sys.modules
import torch
assert torch.export.load("scatter.pt2").module()(torch.ones(3)).tolist() == [2, 1]
"""


def test_maps_need_no_torch_and_a_graph_loads_once_it_is_imported(tmp_path):
    torch.export.save(torch.export.export(Scatter(), (torch.ones(3),)), tmp_path / "scatter.pt2")
    subprocess.run([sys.executable, "-c", WIRELAP_FIRST], cwd=tmp_path, check=True)


TORCH_FIRST_AND_NO_UNIX = """
import concurrent.futures.thread, ctypes, os, sys
import numba, torch

def library(name, *args, load=ctypes.CDLL, **options):
    return load(os.fspath(name), *args, **options)  # None is a TypeError, as on Windows

ctypes.CDLL = library
del os.register_at_fork, os.sysconf, os.fork, os.sched_getaffinity
sys.modules.update(fcntl=None, resource=None)
import wirelap
assert "scatter" in dir(torch.ops.wirelap) and torch.ops.wirelap.pair_extremes

proj = wirelap.Projector.from_cells_chans([[0], [1], [2]], 3)
x = torch.ones(3, 40)
assert proj.cellwise(torch.addcmul, x).sum() == 2 * x.sum() and len(proj.active(x > 0)) == 40
assert wirelap.memory.available_memory() > 0
"""


def test_torch_first_registers_the_operators_even_without_the_calls_of_unix():
    subprocess.run([sys.executable, "-c", TORCH_FIRST_AND_NO_UNIX], check=True)


def test_every_public_name_exists_and_the_version_is_the_package_s():
    assert [getattr(wl, name).__name__ for name in wl.__all__] == wl.__all__
    assert wl.__version__ == version("wirelap")
