"""What the pair kernels share: a tile of the frame as a table, and the tiles' share-out."""

from functools import cache
from itertools import pairwise
from math import gcd
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import cpu_features, helper
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import load, on_stack
from wirelap.projection.backends.cpu.memory import Array, Shape, aligned
from wirelap.projection.backends.cpu.simd import Lanes, anywhere
from wirelap.projection.backends.cpu.tiles import BAND, copy_in, copy_out, locate
from wirelap.projection.backends.cpu.visits import ROWS, visits_of
from wirelap.projection.plan import Plan

# A tile, a range of rows, and the range of their visits.
Task = tuple[int, int, int, int, int]

# What a tile holds, and so how much care its products need.
NONNEGATIVE, SIGNED, NONFINITE = range(3)


@helper
def fill_table(table: Array, frame: Array, shape: Shape, tile: int, size: int, lanes: int) -> None:
    offsets = on_stack(np.int64, BAND)
    locate(offsets, shape, tile * lanes, lanes)
    copy_in(table, 0, lanes, frame, shape[1], offsets, 0, 0, size)


@helper
def write_rows(
    out: Array, shape: Shape, frame: int, source: Array, size: int, task: Task, lanes: int
) -> None:
    """Copy the task's rows of a tile into one of the frames that are stacked in `out`."""
    offsets, (tile, first, last, _, _) = on_stack(np.int64, BAND), task
    locate(offsets, shape, tile * lanes, lanes)
    copy_out(
        source, first * lanes, lanes, out, shape[1], offsets, 0, frame * size + first, last - first
    )


@helper
def count_lit(lit: Array, x: Array, y: Array, zero: Lanes, lanes: int) -> None:
    lit[0] = 0
    for row in range(len(lit) - 1):
        some = (load(x, row * lanes, zero) != zero) | (load(y, row * lanes, zero) != zero)
        lit[row + 1] = lit[row] + anywhere(some)


@helper
def kind_of(table: Array, size: int, zero: Lanes, lanes: int) -> int:
    kind = NONNEGATIVE
    for row in range(size):
        x = load(table, row * lanes, zero)
        kind = max(kind, SIGNED * anywhere(x < zero), NONFINITE * anywhere(x - x != zero))
    return kind


@cache
def _register_bytes() -> int:
    return 64 if "+avx512f" in cpu_features() else 32


def lanes_for(frame: Tensor, registers: int) -> int:
    """As many columns as fill that many registers, unless there are only a few."""
    few = frame.shape[0] * frame.shape[2] <= 16
    return 8 if few else min(64, registers * _register_bytes() // frame.itemsize)


def _cuts(plan: Plan, parts: int) -> list[tuple[int, int, int, int]]:
    """Ranges of rows, with the ranges of their visits, that hold equal shares of the work."""
    groups = plan.derived(visits_of).groups
    cuts = [
        *np.searchsorted(groups, np.arange(parts) * groups[-1] // parts).tolist(),
        len(groups) - 1,
    ]
    return [
        (min(a * ROWS, plan.size), min(b * ROWS, plan.size), int(groups[a]), int(groups[b]))
        for a, b in pairwise(cuts)
    ]


def run_tiles(
    function: Any, plan: Plan, lanes: int, scratch: list[tuple[int, Any]], *arguments: Any
) -> None:
    """`scratch` lists each thread's arrays, as (size in tiles of the frame, type)."""
    walk, tiles = plan.derived(visits_of)[:4], -(-arguments[1][4] // lanes)
    count = threads.threads_for(len(walk[3]) * tiles * lanes)
    # Split each tile's rows just enough to give every thread the same work.
    cuts = plan.derived(_cuts, 1 if tiles >= 8 * count else count // gcd(tiles, count))
    queue = iter([(tile, *cut) for tile in range(tiles) for cut in cuts])

    def work(_: int) -> None:
        own = [aligned(copies * plan.size * lanes, kind) for copies, kind in scratch]
        arrays = *own, np.empty(plan.size + 1, np.int32)
        for task in queue:
            function(task, arrays, walk, *arguments)

    threads.run(work, range(count))
