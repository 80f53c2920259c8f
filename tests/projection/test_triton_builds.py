"""What can be shown about the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from wirelap.projection import backends

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


def python(*args):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", *map(str, args)]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spills(capability):
    kernels = json.loads(python("tests.projection.compile_kernels", capability))
    sources = "".join(p.read_text() for p in Path(backends.__file__).parent.glob("cuda/*.py"))
    assert len({kernel["name"] for kernel in kernels}) == sources.count("_kernel(\n")
    assert [kernel for kernel in kernels if kernel["STACK"] or kernel["LOCAL"]] == []


def test_dry_run_of_the_one_command(tmp_path):
    python("benchmarks.gpu", "--dry-run", "--out", tmp_path)
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert all(row["peers"] and not row["dropped"] for row in rows)
    assert "six in-place scatters" in (tmp_path / "gpu.md").read_text()
    assert len(json.loads((tmp_path / "launch.json").read_text())) == 8


def test_without_triton_the_reference_is_used_and_said_once(monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.warns(UserWarning, match="Triton is not installed") as said:
        chosen = [backends.backend_for(torch.device("cuda", 99)) for _ in range(3)]
    assert (len(said), chosen) == (1, [backends.reference] * 3)
