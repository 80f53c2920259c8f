"""A mutated frame file either reads or is refused by name."""

import gzip

import numpy as np
import pytest
from compression import zstd

import wirelap as wl
from tests.fuzzing import mutated, mutated_member, trials
from wirelap.data import list_frames, write_frames

KINDS = [".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip", ".h5", "inside.tar.gz", "inside.zip"]
DATA = np.arange(40, dtype=np.float32).reshape(2, 4, 5)
FRAMES = [
    wl.Frame(ident, DATA, np.arange(4), DATA[0] % 7 == 0, tags=("gauss1", "raw1"))
    for ident in (1, 2)
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Reading `.npy`", "ignore:.*xz")
@trials(100, 3000)
@pytest.mark.parametrize("kind", [*KINDS, ".zst.tar"])
def test_mutated_files_read_or_are_refused(kind, count, tmp_path):
    path = tmp_path / f"frames{kind}"
    write_frames(path, FRAMES)
    clean = path.read_bytes()
    if kind == ".zst.tar":  # which is read, but not written
        clean = zstd.compress(clean, options={zstd.CompressionParameter.checksum_flag: 1})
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
            if kind in (".tar.gz", ".tar.bz2", ".tar.xz", ".zst.tar", ".zip"):
                # These have checksums, so what is read must be what was written.
                np.testing.assert_equal([f.data for f in frames], [DATA, DATA], f"seed {seed}")
                np.testing.assert_equal([f.dead for f in frames], [f.dead for f in FRAMES])
    assert refused > count // 10
