"""Anodes that are wired differently train, and are scored, together."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import wirelap as wl
from tests.app.training.helpers import SMALL, config, logged, refused, weights
from wirelap.data.datasets import Crops, FileEvents, open_events
from wirelap.models.loss import SignalLoss
from wirelap.models.runs import load_run


@pytest.fixture
def files(ok):
    for anode, events in ((0, 3), (5, 3), (7, 2)):
        options = ("--anode", anode, "--events", events, "-o", f"sim-{anode}.h5")
        ok("simulate", config(detector="unlike.toml"), *options)
    return config(detector="unlike.toml", data__files=["sim-*.h5"], data__held_out=0.25)


def test_a_step_is_that_of_each_sample_on_its_own_map(train):
    """Stated with one separate network for each anode, whose gradients are added."""
    maps, Net = [wl.build("unlike.toml", a) for a in (0, 5, 7)], runpy.run_path("own.py")["Net"]
    assert maps[0].fingerprint != maps[1].fingerprint
    first = Net(maps[0], 2)
    torch.save(first.state_dict(), "start.pt")
    keys = {"model__kind": "own.py:Net", "training__init": "start.pt", "training__batch": 4}
    done = train(config(detector="unlike.toml", anodes="all", **keys), "-o", "run", "--steps", 1)
    assert "by anode, 0: 2, 5: 1, 7: 1" in done.stdout

    crops = Crops(open_events(maps, load_run("run", Net).config, "cache")[0])
    losses = []
    for index, cells in enumerate([*maps, maps[0]]):
        frame, signal, live = (torch.from_numpy(part[None]) for part in crops[index][:3])
        logits = torch.func.functional_call(Net(cells, 2), dict(first.named_parameters()), frame)
        losses.append(SignalLoss(2.0)(logits, signal, live))
    torch.cat(losses).mean().backward()
    torch.nn.utils.clip_grad_norm_(first.parameters(), 1.0)
    assert logged("run") == pytest.approx([torch.cat(losses).mean().item()])
    # After one step, Adam's average is a tenth of the gradient.
    adam = torch.load("run/last.ckpt")["state"]["optimizer"]["state"]
    for number, parameter in enumerate(first.parameters()):
        if parameter.grad is not None:
            torch.testing.assert_close(10 * adam[number]["exp_avg"], parameter.grad)


def test_files_bring_in_every_anode_and_are_counted(evaluate, train, files):
    done = train(files, "-o", "run", "--steps", 6)
    assert "by anode, 0: 2, 5: 2, 7: 2" in done.stderr and "by anode, 0: 1, 5: 1" in done.stderr
    assert "Samples in steps 1 to 6, by anode, 0: 2, 5: 2, 7: 2" in done.stdout

    def scored(*frames):
        return json.loads(evaluate("run", *frames, "--json").stdout)

    both, one = scored("sim-0.h5", "sim-5.h5"), scored("sim-5.h5")
    assert (both["anodes"], one["anodes"]) == ({"0": 3, "5": 3}, {"5": 3})
    assert both["planes"]["U"]["true_rois"] > one["planes"]["U"]["true_rois"] > 0


def test_frames_of_half_a_split_anode_are_not_taken_for_the_other_half(ok, train):
    shared = "planes.U.shared_with = 0, planes.V.shared_with = 0"
    Path("split.toml").write_text(SMALL + f"anodes = [{{ident = 0}}, {{ident = 1, {shared}}}]")
    ok("simulate", config(detector="split.toml"), "--anode", 1, "--events", 2, "-o", "half.h5")
    done = train(config(detector="split.toml", data__files="half.h5"), "-o", "run", "--steps", 1)
    assert "(anode 1)" in done.stderr

    run = load_run("run", anode=1)
    frame = next(wl.read_frames("half.h5", run.config.data.inputs))
    sample = FileEvents.open([run.cells], run.config.data, "cache")[0]
    expected = run.network(torch.from_numpy(sample.frame[None])).sigmoid()[0, 0].detach()
    torch.testing.assert_close(torch.from_numpy(run.predict(frame).data[:, ::4]), expected)


def test_all_the_anodes_of_a_smaller_detector_do_not_pass_for_the_files(cli, ok):
    ok("simulate", config(detector="iceberg"), "--events", 2, "-o", "ice.h5")
    for keys in ({"anodes": "all"}, {"detector": "toy", "anodes": [0]}):
        refused(cli("train", config(data__files="ice.h5", **keys)), "do not fit the detector")


def test_a_run_of_format_1_goes_on_without_the_anodes_that_it_never_had(train, files):
    train(files, "-o", "run", "--steps", 1)
    stored = torch.load("run/last.ckpt")
    stored |= {"format_version": 1, "fingerprint": stored.pop("fingerprints")[0]}
    torch.save(stored, "run/last.ckpt")
    done = train("-o", "run", "--resume", "--steps", 5)
    assert "Leaving out anode 5" in done.stderr and "(anode 0, 7)" in done.stderr


@pytest.mark.long
def test_all_twelve_anodes_of_the_far_detector_train_together(train, real_file):
    wires = real_file("wires/dune10kt-1x2x6-wires-larsoft-v1.json.bz2")
    name = config(detector=str(wires), anodes="all", training__steps=12, simulation__held_out=12)
    done = train(name, "-o", "run")
    assert "by anode, " + ", ".join(f"{anode}: 1" for anode in range(12)) in done.stdout
    assert len(torch.load("run/last.ckpt")["fingerprints"]) == 10
    assert all(values.isfinite().all() for values in weights("run").values())
