"""A run's folder while it trains: the lock that keeps a second run out, and the logs."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from lightning.fabric.loggers.tensorboard import TensorBoardLogger

from wirelap.app.progress import note
from wirelap.errors import InputError
from wirelap.files import replacing

_COLUMNS = ("loss", "held_out_loss", "learning_rate", "seconds")
_HEADER = ",".join(["step", *_COLUMNS]) + "\n"


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Make the folder, and refuse it if another run is training there.

    The system drops this kind of lock when its process ends, however that happens, and a forked
    loader does not inherit it. The empty file that stays means nothing.
    """
    run.mkdir(parents=True, exist_ok=True)
    with (run / ".lock").open("a") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(
                    f"{run}: another `wirelap train` is running in it; name another folder with -o"
                ) from None
            except OSError:
                note(f"{run}: its file system has no locks, so start no second run in it")
        yield


class Logs:
    """The logs that a config asks for, with a row a step from `start` on.

    Rows after `start` are dropped: they are of steps that a kill has undone. Write to them within
    a `with` block.
    """

    def __init__(self, run: Path, loggers: tuple[str, ...], start: int) -> None:
        self._csv = run / "metrics.csv" if "csv" in loggers else None
        if self._csv:
            _cut_csv(self._csv, start)
        self._board, self._thread_hook = None, threading.excepthook
        if "tensorboard" in loggers:
            if find_spec("tensorboard") is None:
                raise InputError("training.loggers needs tensorboard: pip install 'wirelap[train]'")
            self._board = TensorBoardLogger(run, "tensorboard", "", purge_step=start + 1)

    def __enter__(self) -> None:
        # TensorBoard writes on a thread. It hands a full disk's error on to the next call, so
        # that thread's traceback is not needed.
        threading.excepthook = lambda failure: (
            None if isinstance(failure.exc_value, OSError) else self._thread_hook(failure)
        )

    def add(self, step: int, *values: float | None) -> None:
        """Log the loss, the held-out loss or None, the learning rate and the step's seconds."""
        if self._csv:
            with _writing(self._csv), self._csv.open("a") as file:
                print(step, *("" if x is None else f"{x:.9g}" for x in values), sep=",", file=file)
        if self._board:
            named = zip(_COLUMNS, values, strict=True)
            with _writing(self._board.log_dir):
                self._board.log_metrics({name: x for name, x in named if x is not None}, step)

    def __exit__(self, *_: object) -> None:
        try:
            if self._board:
                with _writing(self._board.log_dir):
                    self._board.finalize("success")
        finally:
            threading.excepthook = self._thread_hook


@contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    """Name the log in a failure to write it, which Lightning wraps in a `ValueError`."""
    try:
        yield
    except (OSError, ValueError) as error:
        if not isinstance(cause := error.__cause__ or error, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


def _cut_csv(path: Path, step: int) -> None:
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    header, *rows = text.splitlines(keepends=True) or [_HEADER]
    if header != _HEADER:
        raise InputError(
            f"{path}: training would overwrite it; move it, or name another run with -o"
        )
    whole = (re.fullmatch(r"(\d{1,18})(?:\.0*)?,.*\n", row) for row in rows)
    with replacing(path) as draft:
        kept = [row[0] for row in whole if row and int(row[1]) <= step]
        draft.write_text("".join([_HEADER, *kept]), encoding="utf-8")
