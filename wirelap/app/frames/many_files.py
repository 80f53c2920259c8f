"""Running one command over many frame files, in one process or shared among several tasks.

`check`, `project`, `image` and `predict` each give `each_file` a function that reads a file and
one that works on what was read. Importing this does not import torch.
"""

import errno
import glob
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

import h5py
import typer

from wirelap.app.progress import counted, note, progress
from wirelap.app.tasks import Task, this_task
from wirelap.app.terminal import complaint, printable
from wirelap.data.frames.writer import ENDINGS
from wirelap.errors import InputError
from wirelap.files import check_output

_NAME = "{name}"


@dataclass(frozen=True)
class Job:
    """One input file, and where its result goes. A command that only prints ignores `output`."""

    path: Path
    output: Path


def each_file[Item](
    frames: Sequence[str],
    output: Path | None,
    endings: tuple[str, ...],
    resume: bool,
    read: Callable[[Path], Iterator[Item]],
    work: Callable[[Job, Iterator[Item]], str],
    inputs: Sequence[Path] = (),
    start: Callable[[], object] = lambda: None,
) -> None:
    """Do this task's share of the files. A bad one is named, the rest go on, and the exit is 2.

    Args:
        frames: file names and patterns.
        output: where a file's result goes; `{name}` stands for the file's name.
        endings: those that `output` may have.
        resume: skip files whose output exists. Outputs are renamed into place once whole.
        read: yields a file's items. It runs on a second thread, one item ahead of `work`.
        work: writes a job's output, and returns the text to print.
        inputs: other files that no output may replace.
        start: runs once, while the first item is read. An error here ends the command.
    """
    jobs = _list_jobs(frames, output, endings, inputs)
    # A script that gives each task one file and one output of its own has shared them already.
    plain = len(jobs) == 1 and jobs[0].path == Path(frames[0]) and _NAME not in str(output)
    task = Task() if plain else this_task()
    # Shared out before finished ones are dropped, so that the tasks agree whenever each starts.
    share = jobs[task.rank :: task.count]
    if task.count > 1:
        note(f"Task {task.rank} of {task.count} takes {len(share):,} of the {len(jobs):,} files")
    todo = [job for job in share if not (resume and _is_finished(job.output))]
    if len(todo) < len(share):
        note(f"Skipped {counted(len(share) - len(todo), 'finished file')}")
    failed = _run(todo, read, work, start, show_progress=task.count == 1) if todo else 0
    if failed and len(todo) > 1:
        note(f"wirelap: {failed:,} of {len(todo):,} files failed")
    if task.launcher == "torchrun" and task.count > 1:
        _wait_for_the_others(task)
    if failed:
        raise typer.Exit(2)


def _is_finished(output: Path) -> bool:
    """An output is whole when it gets its name, but a node's crash or a broken copy may cut it.

    HDF5 and zip show that at once. A compressed tar would have to be read to its end, so is not.
    """
    if not output.is_file():
        return False
    whole = output.stat().st_size > 0
    if output.suffix.lower() in (".zip", ".npz"):
        whole = zipfile.is_zipfile(output)
    elif output.suffix.lower() in (".h5", ".hdf5"):
        try:
            h5py.File(output, "r", locking=False).close()
        except OSError as error:
            whole = bool(error.errno)  # It is the system's refusal, and not the content's fault.
    if not whole:
        note(f"{output}: it is damaged or truncated, and is made again")
    return whole


def _list_jobs(
    frames: Sequence[str], output: Path | None, endings: tuple[str, ...], inputs: Sequence[Path]
) -> list[Job]:
    """A job for each file, in the order given. Refuses outputs that would lose any file."""
    patterns = [word for word in frames if glob.escape(word) != word and not Path(word).exists()]
    paths: dict[str, Path] = {}
    for word in frames:
        # A pattern that matches nothing stays, to be named as a missing file.
        matches = glob.glob(word, recursive=True) if word in patterns else []  # noqa: PTH207
        for name in sorted(matches) or [word]:
            paths.setdefault(os.path.abspath(name), Path(name))  # noqa: PTH100
    if output is None:
        return [Job(path, Path(os.devnull)) for path in paths.values()]
    check_output(output, endings)
    if len(paths) > 1 and _NAME not in str(output):
        raise InputError(
            f"{output}: {len(paths):,} files need an output each; put {_NAME} in it, "
            f"as in -o 'out/{_NAME}{endings[0]}'"
        )
    jobs = [Job(path, Path(str(output).replace(_NAME, _name(path)))) for path in paths.values()]
    sources = {_identity(path) for path in (*paths.values(), *inputs)}
    written: dict[object, Path] = {}
    for job in jobs:
        if (identity := _identity(job.output)) in sources:
            raise InputError(
                f"{job.output}: the output would overwrite the input; choose another name"
            )
        if (other := written.setdefault(identity, job.path)) != job.path:
            raise InputError(f"{job.output}: {other} and {job.path} would both be written there")
        # Another task, or a resumed run, would then find other inputs than this one did.
        for pattern in patterns:
            if _matches(job.output, pattern):
                raise InputError(
                    f"{job.output}: the output would match the inputs {pattern}; "
                    "write it to another folder"
                )
    return jobs


def _matches(path: Path, pattern: str) -> bool:
    name, pattern = os.path.abspath(path), os.path.abspath(pattern)  # noqa: PTH100
    if "**" in pattern:  # any number of folders, which `Path.match` does not know
        return fnmatch(name, pattern.replace(f"**{os.sep}", "*"))
    return Path(name).match(pattern)


def _name(path: Path) -> str:
    """`run.7` for `in/run.7.tar.bz2`, and `rec` for the three files `rec-{plane}.h5`."""
    endings = [ending for ending in ENDINGS if path.name.lower().endswith(ending)]
    name = path.name[: -len(endings[0])] if endings else path.stem
    return re.sub(r"[-_.]\{plane\}|\{plane\}[-_.]?", "", name) or name


def _identity(path: Path) -> object:
    """A value that two names of one file share."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


class _ReadAhead[Item]:
    """A file's items. Each is read on the pool's thread while the caller has the one before."""

    def __init__(
        self, pool: ThreadPoolExecutor, read: Callable[[Path], Iterator[Item]], path: Path
    ) -> None:
        def items() -> Iterator[Item]:
            yield from read(path)

        self._pool, self._items = pool, items()
        self._next: Future[Item | None] = pool.submit(next, self._items, None)

    def take(self) -> Item | None:
        item = self._next.result()
        self._next = self._pool.submit(next, self._items, None)
        return item


def _run[Item](
    jobs: list[Job],
    read: Callable[[Path], Iterator[Item]],
    work: Callable[[Job, Iterator[Item]], str],
    start: Callable[[], object],
    show_progress: bool,
) -> int:
    """Work on each job in turn, and count those that fail."""

    def items(reader: _ReadAhead[Item], advance: Callable[[int, None], None]) -> Iterator[Item]:
        for done in count():
            if (item := reader.take()) is None:
                return
            advance(done, None)  # A stream does not tell how many there will be.
            yield item

    failed, pool = 0, ThreadPoolExecutor(1)
    try:
        upcoming = _ReadAhead(pool, read, jobs[0].path)
        start()
        for number, job in enumerate(jobs, 1):
            reader = upcoming
            if number < len(jobs):
                upcoming = _ReadAhead(pool, read, jobs[number].path)
            try:
                with progress(f"File {number} of {len(jobs)}", show_progress) as advance:
                    text = work(job, items(reader, advance))
            except (InputError, OSError, MemoryError) as error:
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise  # Every other file would fail too.
                message = complaint(error)
                named = message.startswith(f"{job.path}: ")
                note(f"wirelap: {message}" if named else f"wirelap: {job.path}: {message}")
                failed += 1
            else:
                print(f"{printable(text)}\n", end="", flush=True)  # in one write, among tasks
    finally:
        pool.shutdown(cancel_futures=True)
    return failed


def _wait_for_the_others(task: Task) -> None:
    """torchrun kills every task once one exits with an error, so they all end together."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    from torch.distributed import DistError
    from torch.distributed.rendezvous import rendezvous

    key = f"wirelap/done/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    # The store closes when torchrun's first node ends, by which time every task has arrived.
    with suppress(DistError):
        store, _, _ = next(rendezvous("env://"))
        # The count runs on through each command of a script.
        everyone = -(-store.add(key, 1) // task.count) * task.count
        while store.add(key, 0) < everyone:
            time.sleep(0.2)
