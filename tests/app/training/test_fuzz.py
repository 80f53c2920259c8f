"""Whatever a config or a run's folder holds, a command works, or exits with 2 and one message."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import wirelap as wl
from tests.app.training.helpers import config, logged, refused, weights
from tests.fuzzing import mistyped, mutated, mutated_member, trials
from wirelap.configs.training import TrainingConfig, read_training

OWN = {"model__kind": "own.py:Net", "model__args__hidden": 3, "training__loss": "own.py:Dice"}
SHORT = {"simulation__ticks": 16, "training__steps": 1, "training__validation_events": 1}
NAMES = ["", ".", "/", "~nobody-at-all/x", "*", "**", "[", "{plane}", "a\0b", "x" * 300]
NAMES += ["own.py", "small.toml", "train.toml", "run", "all"]
CLASSES = [":", ":Net", "own.py:", "own.py:torch", "own.py:Net.forward", ".own:Net", "no.py:Net"]
CLASSES += ["own.py:Net", "own.py:Dice", "own.py:Path", "torch.nn:Linear", "a\0.py:Net"]
CLASSES += ["small.toml:Net", "script.py:Net", "broken.py:Net", "unet", "cell-conv"]
VALUES = [0, -1, 1, 3, 1e-300, 0.5, 1e38, 1e308, 2**31, 2**63, True, [], [[]], [0, 0], [[0, 9]]]


def keys(model=TrainingConfig):
    for name, field in model.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from (f"{name}__{key}" for key in keys(field.annotation))
        else:
            yield name


def works_or_is_refused(done, note):
    assert done.returncode in (0, 2), note
    if done.returncode:
        assert done.stderr.count("wirelap: ") - done.stderr.count("wirelap: warning") == 1, note
    return done.returncode == 0


@trials(300, 10_000)
def test_mistyped_configs_read_or_are_refused(count):
    clean = Path(
        config(**OWN, data__files=["a-*.h5"], data__ticks=[0, 9], anodes=[[0]])
    ).read_bytes()
    for seed in range(count):
        Path("train.toml").write_bytes(mistyped(clean, random.Random(seed)))
        try:
            read = read_training("train.toml")
        except wl.InputError as error:
            assert str(error).startswith("train.toml: ")
        else:  # as a checkpoint stores it
            assert TrainingConfig.model_validate_json(read.model_dump_json()) == read


@trials(30, 1000)
def test_any_value_of_any_key_trains_or_is_refused(count, cli):
    Path("script.py").write_text("import sys\nsys.exit(0)")
    Path("broken.py").write_bytes(b"class \xff:")
    paths = ["detector", "data__files", "data__truth", "simulation__deposits", "training__init"]
    numbers = [key for key in keys() if key != "training__workers"] + ["model__args__hidden"]
    kinds = [(["model__kind", "training__loss"], CLASSES), (paths, NAMES), (numbers, VALUES)]
    for seed in range(count):
        rng = random.Random(seed)
        key, value = map(rng.choice, kinds[min(seed % 5, 2)])
        settings = SHORT | (OWN if rng.random() < 0.5 else {}) | {key: value}
        shutil.rmtree("run", ignore_errors=True)
        done = cli("train", config(**settings), "-o", "run", "--device", "cpu")
        if works_or_is_refused(done, (key, value)):
            assert all(x.isfinite().all() for x in weights("run").values()), (key, value)


def edited(stored, rng):
    """A checkpoint in which one entry, at any depth, is gone or is something else."""
    key = rng.choice(list(stored) if isinstance(stored, dict) else range(len(stored)))
    if isinstance(inner := stored[key], dict | list) and inner and rng.random() < 0.7:
        edited(inner, rng)
    elif key == "config" and rng.random() < 0.7:
        stored[key] = json.dumps(edited(json.loads(inner), rng), default=str)
    elif rng.random() < 0.3:
        del stored[key]
    else:
        stored[key] = rng.choice([None, -1, 0.5, "x", "a\0", [], [1], {}, {0: 1}, torch.ones(5)])
    return stored


@trials(40, 1000)
def test_a_damaged_run_opens_and_resumes_or_is_refused(count, train, cli):
    train(config(**SHORT, model__kind="unet", model__depth=0), "-o", "clean")
    checkpoint, metrics = Path("run/last.ckpt"), Path("run/metrics.csv")
    for seed in range(count):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("clean", "run")
        rng, generator, kind = random.Random(seed), np.random.default_rng(seed), seed % 6
        if kind == 0:
            metrics.write_bytes(mistyped(metrics.read_bytes(), rng))
        elif kind < 3:
            damage = mutated if kind == 1 else mutated_member
            checkpoint.write_bytes(damage(checkpoint.read_bytes(), generator))
        else:
            torch.save(edited(torch.load(checkpoint), rng), checkpoint)
        before = checkpoint.read_bytes()
        try:
            run = wl.load_run("run")
        except wl.InputError as error:
            assert str(checkpoint) in str(error), seed
        else:
            assert f"step={run.step}" in repr(run) and run.step >= 0
            if kind < 2:  # The file has checksums.
                torch.testing.assert_close(run.network.state_dict(), weights("clean"))
        done = cli("train", "train.toml", "-o", "run", "--resume", "--steps", 2, "--device", "cpu")
        if not works_or_is_refused(done, seed):
            refused(done, "run/")
            assert checkpoint.read_bytes() == before


def test_what_fuzzing_found_is_named(train, cli):
    Path("script.py").write_text("import sys\nsys.exit(0)")
    refused(cli("train", config(model__kind="script.py:Net")), "importing", "it exits")
    for key in ("training.learning_rate", "training.pos_weight", "data.scale"):
        refused(cli("train", config(**{key: 1e39})), key)

    train(config(**SHORT, **OWN), "-o", "run")
    log = Path("run/metrics.csv")
    log.write_text(log.read_text().replace("\n1,", "\n1.0,"))  # as a table of floats is saved
    train("train.toml", "-o", "run", "--resume", "--steps", 2)
    assert logged("run", "step") == [1, 2]

    # The same parameters in another order: the weights go by name, and Adam's moments do not.
    reordered = "        self.first = self._modules.pop('first')\n        self.register_buffer("
    Path("own.py").write_text(
        Path("own.py").read_text().replace("        self.register_buffer(", reordered)
    )
    refused(cli("train", "train.toml", "-o", "run", "--resume", "--steps", 3), "--init")

    Path("small.toml").rename("moved.toml")
    refused(cli("export", "run", "-o", "x.ts"), "run/last.ckpt", "small.toml", "--map")


@pytest.mark.parametrize("name", ["last.ckpt", "metrics.csv", ".lock"])
def test_a_folder_in_place_of_a_file_of_the_run(name, cli):
    Path("run", name).mkdir(parents=True)
    refused(cli("train", config(**SHORT), "-o", "run", "--resume", "--device", "cpu"), name)
