"""Runs a serial kernel on several threads at once, for every CPU kernel.

Kernels release the GIL, so plain threads will do. Numba's own parallel loops are not used, because
they survive neither a fork nor calls from several Python threads.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from multiprocessing import parent_process
from typing import Any, NamedTuple

import torch

from wirelap.projection.torch_private import library_path

# Element operations below which waking a thread costs more than it saves.
GRAIN = 2**19

_PROCESS = os.getpid()
_Work = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Work(lambda work: work())


class Task(NamedTuple):
    """What one thread does at a time: a range of cells, or of rows, in a range of tiles."""

    part: int  # the number of that range of cells or rows
    start: int
    stop: int
    first_tile: int
    stop_tile: int


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process ID, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "wirelap")


@cache
def _openmp(process: int) -> tuple[Any, Any] | None:
    """The C functions that start torch's OpenMP threads on a job, and that wait for them.

    None if torch has no such threads, or if a fork may have lost them.
    """
    if process != _PROCESS or parent_process() is not None:
        return None
    try:
        library = ctypes.CDLL(library_path())
        start, end = library.GOMP_parallel_start, library.GOMP_parallel_end
    except (OSError, AttributeError):
        return None
    start.argtypes = [_Work, ctypes.py_object, ctypes.c_uint]
    start.restype = end.restype = None
    return start, end


def threads_for(work: int) -> int:
    """How many threads are worth waking for this many element operations."""
    return 1 if work < GRAIN else min(torch.get_num_threads(), work // GRAIN)


def ranges(count: int, parts: int) -> list[tuple[int, int]]:
    """Cut `range(count)` into at most `parts` nearly equal (start, stop)."""
    if parts == 1:
        return [(0, count)]
    parts = min(parts, count)
    return [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def drain[Item](queue: deque[Item]) -> Iterator[Item]:
    """Take items until none is left. Each goes to one thread only, even without a GIL."""
    while True:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item


def run(function: Callable[..., object], tasks: Sequence[object], *shared: object) -> None:
    """Call `function(task, *shared)` for all the tasks at once, and raise any error of theirs."""
    if len(tasks) == 1:
        function(tasks[0], *shared)
        return
    queue, errors, members = deque(tasks), [], torch.get_num_threads()

    def work() -> None:
        try:
            for task in drain(queue):
                function(task, *shared)
        except BaseException as error:
            errors.append(error)

    # After each of torch's operations its threads spin for milliseconds, and would take the cores
    # from ours. So we borrow them. But all of them wake, which is not worth it for a few tasks.
    if 2 * len(tasks) > members and (openmp := _openmp(os.getpid())):
        start, end = openmp
        # Only the other threads enter through the callback: ctypes would swallow a Ctrl-C that
        # reached this one there. Python looks for signals after a call, so `end` follows `start`.
        try:
            start(_call, work, members)
            work()
        finally:
            end()
    else:
        others = [_pool(os.getpid()).submit(work) for _ in tasks[1:]]
        work()
        wait(others)
    if errors:
        raise errors[0]
