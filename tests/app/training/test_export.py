"""`wirelap export`: the rows of its file, and the settings that it prints."""

import json

import numpy as np
import pytest
import torch

import wirelap as wl
from tests.app.training.helpers import config
from wirelap.configs.training import DataConfig, TrainingConfig
from wirelap.models import wirecell
from wirelap.models.networks import build_network
from wirelap.models.runs import Checkpoint, load_run

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:.*channel IDs differ")
DATA = {"inputs": ["loose_lf", "mp2_roi"], "ticks": [1000, 3000], "rebin": 7, "scale": 2000.0}
# As SPNG's spng/cfg/spng/detector.jsonnet lists them for ProtoDUNE-HD.
SPNG = np.r_[0:400, 400:800, 1199:799:-1, 1599:1199:-1, 2080:2560, 1600:2080]


def make_run(folder, detector):
    model = {"kind": "unet", "width": 2, "depth": 0}
    settings = TrainingConfig(detector=str(detector), model=model, data=DATA)
    cells = wl.build(detector)
    torch.manual_seed(0)
    network = build_network(cells, 2, settings.model)
    state = {"network": network.state_dict()}
    Checkpoint(folder / "last.ckpt", settings, cells.fingerprint, 0, state).save()
    return network, cells


def assert_rows(path, network, cells, rows):
    frame = torch.randn(1, 2, len(cells.planes), 5)
    wanted = network(frame).sigmoid()[:, :, rows]
    torch.testing.assert_close(torch.jit._serialization.load(path)(frame[:, :, rows]), wanted)


@pytest.fixture(scope="module")
def protodune(tmp_path_factory):
    """A run on ProtoDUNE-HD's channels, cut down to few cells."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "low.toml").write_text('extends = "protodune-hd"\nheight = 40.0')
    network, cells = make_run(folder, folder / "low.toml")
    assert np.bincount(cells.planes).tolist() == [800, 800, 960]
    return folder, network, cells


def test_by_default_it_is_for_spng(cli, protodune, tmp_path):
    run = cli("export", protodune[0], "-o", tmp_path / "a.ts", "--anode", 1)
    assert "channels 2560-3359,3759-3360,4159-3760,4640-5119,4160-4639\n" in run.stderr
    assert_rows(tmp_path / "a.ts", *protodune[1:], SPNG)
    service, stack, rebin, scale, forward, unbin = json.loads(run.stdout)
    assert service["data"]["ts_filename"] == str(tmp_path / "a.ts")
    assert (forward["type"], forward["data"]["nbatch"]) == ("SPNGTensorForward", 1)
    assert forward["data"]["forward"] == f"SPNGTensorForwardTS:{service['name']}"
    assert stack["data"]["multiplicity"] == 2
    assert rebin["data"] == {"factor": 7, "norm": "interpolation"} and unbin["data"]["factor"] == -7
    assert scale["data"]["operations"] == [{"operation": "scale", "scalar": 1 / 2000}]
    assert '"sparse": false, "use_roi_debug_mode": true, "use_multi_plane' in run.stderr


@pytest.mark.parametrize(
    ("options", "kind", "rows"),
    [
        (["--host", "dnnroi"], "DNNROIFindingMultiPlane", np.arange(2560)),
        (["--plane", "v"], "DNNROIFinding", np.arange(800, 1600)),
    ],
)
def test_the_dnnroi_finder(options, kind, rows, cli, protodune, tmp_path):
    run = cli("export", protodune[0], "-o", tmp_path / "a.ts", *options)
    assert_rows(tmp_path / "a.ts", *protodune[1:], rows)
    service, finder = json.loads(run.stdout)
    assert (service["type"], finder["type"]) == ("TorchService", kind)
    assert ("0.36" in run.stderr) == ("Multi" in kind) and '"sparse": false' in run.stderr
    wanted = {"tick0": 0, "nticks": 6006, "tick_per_slice": 7, "input_scale": 1 / 2000}
    assert finder["data"].items() >= wanted.items() and finder["data"]["sort_chanids"]
    assert finder["data"]["intags"] == ["loose_lf0", "mp2_roi0"]


def test_one_plane_in_spng(protodune):
    assert np.array_equal(wirecell.row_order(protodune[2], 1, "spng"), SPNG[800:1600])
    assert "use_multi_plane_protection" not in wirecell.sigproc_settings(DataConfig())


def test_the_rows_of_another_detector(cli, tmp_path):
    network, cells = make_run(tmp_path, "toy")
    command = "export", tmp_path, "-o", tmp_path / "a.ts"
    assert "order for this detector is not known" in cli(*command).stderr
    run = cli(*command, "--rows", "77->0, 78-250,251")
    assert "channels 77-0,78-251\n" in run.stderr and "not known" not in run.stderr
    assert_rows(tmp_path / "a.ts", network, cells, np.r_[77:-1:-1, 78:252])
    for rows, cause in (("0-250", "each of the 252"), ("U", "ranges"), ("0-999999999999", "more")):
        run = cli(*command, "--rows", rows)
        assert run.returncode == 2 and cause in run.stderr


@pytest.mark.parametrize("name", ["a.ts", pytest.param("a.pt2", marks=pytest.mark.long)])
def test_a_users_class_on_another_anode(name, ok, train):
    own = {"model__kind": "own.py:Net", "detector": "unlike.toml"}
    train(config(**own), "-o", "run", "--steps", 1)
    ok("export", "run", "-o", name, "--model", "own.py:Net", "--anode", 5)
    run = load_run("run", "own.py:Net", anode=5)
    saved = (
        torch.jit._serialization.load(name) if name == "a.ts" else torch.export.load(name).module()
    )
    frame = torch.randn(1, 2, len(run.cells.planes), 11)
    torch.testing.assert_close(saved(frame), run.network(frame).sigmoid())


def test_a_full_disk_keeps_the_old_file(cli, protodune, tmp_path):
    resource = pytest.importorskip("resource")
    (folder := tmp_path / "out").mkdir()
    (path := folder / "a.ts").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, before[1]))
    try:
        run = cli("export", protodune[0], "-o", path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (run.returncode, run.stderr) == (2, f"wirelap: {path}: File too large\n")
    assert path.read_text() == "old" and list(folder.iterdir()) == [path]
