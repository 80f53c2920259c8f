import subprocess
import sys

import numpy as np
import pytest
import torch

import wirelap as wl
from wirelap.configs.training import ModelConfig
from wirelap.geometry import Detector
from wirelap.models.export import export, shortest_pt2
from wirelap.models.networks import build_network

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
# W has the lowest IDs, so that Wire-Cell's order is neither the map's nor that of the IDs.
PLANES = {"U": {"first_channel": 200}, "V": {"first_channel": 100}, "W": {"first_channel": 0}}
SORTED = Detector(wl.DetectorConfig(extends="toy", height=100.0, width=60.0, planes=PLANES)).build()
CELLS = SORTED.with_rows(np.random.default_rng(0).permutation(SORTED.channel_ids))
GLOBAL = wl.Projector(CELLS)

WITHOUT_WIRELAP = """
import sys, pathlib, torch
from torch.jit._serialization import load
sys.modules["wirelap"] = sys.modules["numba"] = None
for case in sorted(pathlib.Path().glob("*.case")):
    path = case.stem
    model = torch.export.load(path).module() if path.endswith("2") else load(path)
    for frame, expected in torch.load(case):
        result = model(frame)
        assert result.is_contiguous() and result.dtype == torch.float32, path
        torch.testing.assert_close(result, expected, msg=lambda text: path + text)
    print(path)
"""
QUICK = [
    *((kind, None, ".ts") for kind in ("unet", "stacked-unet", "cross-plane", "cellwise")),
    ("unet", 2, ".ts"),
    ("stacked-unet", 0, ".pt"),
    ("unet", 1, ".pt2"),
]
SLOW = [(kind, None, ".pt2") for kind in ("unet", "stacked-unet", "cross-plane", "cellwise")]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.long)])
def test_exports_match_in_a_process_without_wirelap(tmp_path, cases):
    torch.manual_seed(0)
    for kind, plane, suffix in cases:
        network = build_network(CELLS, 2, ModelConfig(kind=kind, width=4, depth=1))
        path = tmp_path / f"{kind}-{plane}{suffix}"
        export(network, CELLS, 2, path, plane)
        assert network.training and all(weights.requires_grad for weights in network.parameters())
        keys = sorted(zip(CELLS.planes, CELLS.channel_ids, range(1000), strict=False))
        rows = [row for its_plane, _, row in keys if plane in (None, its_plane)]
        pairs = []
        for ticks in (shortest_pt2(network) if suffix == ".pt2" else 1, 16, 37):
            frame = torch.randn(1, 2, len(CELLS.planes), ticks)
            # Wire-Cell's tensor is a transposed view.
            given = frame[:, :, rows].mT.contiguous().mT
            pairs.append((given, network(frame).sigmoid()[:, :, rows].detach()))
        torch.save(pairs, f"{path}.case")
    command = [sys.executable, "-c", WITHOUT_WIRELAP]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == len(cases)


@pytest.mark.parametrize("kind", ["cross-plane", "cellwise"])
def test_torchscript_follows_the_device_of_its_input(kind, tmp_path):
    export(
        build_network(CELLS, 2, ModelConfig(kind=kind, width=2, depth=1)),
        CELLS,
        2,
        tmp_path / "a.ts",
    )
    model = torch.jit._serialization.load(tmp_path / "a.ts")
    for part in model.modules():  # TorchScript can neither load onto meta nor move there
        for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers("", False)]:
            setattr(part, name, tensor.to("meta"))
    assert 'value="cpu"' not in str(model.inlined_graph)
    result = model(torch.empty(1, 2, len(CELLS.planes), 21, device="meta"))
    assert result.is_meta and result.shape == (1, 1, len(CELLS.planes), 21)


class Own(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.proj, self.function = wl.Projector(CELLS), function

    def forward(self, x):
        return self.function(self.proj, x)


def test_a_program_follows_the_device_of_its_input(tmp_path):
    network = Own(lambda proj, x: proj.cellwise(lambda u, v, w: u * v + w, x, "amax"))
    export(network, CELLS, 1, tmp_path / "a.pt2")
    model = torch.export.load(tmp_path / "a.pt2").module().to("meta")
    assert model(torch.empty(1, 1, len(CELLS.planes), 21, device="meta")).is_meta


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda proj, x: x / int(x.shape[-1]), "depends on its input's size"),
        (lambda proj, x: x + torch.ones(int(x.shape[-1])), "must match the size"),
        (lambda proj, x: GLOBAL.coincidence(x).mp2, "one of its submodules"),
    ],
)
def test_a_file_that_would_be_wrong_is_not_written(function, cause, tmp_path):
    with pytest.raises(wl.InputError, match=f"this Own cannot be saved .*{cause}"):
        export(Own(function), CELLS, 1, tmp_path / "a.ts")
    assert not list(tmp_path.iterdir())


def test_a_torch_without_a_tracer_says_so(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.jit._trace, "trace")
    with pytest.warns(match="jit._trace.trace"), pytest.raises(wl.InputError, match="cannot write"):
        export(torch.nn.Conv2d(2, 1, 1), CELLS, 2, tmp_path / "a.ts")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(tmp_path):
    network = build_network(CELLS, 2, ModelConfig(width=2, depth=0))
    with pytest.raises(wl.InputError, match="cannot be exported for one plane"):
        export(network, CELLS, 2, tmp_path / "a.ts", plane=0)
    with pytest.raises(wl.InputError, match="rows must list each"):
        export(network, CELLS, 2, tmp_path / "a.ts", rows=CELLS.channel_ids[1:])
    with pytest.raises(wl.InputError, match=r"a.onnx: the name must end in"):
        export(network, CELLS, 2, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


class Counting(torch.nn.Conv2d):
    def forward(self, frame):
        return super().forward(frame) / frame.shape[-1].bit_length()


def test_any_failure_of_a_users_class_is_named(tmp_path):
    with pytest.raises(wl.InputError, match=r"Counting cannot be saved .*bit_length"):
        export(network := Counting(2, 1, 1), CELLS, 2, tmp_path / "a.ts")
    network.kept = 2 * network.weight  # as the older weight_norm keeps one
    with pytest.raises(wl.InputError, match="copying Counting to export it failed"):
        export(network, CELLS, 2, tmp_path / "a.ts")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["a.ts", "a.pt2"])
@pytest.mark.parametrize("kind", ["cross-plane", "cellwise", "cell-conv"])
def test_a_file_gives_the_same_on_a_gpu(kind, name, tmp_path):
    network = build_network(CELLS, 2, ModelConfig(kind=kind, width=2, depth=1))
    export(network, CELLS, 2, path := tmp_path / name)
    script = name == "a.ts"
    model = torch.jit._serialization.load(path) if script else torch.export.load(path).module()
    frame = torch.randn(1, 2, len(CELLS.planes), 21)
    wanted = model(frame).cuda()
    torch.testing.assert_close(model.cuda()(frame.cuda()), wanted, atol=2e-3, rtol=0)
