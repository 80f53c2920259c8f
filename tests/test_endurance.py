"""The CPU kernels under bounds checks, over many calls, on huge tensors and in many processes."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wirelap as wl
from tests.projection import oracle

pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent
STATM = Path("/proc/self/statm")


def resident_bytes():
    gc.collect()
    return int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not STATM.exists(), reason="memory is read from Linux's /proc")
def test_memory_is_flat_over_ten_thousand_training_steps(any_size):
    torch.manual_seed(0)
    index, size = oracle.staircase_index(12)
    proj, layer = wl.Projector.from_cells_chans(index, size), torch.nn.Conv1d(size, size, 1)
    scale = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([*layer.parameters(), scale], 1e-4)

    def sparse(x):
        found = proj.active(x > 0.5)
        return found.scatter(sum(found.gather(x)))

    operations = [
        lambda x: proj.scatter(proj.gather(x, "sum"), "mean"),
        lambda x: proj.scatter_(x.clone(), proj.gather(x), "amax"),
        lambda x: sum(proj.coincidence(x, "mean")),
        lambda x: sum(proj.coincidence(x)),
        lambda x: proj.entropy(proj.gather(x, "sum"), 2),
        lambda x: proj.cellwise(lambda u, v, w: u * v + w, x, "mean", block=512),  # by torch
        lambda x: proj.cellwise(lambda u, v, w: (u * v + scale * w).tanh(), x),  # fused
        sparse,
    ]

    def train(steps):
        for step in range(steps):
            x = layer(torch.randn(size, 20 + step % 31)).sigmoid()
            optimizer.zero_grad()
            operations[step % len(operations)](x).square().mean().backward()
            optimizer.step()

    train(1000)
    before = resident_bytes()
    train(10_000)
    # One frame kept at each step would be over 50 MB.
    assert resident_bytes() - before < 5e6
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("dim", [-2, -1])
def test_tensor_past_two_billion_elements(dim):
    torch.manual_seed(0)
    size, cells, ticks = 1024, 2**20, 2**11 + 40
    rows = torch.randint(size, (cells,))
    index = wl.PersistentIndex(rows, size, dim)
    frame = torch.randint(-8, 9, (size, ticks)).half()

    def turn(x):
        return x if dim == -2 else x.mT

    values = turn(index.gather(turn(frame).contiguous()))
    assert values.numel() > 2**31
    assert torch.equal(values[-1000:], frame[rows[-1000:]])
    assert torch.equal(values[:, -3:], frame[:, -3:][rows])
    # The sums are integers that float32 holds exactly, so only the last rounding is left.
    counts = torch.bincount(rows, minlength=size)[:, None]
    assert torch.equal(turn(index.scatter(turn(values))), (frame.float() * counts).half())
    values[-1, -1], frame[rows[-1], -1] = 100, 100
    assert torch.equal(turn(index.scatter(turn(values), "amax")), frame)


PROJECT = """
import sys, torch, wirelap as wl
from tests.projection import oracle

index, size = oracle.staircase_index()
proj = wl.Projector.from_cells_chans(index, size)
kinds = [torch.float32, torch.float64]
for dtype in kinds[::int(sys.argv[1])]:
    x = torch.randint(-3, 4, (size, 40)).to(dtype)
    values = proj.gather(x, "sum")
    assert torch.equal(values, oracle.gather(index, x, "sum"))
    assert torch.equal(proj.scatter(values), oracle.scatter(index, size, values))
"""


def test_processes_share_a_cold_compile_cache(tmp_path):
    def start(order):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", PROJECT, order], cwd=ROOT, env=environment)

    def stored():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    processes = [start(order) for order in ("1", "-1", "1", "-1")]
    assert [process.wait() for process in processes] == [0] * 4
    cold = stored()
    assert cold
    assert start("1").wait() == 0
    assert stored() == cold, "a later process compiled again"


def test_conformance_under_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = ["tests/projection", "-k", "cpu or threads"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]
    assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
