"""What can be shown about the GPU path without a GPU."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import wirelap as wl
from benchmarks import gpu
from wirelap.projection import backends

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_without_spills_and_is_replayed_as_launched(capability):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.projection.compile_kernels", capability]
    kernels = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    sources = "".join(p.read_text() for p in Path(backends.__file__).parent.glob("cuda/**/*.py"))
    assert {k["name"] for k in kernels} == {*re.findall(r"def (\w+_kernel)\(", sources)}
    allowed = {"steps_kernel": 48}  # in which CUDA's sin and cos reduce a huge argument
    assert [k for k in kernels if k["STACK"] > allowed.get(k["name"], 0) or k["LOCAL"]] == []


def test_dry_run_of_the_one_command(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert gpu.main(["--dry-run", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert all(row["peers"] and not row["dropped"] for row in rows)
    assert "six in-place scatters" in (tmp_path / "gpu.md").read_text()
    assert re.search(r"cosmic \| [\d.]+ m?s", (tmp_path / "gpu_imager.md").read_text())
    assert len(json.loads((tmp_path / "launch.json").read_text())) == 8


CARD = torch.device("cuda", 99)


@pytest.fixture
def card(monkeypatch):
    """A pretended H100 with a C compiler, whose tensors are wherever Triton runs here."""
    module, empty = import_module("wirelap.projection.backends.cuda.launch"), torch.empty
    here = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(backends, "CHOSEN", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch, "empty", lambda *size, **kw: empty(*size, **kw | {"device": here}))
    monkeypatch.setattr(module, "which", lambda name: name)
    return module


def failing(error):
    def launch(*args, **constants):
        raise error

    return launch


OBSTACLES = {
    "Triton cannot be imported": lambda patch, card: patch.setitem(sys.modules, "triton", None),
    "needs a C compiler": lambda patch, card: patch.setattr(card, "which", lambda _: None),
    "compute capability 7.0": lambda patch, card: patch.setattr(
        torch.cuda, "get_device_capability", lambda _: (6, 1)
    ),
    "an NVIDIA card": lambda patch, card: patch.setattr(torch.version, "hip", "7.0"),
    "CalledProcessError.*gcc": lambda patch, card: patch.setattr(
        card, "launch", failing(subprocess.CalledProcessError(1, "gcc"))
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_where_triton_cannot_serve_plain_torch_does_and_says_so_once(card, monkeypatch, cause):
    OBSTACLES[cause](monkeypatch, card)
    with pytest.warns(UserWarning, match=f"plain torch.*{cause}") as said:
        chosen = [backends.backend_for(CARD) for _ in range(3)]
    assert (len(said), chosen) == (1, [backends.reference] * 3)
    assert chosen[0].run_steps is None


@pytest.mark.filterwarnings("error")
def test_a_card_that_passes_the_trial_gets_the_kernels_and_their_errors(card, monkeypatch):
    backends.CHOSEN[torch.device("cpu")] = backends.backend_for(CARD)
    assert backends.backend_for(CARD) is backends.cuda
    monkeypatch.setattr(backends.cuda.cells.to_cells, "launch", failing(KeyError("our bug")))
    with pytest.raises(KeyError, match="our bug"):
        wl.PersistentIndex([0, 1, 0], 2).gather(torch.ones(2))


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_a_lack_of_memory_is_raised_and_not_held_against_triton(card, monkeypatch, error):
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(card, "launch", failing(error))
        backends.backend_for(CARD)
    assert backends.backend_for(CARD) is backends.cuda
