"""Tiny configs, and what the tests read back from a run."""

import csv
import json
import os
import socket
from pathlib import Path

import numpy as np
import torch

from wirelap.models.runs import Checkpoint

SMALL = 'extends = "toy"\nheight = 100.0\nwidth = 60.0\n'
# Anode 7 is wired like anode 0, and anode 5 has other cells.
UNLIKE = SMALL + "anodes = [{ident = 0}, {ident = 5, planes.U.shift = 2.0}, {ident = 7}]"
DEFAULTS = {
    "detector": "small.toml",
    "model.width": 4,
    "model.depth": 1,
    "simulation.ticks": 64,
    "simulation.held_out": 3,
    "training.steps": 4,
    "training.checkpoint_every": 2,
    "training.validation_events": 2,
}
OWN = Path(__file__).with_name("own.py")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
TRAIN = ["-m", "wirelap", "train", "--device", "cpu"]


def config(name="train.toml", **keys):
    """Write a config. `data__rebin=2` is its key `data.rebin`."""
    keys = DEFAULTS | {key.replace("__", "."): value for key, value in keys.items()}
    Path(name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return name


def environment(**changes):
    changes = {"OMP_NUM_THREADS": 1, **ON_LOOPBACK, **changes}
    return os.environ | {name: str(value) for name, value in changes.items()}


def refused(done, *parts):
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert all(part in done.stderr.splitlines()[-1] for part in parts), done.stderr


def logged(run, column="loss"):
    with Path(run, "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def weights(run):
    return Checkpoint.load(run).state["network"]


def assert_same_runs(a, b, tolerance):
    torch.testing.assert_close(weights(a), weights(b), atol=tolerance, rtol=0)
    for column in ("step", "loss", "held_out_loss"):
        np.testing.assert_allclose(logged(a, column), logged(b, column), atol=tolerance, rtol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
