"""How wide the pair kernels' tiles are, and which thread takes which."""

from itertools import pairwise
from math import gcd
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import register_bytes
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.memory import aligned
from wirelap.projection.backends.cpu.visits import MANY, ROWS, Visits

# A tile, a range of rows, and the range of their visits.
Task = tuple[int, int, int, int, int]


def lanes_for(frame: Tensor, order: Visits) -> int:
    """As many columns as suit the registers, unless there are only a few."""
    registers = 4 if order.width == 1 else 8 // order.width
    most = min(64, registers * register_bytes() // frame.itemsize)
    columns = frame.shape[0] * frame.shape[2]
    if columns == 1 and order.width == 1 and len(order.slots) >= MANY:
        return 1
    return 8 if columns <= min(16, most // 2) else most


def _cuts(order: Visits, parts: int) -> list[tuple[int, int, int, int]]:
    """Ranges of rows, with the ranges of their visits, that hold equal shares of the work."""
    groups, size = order.groups, len(order.occupied)
    if parts == 1:
        return [(0, size, 0, int(groups[-1]))]
    cuts = np.searchsorted(groups, np.arange(parts) * groups[-1] // parts).tolist()
    return [
        (min(a * ROWS, size), min(b * ROWS, size), int(groups[a]), int(groups[b]))
        for a, b in pairwise([*cuts, len(groups) - 1])
    ]


def run_tiles(
    function: Any, order: Visits, lanes: int, scratch: list[tuple[int, Any]], *arguments: Any
) -> None:
    """`scratch` lists each thread's arrays as (size in tiles, type). The result and its shape are
    the first `arguments`."""
    size, tiles = len(order.occupied), -(-arguments[1][4] // lanes)
    count = threads.threads_for(len(order.slots) * tiles * lanes // 2)
    # Split each tile's rows just enough to give every thread the same work.
    cuts = _cuts(order, 1 if tiles >= 8 * count else count // gcd(tiles, count))
    tasks = [(tile, *cut) for cut in cuts for tile in range(tiles)]
    # Neighbouring tiles share cache lines, so a thread takes several at a time.
    queue = iter(threads.ranges(len(tasks), 8 * count))

    def work(_: int) -> None:
        # The last bundle may reach past the last row.
        own = [aligned(copies * (size + order.width) * lanes, kind) for copies, kind in scratch]
        arrays = *own, np.empty((2, size + 1), np.int32)
        for first, stop in queue:
            for task in tasks[first:stop]:
                function(task, arrays, order[:3], *arguments)

    threads.run(work, range(count))
