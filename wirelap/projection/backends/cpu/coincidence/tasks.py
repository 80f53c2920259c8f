"""The one loop of the coincidence kernels: over a task's tiles, on as many threads as pay.

An operation supplies only its `body(job, frame, *rest)`, which does one tile for the task's rows.
Threads take different tiles. Only for the last few do they also share out the rows, since each must
then make the same table.
"""

from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import kernel, register_bytes
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.coincidence.plan import MANY, ROWS, Order
from wirelap.projection.backends.cpu.memory import NUMPY, Array, aligned, flat
from wirelap.projection.backends.cpu.simd import Lanes, zeros_of
from wirelap.projection.backends.cpu.threads import Task, ranges
from wirelap.projection.backends.runs import LONGEST


class Table(NamedTuple):
    """A tile of a frame, as `tables.py` prepares it."""

    windows: Array  # (LONGEST * size, lanes), flat; the first `size` are the tile's own rows
    nonzero: Array  # the rows that are not 0 in every lane, in order
    earlier: Array  # for each row, and for the end, how many of those come before it


class Winners(NamedTuple):
    """Two int32 tiles: the other two rows of the winning cell, for each row and column."""

    kept: Array  # until the cells are known, the winning bundle
    moving: Array


class Job(NamedTuple):
    """A task's work on one tile, and the thread's memory for it."""

    order: Order
    tile: int
    part: int  # the number of this range of rows
    rows: range
    visits: range  # those of these rows
    size: int  # all the rows of the frame
    lanes: int
    width: int  # the rows in a bundle
    adds: bool  # whether a cell's two rows are added, for `combine="sum"`, and not multiplied
    # Three vectors of zeros, whose types tell a load how many lanes to take:
    zero: Lanes  # a row of the tile
    zeros: Lanes  # the rows of a bundle, side by side
    half: Lanes  # as much of those as the registers can hold twice
    first: Table
    second: Table  # of the least windows, or of a second frame
    top: Array  # totals, (size, lanes), flat: sums, or the greatest products
    bottom: Array  # the least products
    high: Winners  # those of `top`. Only a kernel that is `numbered` has room for winners.
    low: Winners  # those of `bottom`


def split_rows(order: Order, frame: Tensor) -> tuple[int, list[Task], int]:
    """The lanes of a tile, the tasks and the number of threads, for a frame."""
    (before, size, after), groups = frame.shape, order.groups
    # As many columns as leave a bundle's totals in registers, unless there are only a few.
    registers = 4 if order.width == 1 else 8 // order.width
    most, columns = min(64, registers * register_bytes() // frame.itemsize), before * after
    single = columns == 1 and order.width == 1 and len(order.bundles) >= MANY
    lanes = 1 if single else 8 if columns <= min(16, most // 2) else most
    tiles = -(-columns // lanes)
    count = threads.threads_for(len(order.bundles) * tiles * lanes // 2)
    if count == 1:
        return lanes, [Task(0, 0, size, 0, tiles)], 1
    # Neighbouring tiles share cache lines, so a task has several; but there are enough tasks for a
    # thread whose tiles are sparse to take more of them.
    spare = tiles % count if tiles < 8 * count else 0
    tasks = [Task(0, 0, size, *own) for own in ranges(tiles - spare, 8 * count)]
    # Cut the rows of the tiles that are left over, to give the threads about as many visits each.
    cuts = min(count // gcd(spare, count), -(-8 * count // tiles))
    starts = groups.searchsorted([groups[-1] * cut // cuts for cut in range(cuts)]).tolist()
    parts = pairwise(sorted({size, *(min(start * ROWS, size) for start in starts)}))
    for i, part in enumerate(parts):
        tasks += [Task(i, *part, tile, tile + 1) for tile in range(tiles - spare, tiles)]
    return lanes, tasks, count


@cache
def _kernel(body: Any, lanes: int, width: int, kind: Any, adds: bool, numbered: bool) -> Any:
    # AVX2 has too few registers for two totals of a bundle, and winners take as many again.
    half = lanes * width // (2 if width == 4 or (numbered and lanes > 8) else 1)
    span = lanes * width

    def loop(task: Any, memory: Array, counts: Array, won: Array, fields: Any, rest: Any) -> None:
        (part, start, stop, first_tile, stop_tile), order = task, Order(*fields)
        # `memory` is cut into tiles of `room` elements: `top`, `bottom`, and then the two tables.
        room, size = len(memory) // (2 * LONGEST + 2), len(order.firsts)
        first = Table(memory[2 * room : (2 + LONGEST) * room], counts[0], counts[1])
        second = Table(memory[(2 + LONGEST) * room :], counts[2], counts[3])
        visits = range(order.groups[-(-start // ROWS)], order.groups[-(-stop // ROWS)])
        sizes = part, range(start, stop), visits, size, lanes, width, adds
        vectors = zeros_of(kind, lanes), zeros_of(kind, span), zeros_of(kind, half)
        arrays: Any = first, second, memory[:room], memory[room : 2 * room]
        winners: Any = Winners(won[0], won[1]), Winners(won[2], won[3])
        for tile in range(first_tile, stop_tile):
            body(Job(order, tile, *sizes, *vectors, *arrays, *winners), *rest)

    loop.__name__ = body.__name__.strip("_")
    return kernel(loop, lanes, width, kind, adds, numbered, module=body.__module__)


def each_tile(
    body: Any, order: Order, frame: Tensor, *rest: Any, adds: bool = False, numbered: bool = False
) -> None:
    """Call the helper `body(job, flat(frame), *rest)` for every tile of the frame.

    `adds` is for `combine="sum"`, and `numbered` for a body that records winners.
    """
    (lanes, tasks, count), kind = split_rows(order, frame), NUMPY[frame.dtype]
    function = _kernel(body, lanes, order.width, kind, adds, numbered)
    size, rest = len(order.firsts), (flat(frame), *rest)
    room = (size + order.width) * lanes  # The last bundle may reach past the last row.

    def work(own: Iterable[Task]) -> None:
        memory, counts = aligned((2 * LONGEST + 2) * room, kind), np.empty((4, size + 1), np.int32)
        won = aligned(4 * room, np.int32).reshape(4, -1) if numbered else counts
        for task in own:
            function(task[:], memory, counts, won, order[:], rest)

    queue = deque(tasks)
    threads.run(work, [tasks] if count == 1 else [threads.drain(queue) for _ in range(count)])
