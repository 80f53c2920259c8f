"""How wide the pair kernels' tiles are, and which thread takes which."""

from collections import deque
from itertools import pairwise
from math import gcd
from typing import Any

import numpy as np

from wirelap.projection.backends.compiling import register_bytes
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.coincidence.plan import FIELDS, MANY, ROWS, Visits
from wirelap.projection.backends.cpu.memory import Array, Shape, aligned
from wirelap.projection.backends.runs import LONGEST

Cut = tuple[int, int, int, int]  # a range of rows, and the range of their visits
Task = tuple[int, int, int, int, int]  # a tile and a cut
Shares = tuple[Visits, int, int, list[Cut], int]  # the order, lanes, tiles, cuts and threads
Scratch = tuple[Array, Array]  # a thread's tables, and what `count_lit` fills for two frames


def _lanes_for(order: Visits, columns: int, itemsize: int) -> int:
    """As many columns as suit the registers, unless there are only a few."""
    registers = 4 if order.width == 1 else 8 // order.width
    most = min(64, registers * register_bytes() // itemsize)
    if columns == 1 and order.width == 1 and len(order.slots) >= MANY:
        return 1
    return 8 if columns <= min(16, most // 2) else most


def _cuts(order: Visits, parts: int) -> list[Cut]:
    """Ranges of rows that hold equal shares of the work."""
    groups, size = order.groups, len(order.occupied)
    cuts = np.searchsorted(groups, np.arange(parts) * groups[-1] // parts).tolist()
    return [
        (min(a * ROWS, size), min(b * ROWS, size), int(groups[a]), int(groups[b]))
        for a, b in pairwise([*cuts, len(groups) - 1])
    ]


def shared_out(order: Visits, shape: Shape, itemsize: int) -> Shares:
    lanes = _lanes_for(order, shape[4], itemsize)
    tiles = -(-shape[4] // lanes)
    count = threads.threads_for(len(order.slots) * tiles * lanes // 2)
    if count == 1:
        return order, lanes, tiles, [(0, len(order.occupied), 0, len(order.visits) // FIELDS)], 1
    # Split each tile's rows just enough to give every thread about the same work.
    cuts = _cuts(order, min(count // gcd(tiles, count), -(-8 * count // tiles)))
    return order, lanes, tiles, cuts, count


def _scratch(order: Visits, lanes: int, copies: int, kind: Any) -> Scratch:
    size = len(order.occupied)
    # The last bundle may reach past the last row.
    tables = aligned(copies * LONGEST * (size + order.width) * lanes, kind)
    return tables.reshape(copies, -1), np.empty((2, 2, size + 1), np.int32)


def run_tiles(function: Any, shares: Shares, copies: int, kind: Any, *rest: Any) -> None:
    """Call `function(task, scratch, order, *rest)`, with room for `copies` tables of a `kind`."""
    order, lanes, tiles, cuts, count = shares
    if count == 1:  # The queue would be a tenth of a small call.
        scratch = _scratch(order, lanes, copies, kind)
        for tile in range(tiles):
            function((tile, *cuts[0]), scratch, order[:3], *rest)
        return
    tasks = [(tile, *cut) for cut in cuts for tile in range(tiles)]
    # Neighbouring tiles share cache lines, so a thread takes several at a time.
    queue = deque(threads.ranges(len(tasks), 8 * count))

    def work(_: int) -> None:
        scratch = _scratch(order, lanes, copies, kind)
        for first, stop in threads.drain(queue):
            for task in tasks[first:stop]:
                function(task, scratch, order[:3], *rest)

    threads.run(work, range(count))
