"""Ionisation before it drifts, and Wire-Cell's files of it."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from wirelap.data.frame_events import MAX_ARRAY_BYTES
from wirelap.errors import InputError

Floats = NDArray[np.float64]
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, MemoryError, RuntimeError)


class Deposits(NamedTuple):
    """n clouds of electrons."""

    times: Floats  # (n,) µs
    electrons: Floats  # (n,)
    points: Floats  # (n, 3) mm
    sigmas: Floats  # (n, 2) mm, along the drift and across it
    directions: Floats  # (n, 3) of the track; zero where it is unknown

    def where(self, chosen: NDArray[np.bool_] | slice) -> "Deposits":
        return Deposits(*(values[chosen] for values in self))


@contextmanager
def _opened(path: Path) -> Iterator["NpzFile[np.generic]"]:
    with path.open("rb") as file:
        try:
            with NpzFile(file, allow_pickle=False) as archive:
                if any(member.file_size > MAX_ARRAY_BYTES for member in archive.zip.infolist()):  # type: ignore[union-attr]
                    raise ValueError(f"an array is over the limit of {MAX_ARRAY_BYTES >> 30} GiB")
                yield archive
        except _DAMAGE as error:
            raise InputError(f"{path}: it is no npz file, or is damaged: {error}") from error
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error


def list_deposits(path: Path) -> list[int]:
    """The number n of each `depo_data_<n>` in a file."""
    with _opened(path) as archive:
        names = (re.fullmatch(r"depo_data_(0|[1-9][0-9]{0,17})", name) for name in archive)
        numbers = sorted(int(name[1]) for name in names if name)
        if not numbers:
            raise ValueError("it has no array named depo_data_<n>")
    return numbers


def read_deposits(path: Path, number: int) -> Deposits:
    """One set of deposits, stored as `(n, 7)` or `(7, n)`."""
    name = f"depo_data_{number}"
    with _opened(path) as archive:
        data = np.asarray(archive[name])
        info = np.asarray(archive.get(f"depo_info_{number}", ()))
        if data.ndim != 2 or 7 not in data.shape or data.dtype.kind not in "iuf":
            raise ValueError(f"{name} must be numbers of shape (n, 7) or (7, n), not {data.shape}")
        if data.shape == (7, 7) and info.shape not in ((4, 7), (7, 4)):
            raise ValueError(f"{name} is 7 x 7, and no depo_info_{number} tells its orientation")
        if data.shape[1] != 7 or (info.shape == (4, 7) and len(data) == 7):
            data, info = data.T, info.T
        if not np.isfinite(data).all():
            raise ValueError(f"{name} holds NaN or infinity")
    # A drifted deposit is stored with its ancestors, whose generation is above 0.
    if info.shape == (len(data), 4):
        data = data[info[:, 2] == 0]
    data = data.astype(np.float64)
    # Wire-Cell counts an electron's charge as negative, but not every producer does.
    return Deposits(
        data[:, 0] / 1000, abs(data[:, 1]), data[:, 2:5], abs(data[:, 5:]), np.zeros((len(data), 3))
    )
