from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import wirelap as wl
from wirelap.models.runs import Checkpoint, load_run

FIXTURES = Path(__file__).parent / "fixtures"
STORED = FIXTURES / "checkpoint-v1.ckpt"


def test_a_checkpoint_of_format_1_opens_and_gives_the_same_result():
    run = load_run(STORED)
    logits = run.network(torch.arange(2 * 252 * 6.0).reshape(1, 2, 252, 6).sin())
    expected = [-3.27169, -3.90817, -2.15767]
    assert logits[0, 0, ::100, 2].tolist() == pytest.approx(expected, abs=1e-4)
    assert run.cells.source == run.config.detector == "toy" and not run.network.training


def test_a_network_pickled_by_the_first_release_gives_the_same_result():
    stored = torch.load(FIXTURES / "network-v0.1.pt", weights_only=False)
    torch.testing.assert_close(stored["network"](stored["frame"]), stored["logits"])


def test_a_damaged_checkpoint_is_refused_or_gives_the_same_weights(tmp_path):
    whole, random, path = STORED.read_bytes(), np.random.default_rng(0), tmp_path / "bad.ckpt"
    expected = Checkpoint.load(STORED).state
    for place in random.integers(len(whole), size=40):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        with suppress(wl.InputError):
            state = Checkpoint.load(path).state
            torch.testing.assert_close(state["network"], expected["network"], atol=0, rtol=0)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "bad.ckpt"
    np.savez(tmp_path / "d.npz", a=np.ones(2))
    for content in (STORED.read_bytes()[:5000], b"", b"step\n", (tmp_path / "d.npz").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(wl.InputError, match=r"bad\.ckpt: it is no checkpoint"):
            load_run(path)
    for content, message in (
        ({"format_version": 99}, "format version is 99"),
        ({"format_version": 2}, "it is damaged"),
        (torch.nn.Linear(1, 1), "it is no checkpoint"),  # a pickled object is never unpickled
    ):
        torch.save(content, path)
        with pytest.raises(wl.InputError, match=message):
            load_run(path)


def test_a_run_names_its_anodes_and_its_network():
    with pytest.raises(wl.InputError, match="toy: no anode 3; it has 0"):
        load_run(STORED, anode=3)
    with pytest.raises(wl.InputError, match=r"its network is .*, not stacked-unet"):
        load_run(STORED, "stacked-unet")
