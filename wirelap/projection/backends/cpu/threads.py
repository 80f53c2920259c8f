"""Serial kernels on our own threads. Numba's threads survive neither a fork nor other threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

# Element operations below which waking a thread costs more than it saves.
GRAIN = 2**19


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "wirelap")


os.register_at_fork(after_in_child=_pool.cache_clear)


def threads_for(work: int) -> int:
    return 1 if work < GRAIN else min(torch.get_num_threads(), work // GRAIN)


def ranges(count: int, parts: int) -> list[tuple[int, int]]:
    if parts == 1:
        return [(0, count)]
    parts = min(parts, count)
    return [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def run(function: Callable[..., object], tasks: Sequence[object], *shared: object) -> None:
    """Call `function(task, *shared)` for all the tasks at once, the first on this thread."""
    if len(tasks) == 1:
        function(tasks[0], *shared)
        return
    others = [_pool().submit(function, task, *shared) for task in tasks[1:]]
    try:
        function(tasks[0], *shared)
    finally:
        wait(others)
    for other in others:
        other.result()
