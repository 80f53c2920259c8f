"""Seeded damage to files, for the tests called `test_fuzz.py`."""

import io
import re
import zipfile

import numpy as np
import pytest

PLANES = {name: {"pitch": 4.7, "angle": a} for name, a in zip("UVW", (35, -35, 0), strict=True)}
VALUES = b"0 -1 1 2 90.0 -90.0 1e-300 1e-4 0.11 1e5 1e9 1e308 nan NaN inf".split()
VALUES += [b"9" * 30, *b'true null "" "\\u0000" [] {} 2147483647'.split()]


def mistyped(content, rng):
    """Text with a number, a line or a few bytes changed. `rng` is a `random.Random`."""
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


def mutated(content, random):
    """A binary file, cut short or with a few bytes changed. `random` is NumPy's."""
    content = bytearray(content)
    # Zero padding, which is most of a small file, would soak up the changes.
    places = np.flatnonzero(np.convolve(np.frombuffer(content, np.uint8) > 0, [1, 1, 1], "same"))
    place = random.choice(places)
    match random.integers(5):
        case 0:
            del content[place:]
        case 1:
            del content[place : place + random.integers(1, 20)]
        case 2:
            content[place] ^= 1 << random.integers(8)
        case 3:
            content[place] = random.choice(list(b"0123456789-(),'fiuOUS<>"))
        case 4:
            content[place : place + 4] = random.bytes(4)
    return bytes(content)


def mutated_member(content, random):
    """A sound zip around a mutated member, which its checksum would otherwise stop."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        victim = random.choice(old.namelist())
        for name in old.namelist():
            new.writestr(
                name, mutated(old.read(name), random) if name == victim else old.read(name)
            )
    return out.getvalue()


def trials(quick, long):
    """Give a test the `count` of its trials, in CI and under `-m long`."""
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.long)])
