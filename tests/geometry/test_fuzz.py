"""Each mutated file either reads or raises InputError with its name. Warnings are failures."""

import bz2
import gzip
import json
import random
import re
from pathlib import Path

import pytest

import wirelap as wl
from tests.fuzzing import mistyped, trials
from tests.geometry.detectors import dump, moved, random_face, store
from wirelap.geometry import limits, summarize

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*channel IDs differ")
STORED = Path(__file__).parent / "map_v1.h5"
FACE = random_face(2)
BACK = moved(FACE, lambda end: end * [-1, 1, 1])
JSON = json.dumps(store({0: {0: FACE}}), indent=0).encode()
CONFIG = b"""name = "fuzz"
height = 60.0
width = 40.0
wrapped = true
dead_channels = [1, 2]
planes.U = { pitch = 4.0, angle = 35.0, count = 14, channels = 16, shift = 0.5, back_shift = 0.1 }
planes.V = { pitch = 4.0, angle = -35.0, numbering = [{ start = 3, step = -1 }, { start = 0 }] }
planes.W = { pitch = 4.0, angle = 0.0, offset = [1.0, 2.0], depth = 3.0, first_channel = 100 }
[[anodes]]
ident = 1
position = [1.0, 2.0, 3.0]
[[anodes]]
ident = 2
planes.U.shared_with = 1
"""
CHANGES = b"""
height = 50.0
wrapped = true
planes.U = { pitch = 3.0, angle = 40.0, offset = [1.0, 0.0] }
planes.W = { count = 6, shift = 1.0, depth = 2.0, width = 35.0 }
anodes = [{ ident = 1, position = [0.0, 5.0, 5.0] }]
"""
SAMPLES = {
    "w.json": JSON,
    "w.json.gz": gzip.compress(JSON, mtime=0),
    "w.json.bz2": bz2.compress(JSON),
    "w.txt": dump({0: FACE}).encode(),
    "no-tpc.txt": re.sub(rb"(?m)^(\d+)\t\d+", rb"\1", dump({0: FACE, 1: BACK}).encode()),
    "whole.toml": CONFIG,
    "extends.toml": b'extends = "base.toml"' + CHANGES,
    "wires.toml": b'wires = "base.json"' + CHANGES,
    "map.h5": STORED.read_bytes(),
}


@trials(150, 3000)
@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files(name, count, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 300_000)
    (tmp_path / "base.toml").write_bytes(CONFIG)
    wl.geometry.write_wires(wl.build(tmp_path / "base.toml").layout, tmp_path / "base.json")
    path, refused = tmp_path / name, 0
    for seed in range(count):
        rng, content = random.Random(seed), SAMPLES[name]
        for _ in range(rng.randint(1, 2) if seed else 0):
            content = mistyped(content, rng)
        path.write_bytes(content)
        try:
            if name.endswith(".h5"):
                cells = wl.load(path)
                assert cells.fingerprint == wl.load(STORED).fingerprint
            else:
                cells = wl.build(path, "all", rng.choice(["overlap", "nearest"]))
        except wl.InputError as error:
            assert seed and name in str(error)
            refused += 1
        else:
            assert (cells.planes[cells.cells_chans].T == [0, 1, 2]).all() and (
                cells.areas > 0
            ).all()
            json.dumps(summarize(cells), allow_nan=False)
    assert refused
