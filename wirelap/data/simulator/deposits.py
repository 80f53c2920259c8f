"""Ionisation before it drifts, and Wire-Cell's files of it."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.data.frames.events import reading
from wirelap.data.frames.npy import read_npy
from wirelap.errors import InputError

Floats = NDArray[np.float64]
_NAME = re.compile(r"depo_data_(0|[1-9][0-9]{0,17})\.npy")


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
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file, reading(path):
        if not zipfile.is_zipfile(file):
            raise InputError("it is not an npz file, or is truncated")
        with zipfile.ZipFile(file) as archive:
            yield archive


def _array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """An array of the file; empty if there is none of that name."""
    try:
        info = archive.getinfo(f"{name}.npy")
    except KeyError:
        return np.zeros(0)
    with archive.open(info) as stream:
        return read_npy(stream, name, info.file_size)


def list_deposits(path: Path) -> list[int]:
    """The number n of each `depo_data_<n>` in a file."""
    with _opened(path) as archive:
        names = map(_NAME.fullmatch, archive.namelist())
        numbers = sorted(int(name[1]) for name in names if name)
        if not numbers:
            raise InputError("it has no array named depo_data_<n>")
    return numbers


def read_deposits(path: Path, number: int) -> Deposits:
    """One set of deposits, stored as `(n, 7)` or `(7, n)`."""
    name = f"depo_data_{number}"
    with _opened(path) as archive:
        data, info = _array(archive, name), _array(archive, f"depo_info_{number}")
        if data.ndim != 2 or 7 not in data.shape or data.dtype.kind not in "iuf":
            raise InputError(f"{name} must be numbers of shape (n, 7) or (7, n), not {data.shape}")
        if data.shape == (7, 7) and info.shape not in ((4, 7), (7, 4)):
            raise InputError(f"{name} is 7 x 7, and no depo_info_{number} tells its orientation")
        if data.shape[1] != 7 or (info.shape == (4, 7) and len(data) == 7):
            data, info = data.T, info.T
        if not np.isfinite(data).all():
            raise InputError(f"{name} holds NaN or infinity")
    # A drifted deposit is stored with its ancestors, whose generation is above 0.
    if info.shape == (len(data), 4):
        data = data[info[:, 2] == 0]
    data = data.astype(np.float64)
    # Wire-Cell counts an electron's charge as negative, but not every producer does.
    return Deposits(
        data[:, 0] / 1000, abs(data[:, 1]), data[:, 2:5], abs(data[:, 5:]), np.zeros((len(data), 3))
    )
