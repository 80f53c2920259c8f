"""Serial kernels on several threads. Numba's own survive neither a fork nor other threads."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from multiprocessing import parent_process
from typing import Any

import torch

# Element operations below which waking a thread costs more than it saves.
GRAIN = 2**19


_PROCESS = os.getpid()
_Work = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Work(lambda work: work())


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "wirelap")


@cache
def _team() -> Any:
    """What starts torch's OpenMP threads; None if it has none, or a fork may have lost them."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is None or os.getpid() != _PROCESS or parent_process() is not None:
        return None
    start.argtypes, start.restype = [_Work, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return start


os.register_at_fork(after_in_child=_pool.cache_clear)
os.register_at_fork(after_in_child=_team.cache_clear)


def threads_for(work: int) -> int:
    return 1 if work < GRAIN else min(torch.get_num_threads(), work // GRAIN)


def ranges(count: int, parts: int) -> list[tuple[int, int]]:
    if parts == 1:
        return [(0, count)]
    parts = min(parts, count)
    return [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def run(function: Callable[..., object], tasks: Sequence[object], *shared: object) -> None:
    """Call `function(task, *shared)` for all the tasks at once."""
    if len(tasks) == 1:
        function(tasks[0], *shared)
        return
    others: list[Future[None]] = []
    queue, errors, members = iter(tasks), [], torch.get_num_threads()

    def work() -> None:
        try:
            for task in queue:
                function(task, *shared)
        except BaseException as error:
            errors.append(error)

    # After each of torch's operations its threads spin for milliseconds, and would take the cores
    # from ours. But all of them start together, which is not worth it for a few tasks.
    if 2 * len(tasks) > members and (team := _team()):
        team(_call, work, members, 0)
    else:
        others = [_pool().submit(work) for _ in tasks[1:]]
    work()  # also after the team, since ctypes drops a callback that a signal interrupts
    wait(others)
    if errors:
        raise errors[0]
