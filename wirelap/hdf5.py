"""Opening HDF5 files, for maps, frames and points alike, with errors that name their cause."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from wirelap.errors import InputError


def open_hdf5(path: str | os.PathLike[str]) -> h5py.File:
    """Open a file to read. A refused lock is an `InputError`, to which the caller adds the path."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "unable to lock file" not in str(error):
            raise
        raise InputError(
            "HDF5 cannot lock the file, since another program has it open for writing; "
            "wait for that program, or close it"
            if isinstance(error, BlockingIOError)
            else "HDF5 cannot lock the file, since its file system refuses locks; "
            "set HDF5_USE_FILE_LOCKING=FALSE in the environment"
        ) from None


@contextmanager
def create_hdf5(draft: str | os.PathLike[str], **options: Any) -> Iterator[h5py.File]:
    """Like `h5py.File(draft, "w", **options)`, but a full disk raises a plain `OSError`.

    libhdf5 can crash the process once a write has failed, so it is never told. The failure is
    raised when the next group is made at the top of the file, or else at the end of the block.
    """
    with _Storage(draft, "w+") as storage:
        try:
            with _File(storage, "w", **options) as file:
                file.storage = storage
                yield file
        finally:
            storage.check()


class _Storage(io.FileIO):
    """A file that keeps its first failure to write for later, and then drops what it is given."""

    failure: BaseException | None = None

    def write(self, content: Any, /) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left and not self.failure:
                left = left[super().write(left) :]
        except BaseException as error:  # Ctrl-C too
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0

    def check(self) -> None:
        if self.failure:
            raise self.failure


class _File(h5py.File):  # type: ignore[misc]
    storage: _Storage

    def create_group(self, *args: Any, **options: Any) -> h5py.Group:
        self.storage.check()
        return super().create_group(*args, **options)
