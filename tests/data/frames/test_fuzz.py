"""A mutated frame file either reads or is refused by name."""

import gzip
import io
import zipfile

import numpy as np
import pytest

import wirelap as wl
from wirelap.data import list_frames, write_frames

KINDS = [".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip", ".h5", "inside.tar.gz", "inside.zip"]
DATA = np.arange(40, dtype=np.float32).reshape(2, 4, 5)
FRAMES = [
    wl.Frame(ident, DATA, np.arange(4), DATA[0] % 7 == 0, tags=("gauss1", "raw1"))
    for ident in (1, 2)
]


def mutated(content, random):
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Reading `.npy`", "ignore:.*xz")
@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", KINDS)
def test_mutated_files_read_or_are_refused(kind, count, tmp_path):
    path = tmp_path / f"frames{kind}"
    write_frames(path, FRAMES)
    clean = path.read_bytes()
    refused = 0
    for seed in range(count):
        random = np.random.default_rng(seed)
        if kind == "inside.zip":
            path.write_bytes(mutated_member(clean, random))
        elif kind == "inside.tar.gz":
            path.write_bytes(gzip.compress(mutated(gzip.decompress(clean), random)))
        else:
            path.write_bytes(mutated(clean, random))
        try:
            frames = list(wl.read_frames(path, ["gauss", "raw"], np.arange(4), (0, 5)))
            list_frames(path)
        except wl.InputError as error:
            assert str(error).startswith(f"{path}: ")
            refused += 1
        else:
            assert all(frame.data.shape == DATA.shape for frame in frames)
            if kind in (".tar.gz", ".tar.bz2", ".tar.xz", ".zip"):
                # These have checksums, so what is read must be what was written.
                np.testing.assert_equal([f.data for f in frames], [DATA, DATA], f"seed {seed}")
                np.testing.assert_equal([f.dead for f in frames], [f.dead for f in FRAMES])
    assert refused > count // 10
