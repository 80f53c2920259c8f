import runpy
import sys
from pathlib import Path

import pytest
import torch

import wirelap as wl
from tests.app.training.helpers import config, logged, refused, weights
from wirelap.data.datasets import Crops, open_events
from wirelap.models.runs import load_run

OWN = {"model__kind": "own.py:Net", "model__args__hidden": 3, "training__loss": "own.py:Dice"}


def test_a_step_takes_the_users_class_arguments_and_loss(ok, train):
    own, cells = runpy.run_path("own.py"), wl.build("small.toml")
    network = own["Net"](cells, 2, hidden=3)
    torch.save(network.state_dict(), "start.pt")
    done = train(config(**OWN, training__init="start.pt"), "-o", "run")
    assert f"evaluate run --model {Path('own.py').resolve()}:Net" in done.stdout

    run = load_run("run", own["Net"])
    sample = Crops(open_events([cells], run.config, "cache")[0])[0]
    frame, signal, live = (torch.from_numpy(part[None]) for part in sample[:3])
    assert logged("run")[0] == pytest.approx(own["Dice"]()(network(frame), signal, live).item())
    assert not torch.equal(run.network.first.weight, network.first.weight)


def test_a_checkpoint_by_itself_runs_no_code(cli, train, monkeypatch):
    train(config(**OWN), "-o", "both", "--steps", 1)
    train(config(training__loss="own.py:Dice"), "-o", "loss", "--steps", 1)
    Path("own.py").write_text(Path("own.py").read_text() + "# edited, so it would be run again\n")
    monkeypatch.setenv("OWN_MARKS_IMPORT", "imported")
    for command in (
        ("evaluate", "both"),
        ("predict", "both", "a.h5", "-o", "b.h5"),
        ("export", "both", "-o", "a.ts"),
    ):
        refused(cli(*command), "own.py:Net", "never runs code", "--model")
    for options in (("both",), ("both", "--model", "own.py:Net"), ("loss",)):
        refused(cli("train", "--resume", "-o", *options), "never runs code", "name the config")
    refused(cli("train", config(), "--resume", "-o", "both"), "model.kind = 'own.py:Net'")
    refused(cli("train", config(), "--init", "both"), "training.init", "do not fit")
    assert load_run("loss").step == 1 and not Path("imported").exists()
    assert load_run("both", "own.py:Net").step == 1 and Path("imported").exists()


def test_a_class_may_be_in_a_package_or_import_its_neighbours_or_move(train, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_package").mkdir()
    Path("own.py").rename("own_package/own_nets.py")
    train(config(), "--model", "own_package.own_nets:Net", "-o", "package", "--steps", 1)
    Path("own_package/front.py").write_text("from own_nets import Net\n")
    train(config(), "--model", "own_package/front.py:Net", "-o", "file", "--steps", 1)
    torch.testing.assert_close(weights("package"), weights("file"))
    Path("own_package/front.py").rename("front.py")
    train("--model", "front.py:Net", "-o", "file", "--resume", "--steps", 2)


def test_a_run_starts_from_the_weights_of_another_on_another_detector(train):
    train(config(), "-o", "first", "--steps", 1)
    name = config(seed=1, detector="toy", training__init="first", training__learning_rate=1e-9)
    train(name, "-o", "second", "--steps", 1)
    torch.testing.assert_close(weights("second"), weights("first"), atol=1e-6, rtol=0)
    Path("first/last.ckpt").unlink()
    train(name, "-o", "second", "--resume", "--steps", 2)


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ({"model__kind": "none.py:Net"}, ["none.py:Net: no such file"]),
        ({"model__kind": "no_such.module:Net"}, ["importing no_such.module:Net", "No module"]),
        ({"model__kind": "own.py:net"}, ["has no class 'net'", "did you mean 'Net'"]),
        ({"model__kind": "typo.py:Net"}, ["typo.py:Net failed", "SyntaxError", "line 1"]),
        ({"model__kind": "builtins:max"}, ["max(cells, tags, **args) failed"]),
        ({"model__kind": "torch.nn:Identity"}, ["Identity", "with parameters"]),
        ({"model__args__wide": 1}, ["Net(cells, tags, **args) failed", "'wide'"]),
        ({"model__kind": "own.py:Flat"}, ["Flat on a frame", "must return logits of shape (1, 1,"]),
        ({"model__kind": "own.py:Failing"}, ["Failing on", "own.py, line ", "no_such_method"]),
        ({"training__loss": "own.py:Mean"}, ["Mean()", "one loss a sample, (1,), not ()"]),
        ({"training__loss": "own.py:Detached"}, ["the loss has no gradient"]),
        ({"training__loss": "own.py:Learning"}, ["Learning: a loss is not trained"]),
        ({"model__kind": "own.py:InPlace"}, ["the backward pass failed", "inplace"]),
        ({"training__init": "own.py"}, ["training.init", "own.py: it is no checkpoint"]),
    ],
)
def test_a_faulty_class_is_named_before_the_first_step(cli, keys, parts):
    Path("typo.py").write_text("class Net(:")
    refused(cli("train", config(**OWN | keys), "-o", "run"), *parts)
    assert not Path("run/metrics.csv").exists() or not logged("run")
