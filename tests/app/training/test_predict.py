import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import wirelap as wl
from tests.app.training.helpers import config, refused
from wirelap.data import write_frames
from wirelap.data.datasets import FileEvents
from wirelap.models.runs import load_run

TAGS = ["loose_lf", "tight_lf", "gauss", "deposplat"]


@pytest.fixture
def run(ok, train):
    """A run on anode 0 alone, and a file for each of two anodes."""
    name = config(detector="unlike.toml")
    for anode in (0, 5):
        ok("simulate", name, "--anode", anode, "--events", 2, "-o", f"in/sim-{anode}.tar.gz")
    train(name, "-o", "run", "--steps", 1)
    return "run"


def test_each_file_gets_the_trained_modules_probabilities(ok, run):
    options = ("-o", "out/{name}.h5", "--charge", "tight_lf", "--threshold", 0.05)
    assert "out/sim-5.h5: 2 events" in ok("predict", run, "in/*", *options).stdout
    for anode in (0, 5):
        loaded, path = load_run(run, anode=anode), Path(f"in/sim-{anode}.tar.gz")
        data = loaded.config.data.model_copy(update={"files": [path]})
        samples = FileEvents.open([loaded.cells], data, "cache")
        outputs = wl.read_frames(f"out/sim-{anode}.h5", ["roi", "dnnsp"])
        for sample, frame, output in zip(
            samples, wl.read_frames(path, "tight_lf"), outputs, strict=True
        ):
            expected = loaded.network(torch.from_numpy(sample.frame[None])).sigmoid()[0, 0].detach()
            roi, charge = output.data
            np.testing.assert_allclose(roi, expected.repeat_interleave(4, 1), atol=1e-5)
            assert 0 < (roi > 0.05).mean() < 1 and (charge == frame.data * (roi > 0.05)).all()
            assert (output.channel_ids == frame.channel_ids).all() and (
                output.dead == frame.dead
            ).all()


def test_a_bad_file_is_named_the_rest_go_on_and_resume_skips_them(cli, ok, run):
    frame = next(wl.read_frames("in/sim-0.tar.gz", TAGS[:2]))
    write_frames("in/nan.h5", [replace(frame, data=frame.data * np.nan)])
    write_frames("in/untagged.h5", [replace(frame, tags=("a", "b"))])
    done = cli("predict", run, "in/*", "-o", "out/{name}.npz")
    refused(done, "2 of 4 files failed")
    assert "in/nan.h5: event 0: tag 'loose_lf' holds NaN" in done.stderr
    assert "in/untagged.h5: there is no tag 'loose_lf'" in done.stderr
    assert sorted(path.name for path in Path("out").iterdir()) == ["sim-0.npz", "sim-5.npz"]
    Path("out/sim-5.npz").unlink()
    done = ok("predict", run, "in/sim*", "-o", "out/{name}.npz", "--resume")
    assert "Skipped 1 finished" in done.stderr and done.stdout.startswith("out/sim-5.npz")
    refused(cli("predict", run, "in/nan.h5", "-o", "in/nan.h5"), "overwrite the input")


def test_files_of_one_plane_each_train_and_predict_as_the_whole_does(cli, ok, train, evaluate):
    ok(
        "simulate",
        config(simulation__dead_fraction=0, simulation__ticks=48),
        "--events",
        3,
        "-o",
        "whole.h5",
    )
    planes = wl.build("small.toml").planes
    for frame in wl.read_frames("whole.h5", ["loose_lf", "tight_lf", "deposplat"]):
        for tag, layer in zip(frame.tags, frame.data, strict=True):
            for plane in range(3):
                kind = "tru" if tag == "deposplat" else "rec"
                with h5py.File(f"g4-{kind}-{plane}.h5", "a") as file:
                    file[f"{frame.ident}/frame_{tag}"] = layer[planes == plane]

    def files(plane, **keys):
        names = {"data__files": f"*-rec-{plane}.h5", "data__truth_files": f"*-tru-{plane}.h5"}
        return config(**names, **keys)

    refused(cli("train", files("*")), "g4-rec-0.h5", 'data.rows = "spng"', "rec-{plane}.h5")
    refused(cli("train", files("*", data__rows="ascending")), "has shape", "rec-{plane}.h5")
    train(files("{plane}", data__rows="ascending"), "-o", "planes", "--steps", 2)
    train(config(data__files="whole.h5"), "-o", "whole", "--steps", 2)
    planes = ("whole", "g4-rec-{plane}.h5", "--truth", "g4-tru-{plane}.h5")
    refused(cli("evaluate", *planes), 'give it with --rows "spng"')
    scores = [
        json.loads(evaluate(*given, "--json").stdout)["planes"]["U"]["true_rois"]
        for given in ([*planes, "--rows", "ascending"], ["whole", "whole.h5"])
    ]
    assert scores[0] == scores[1] > 0
    ok("predict", "planes", "*-rec-{plane}.h5", "-o", "{name}.npz")
    ok("predict", "whole", "whole.h5", "-o", "whole.npz")
    for ours, theirs in zip(
        *(wl.read_frames(f"{n}.npz", "roi") for n in ("g4-rec", "whole")), strict=True
    ):
        np.testing.assert_array_equal(ours.data, theirs.data)
