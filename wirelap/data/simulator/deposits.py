"""Ionisation before it drifts, and Wire-Cell's files of it."""

import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.data.frames.archives import open_tar, open_zip, tar_files
from wirelap.data.frames.events import reading
from wirelap.data.frames.npy import read_npy
from wirelap.errors import InputError
from wirelap.memory import check_memory

Floats = NDArray[np.float64]
_NAME = re.compile(r"depo_(data|info)_(0|[1-9][0-9]{0,17})\.npy")
_LARGEST = np.float64(9e18)  # ns since 1970 fit, and sums of electrons stay within float32


class Deposits(NamedTuple):
    """n clouds of electrons."""

    times: Floats  # (n,) µs
    electrons: Floats  # (n,)
    points: Floats  # (n, 3) mm
    sigmas: Floats  # (n, 2) mm, along the drift and across it
    directions: Floats  # (n, 3) of the track; zero where it is unknown
    tracks: NDArray[np.int64]  # (n,) the track's number; -1 where it is unknown

    def where(self, chosen: NDArray[np.bool_] | slice) -> "Deposits":
        parts: list[Any] = [values[chosen] for values in self]
        return Deposits(*parts)


class DepositFile:
    """The sets of deposits in a tar, zip or npz archive.

    A tar is read once and kept in memory: going back in a compressed one means starting again.

    Attributes:
        sets: the number n of each `depo_data_<n>`.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path}: no such file of deposits")
        self._path = path
        self._zipped: dict[str, str] = {}  # the member of each array
        self._held: dict[str, NDArray[Any]] = {}
        with path.open("rb") as file, reading(path):
            if file.read(2) == b"PK":
                with open_zip(path) as archive:
                    self._zipped |= ((n, m) for m in archive.namelist() if (n := self._new_name(m)))
            else:
                self._hold_tar()
            names = (name.split("_") for name in self._zipped | self._held)
            self.sets = sorted(int(number) for _, kind, number in names if kind == "data")
            if not self.sets:
                raise InputError("it has no array named depo_data_<n>")

    def _new_name(self, member: str) -> str | None:
        """The name of the array of deposits that an archive's member holds, if it is one."""
        path = PurePosixPath(member)
        if not _NAME.fullmatch(path.name):
            return None
        if path.stem in self._held or path.stem in self._zipped:
            raise InputError(f"{path.stem} occurs twice; each set needs its own number")
        return path.stem

    def _hold_tar(self) -> None:
        with open_tar(self._path) as archive:
            for member in tar_files(archive):
                if name := self._new_name(member.name):
                    check_memory(member.size, f"holding {name} (an npz file needs none)")
                    self._held[name] = read_npy(archive.extractfile(member), name, member.size)

    def _array(self, name: str) -> NDArray[Any]:
        """An array of the file; empty if there is none of that name."""
        if name not in self._zipped:
            return self._held.get(name, np.zeros(0))
        with zipfile.ZipFile(self._path) as archive, archive.open(self._zipped[name]) as stream:
            return read_npy(stream, name, archive.getinfo(self._zipped[name]).file_size)

    def read(self, number: int) -> Deposits:
        """One set of deposits, stored as `(n, 7)` or `(7, n)`."""
        name, info_name = f"depo_data_{number}", f"depo_info_{number}"
        with reading(self._path):
            data, info = self._array(name), self._array(info_name)
            if data.ndim != 2 or 7 not in data.shape or data.dtype.kind not in "iuf":
                raise InputError(
                    f"{name} must be numbers of shape (n, 7) or (7, n), not {data.shape}"
                )
            if data.shape == (7, 7) and info.shape not in ((4, 7), (7, 4)):
                raise InputError(f"{name} is 7 x 7, and no {info_name} tells its orientation")
            if data.shape[1] != 7 or (info.shape == (4, 7) and len(data) == 7):
                data, info = data.T, info.T
            if info.shape not in ((len(data), 4), (0,)):
                raise InputError(f"{info_name} must have 4 numbers for each deposit of {name}")
            for array, values in ((name, data), (info_name, info)):
                if not (np.abs(values) < _LARGEST).all():
                    raise InputError(f"{array} holds NaN, infinity or a value over {_LARGEST:g}")
        tracks = np.full(len(data), -1)
        # The columns of info are the track, the particle's code, the generation and the child.
        # A drifted deposit is stored with its ancestors, whose generation is above 0.
        if info.shape == (len(data), 4):
            data, tracks = data[info[:, 2] == 0], info[info[:, 2] == 0, 0].astype(np.int64)
        data, unknown = data.astype(np.float64), np.zeros((len(data), 3))
        # Wire-Cell counts an electron's charge as negative, but not every producer does.
        electrons, sigmas = np.abs(data[:, 1]), np.abs(data[:, 5:])
        return Deposits(data[:, 0] / 1000, electrons, data[:, 2:5], sigmas, unknown, tracks)
