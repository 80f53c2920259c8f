import json
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import torch

import wirelap as wl

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_network"


def test_the_commands_lead_from_a_users_class_to_an_image(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))
    for line in Path("run.sh").read_text().splitlines():
        if words := shlex.split(line, comments=True):
            shorter = ["--steps", 60 if "pretrain.toml" in words else 10] * (words[1] == "train")
            done = cli(*words[1:], *shorter)
            assert words[0] == "wirelap" and done.returncode == 0, done.stderr

    scores = json.loads(Path("runs/tuned/evaluation/scores.json").read_text())["planes"]["W"]
    assert scores["pixel_efficiency"] > 0.7 and scores["pixel_purity"] > 0.7
    frame = next(wl.read_frames("frames/second.h5", ["loose_lf", "tight_lf"]))
    prepared = torch.from_numpy(frame.data * ~frame.dead).unflatten(2, (-1, 4)).mean(3) / 4000
    run = wl.load_run("runs/tuned", model="mine.py:Net")
    with torch.no_grad():
        expected = run.network(prepared[None]).sigmoid()[0, 0]
    for roi in (next(wl.read_frames("roi/second.h5", "roi")), run.predict(frame)):
        np.testing.assert_allclose(roi.data, expected.repeat_interleave(4, 1), atol=1e-5)
    with h5py.File("images/second.h5") as file:
        assert all(len(file[f"{ident}/points"]) > 50 for ident in range(4))
