import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import wirelap as wl
from wirelap.app.plots.maps import plot_map
from wirelap.configs import detector_presets
from wirelap.geometry import Detector

TOY = wl.build("toy")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TOY.save("toy.h5")


def test_build_and_info(cli):
    done = cli(
        "build", "dune-vd-crp", "--anode", 110, "--anode", 120, "--cells", "nearest", "-o", "m.h5"
    )
    cells = wl.load("m.h5")
    assert f"{len(cells):,} cells" in done.stdout
    assert (cells.faces, cells.definition) == ([(110, 0), (120, 0)], "nearest")
    info = json.loads(cli("info", "m.h5", "--json").stdout)
    assert (info["cells"], info["channels"], info["faces"]) == (len(cells), 1536, 2)
    assert [face["drift"] for face in info["by_face"]] == ["-x", "-x"]
    assert info["by_plane"][2]["cells_per_channel"]["mean"] == len(cells) / 584


def test_info_of_half_a_map(cli):
    TOY.select(TOY.face == 0).save("half.h5")
    info = json.loads(cli("info", "half.h5", "--json").stdout)
    assert info["channels_without_cells"] == list(range(204, 252))
    assert [face["coverage"] for face in info["by_face"]] == pytest.approx([1, 0], abs=1e-4)
    assert "channels with no cell: 48 (IDs 204, 205," in cli("info", "half.h5").stdout


def test_tensors(cli):
    import torch

    assert cli("build", "toy", "-o", "cells_chans.pt").returncode == 0
    tensors = torch.load("cells_chans.pt", weights_only=True)
    assert list(tensors) == ["cells_chans_f0", "cells_chans_f1"]
    for f, tensor in enumerate(tensors.values()):
        assert tensor.dtype == torch.int64 and tensor.is_contiguous()
        assert np.array_equal(tensor.numpy(), TOY.cells_chans[:, TOY.face == f])


def test_a_variant_as_a_wires_file(cli):
    Path("v.toml").write_text('extends = "toy"\nplanes.W.pitch = 3.0')
    assert cli("build", "v.toml", "-o", "v.json.bz2").returncode == 0
    assert wl.build("v.json.bz2").fingerprint == Detector("v.toml").build().fingerprint


def test_detectors(cli):
    assert [line.split()[0] for line in cli("detectors").stdout.splitlines()] == [
        *detector_presets()
    ]
    Path("copy.toml").write_text(cli("detectors", "iceberg").stdout)
    assert wl.build("copy.toml").fingerprint == wl.build("iceberg").fingerprint


def test_inputs_are_never_overwritten(cli):
    cli("build", "toy", "-o", "w.json")
    Path("v.toml").write_text('wires = "w.json"\nplanes.W.pitch = 3.0')
    before = Path("w.json").read_bytes()
    for source in ("w.json", "v.toml"):
        done = cli("build", source, "-o", "w.json")
        assert done.returncode == 2 and "input" in done.stderr
    assert Path("w.json").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build iceburg -o m.h5", "did you mean 'iceberg'"),
        ("build toy -o m.txt", "must end in"),
        ("build toy -o m.h5 --anode 4", "the idents are 0"),
        ("build toy -o m.h5 --anode first", "--anode takes"),
        ("build toy -o m.h5 --rows spng", "800 U"),
        ("build toy -o m.h5 --units cm", "always in mm"),
        ("detectors tyo", "did you mean 'toy'"),
        ("info absent.h5", "absent.h5"),
        ("plot toy.h5 -o m.png --face 2", "from 0 to 1"),
        ("plot toy.h5 -o m.png --zoom 999 0", "y -200 to 200"),
        ("plot toy.h5 -o m.png --size nan", "size must be"),
        ("plot toy.h5 -o m.png --channel 999", "0 to 251"),
    ],
)
def test_bad_input(cli, command, message):
    done = cli(*command.split())
    assert done.returncode == 2 and message in done.stderr
    assert not list(Path().glob("m.*"))


def test_plot(cli):
    name = "$\\bad{$ \x1b[31m [red]"
    wl.build(wl.DetectorConfig(extends="toy", name=name), cells="nearest").save("m.h5")
    assert cli("plot", "m.h5", "-o", "m.png", "--face", 1, "--zoom", -190, 110).returncode == 0
    assert imread("m.png")[..., :3].std() > 0.1
    assert "\x1b" not in cli("info", "m.h5").stdout
    TOY.select(TOY.face < 0).save("empty.h5")
    assert cli("plot", "empty.h5", "-o", "m.svg").returncode == 0


def test_the_channel_view_draws_each_of_its_cells():
    (axes,) = plot_map(TOY, ["channel"], channel=100).axes
    drawn = [len(collection.get_paths()) for collection in axes.collections]
    assert drawn == np.bincount(TOY.face[TOY.cells_chans[1] == 100]).tolist()


def test_plot_map_shows_in_a_notebook():
    figure = plot_map(TOY, "face")
    assert len(figure.axes) == 1 and figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(wl.InputError, match="some of face, zoom, channel"):
        plot_map(TOY, ["wires"])


@pytest.mark.parametrize("command", ["build toy -o m.h5", "info toy.h5", "detectors"])
def test_torch_is_not_imported(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "wirelap", *command.split()]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "pydantic" in imports and "torch" not in imports and "numba" not in imports


def test_the_new_detector_example(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/new_detector.py"), run_name="__main__")
    assert wl.build("my-tpc.json.bz2").fingerprint == wl.load("my-tpc.h5").fingerprint
    assert wl.load("my-tpc.h5").count_ambiguous() == 0
    assert "45.0" in capsys.readouterr().out
