"""Writing files so that a failed run loses nothing. Every writer goes through `replacing`."""

import errno
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wirelap.errors import InputError

_NO_ROOM = ("ENOSPC", "EDQUOT", "EFBIG")  # a full disk, a full quota, `ulimit -f`
_drafts: dict[str, int] = {}  # the folder of each unfinished file, and the process that writes it


def check_output(output: Path, endings: tuple[str, ...], source: Path | None = None) -> None:
    """Refuse an output that has none of these endings, or that is the input."""
    if source and source.exists() and output.exists() and output.samefile(source):
        raise InputError(f"{output}: the output would overwrite the input; choose another name")
    if not output.name.lower().endswith(endings):
        raise InputError(f"{output}: the output's name must end in one of {', '.join(endings)}")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same name, which replaces `path` if the block succeeds.

    A full disk raises an `OSError` that names `path`. Write through Python's own files: torch's
    C++ writers abort the process on a full disk, and for HDF5 there is `hdf5.create_hdf5`.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as folder:
            draft = Path(folder, Path(path).name)
            yield draft
            draft.replace(target)
    except Exception as error:
        # A library that fails to write often fails again as it closes, with an error of its own.
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            if isinstance(cause, OSError) and cause.errno and _is_of_draft(cause):
                raise OSError(cause.errno, os.strerror(cause.errno), str(path)) from None
            cause = cause.__context__
        raise


@contextmanager
def scratch_folder(parent: Path) -> Iterator[str]:
    """A hidden folder in `parent`, which is deleted after the block, or on SIGTERM."""
    with tidy_sigterm(), TemporaryDirectory(prefix=".wirelap-", dir=parent) as folder:
        _drafts[folder] = os.getpid()
        try:
            yield folder
        finally:
            del _drafts[folder]


def _is_of_draft(error: OSError) -> bool:
    if error.filename is None:
        return errno.errorcode.get(error.errno or 0) in _NO_ROOM
    return ".wirelap-" in str(error.filename)


@contextmanager
def tidy_sigterm() -> Iterator[None]:
    """Within this block, SIGTERM deletes the unfinished files before it ends the process.

    `replacing` does this itself, but only the main thread can: it wraps other threads that write
    in this. A program that handles SIGTERM in its own way is left alone.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _delete_drafts_and_die)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is _delete_drafts_and_die:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _delete_drafts_and_die(number: int, _: object) -> None:
    for folder, writer in list(_drafts.items()):
        if writer == os.getpid():  # a forked worker inherits its parent's list
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process survives that signal
