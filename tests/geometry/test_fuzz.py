"""Each mutated file either reads or raises InputError with its name. Warnings are failures."""

import bz2
import gzip
import json
import random
import re
from pathlib import Path

import pytest

import wirelap as wl
from tests.geometry.detectors import dump, random_face, store
from wirelap.geometry import limits, summarize

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*channel IDs differ")
STORED = Path(__file__).parent / "map_v1.h5"
JSON = json.dumps(store({0: {0: random_face(2)}}), indent=0).encode()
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
    "w.txt": dump({0: random_face(2)}).encode(),
    "whole.toml": CONFIG,
    "extends.toml": b'extends = "base.toml"' + CHANGES,
    "wires.toml": b'wires = "base.json"' + CHANGES,
    "map.h5": STORED.read_bytes(),
}
VALUES = b"0 -1 1 2 90.0 -90.0 1e-300 1e-4 0.11 1e5 1e9 1e308 nan NaN inf".split()
VALUES += [b"9" * 30, *b'true null "" "\\u0000" [] {} 2147483647'.split()]


def mutate(content, rng):
    start = rng.randrange(len(content) + 1)
    stop = start + rng.choice([1, 1, 4, 50])
    numbers = list(re.finditer(rb"-?\d[\d.]*", content))
    kind = rng.randrange(8)
    if kind < 4 and numbers:
        start, stop = rng.choice(numbers).span()
        return content[:start] + rng.choice(VALUES) + content[stop:]
    if kind == 4:
        lines = content.split(b"\n")
        lines[rng.randrange(len(lines))] = rng.choice([b"", rng.choice(lines)])
        return b"\n".join(lines)
    if kind == 5:
        return content[:start] + content[rng.choice([stop, len(content)]) :]
    return content[:start] + rng.randbytes(stop - start) + content[stop:]


@pytest.mark.parametrize("runs", [150, pytest.param(3000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files(name, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 300_000)
    (tmp_path / "base.toml").write_bytes(CONFIG)
    wl.geometry.write_wires(wl.build(tmp_path / "base.toml").layout, tmp_path / "base.json")
    path, refused = tmp_path / name, 0
    for seed in range(runs):
        rng, content = random.Random(seed), SAMPLES[name]
        for _ in range(rng.randint(1, 2) if seed else 0):
            content = mutate(content, rng)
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
