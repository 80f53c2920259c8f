"""A tile of the frame as the table that the pair kernels read, and their results' way back.

Row `extra * size + lowest` of a table is the window of the rows from `lowest` to `lowest + extra`.
"""

import numpy as np

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import load, on_stack, store
from wirelap.projection.backends.cpu.memory import Array, Shape
from wirelap.projection.backends.cpu.sharing import Task
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, plus, where
from wirelap.projection.backends.cpu.tiles import BAND, copy_in, copy_out, locate
from wirelap.projection.backends.runs import LONGEST

# What a tile holds, and so how much care its products need.
NONNEGATIVE, SIGNED, NONFINITE = range(3)
# How rows are joined.
SUM, GREATEST, LEAST = range(3)


@helper
def read_rows(table: Array, frame: Array, shape: Shape, tile: int, size: int, lanes: int) -> None:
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
def count_lit(lit: Array, table: Array, zero: Lanes, lanes: int) -> None:
    """For each row, count the rows before it that are not all 0."""
    lit[0] = count = 0
    for row in range(len(lit) - 1):
        count += anywhere(load(table, row * lanes, zero) != zero)
        lit[row + 1] = count


@helper
def kind_of(table: Array, size: int, zero: Lanes, lanes: int) -> int:
    least = spoilt = zero
    for row in range(size):
        x = load(table, row * lanes, zero)
        least, spoilt = where(x < least, x, least), spoilt + (x - x)
    if anywhere(spoilt != zero):
        return NONFINITE
    return SIGNED if anywhere(least < zero) else NONNEGATIVE


@helper
def joined(join: int, x: Lanes, y: Lanes) -> Lanes:
    """An extreme ignores a NaN in `x`."""
    if join == SUM:
        return plus(x, y)
    return where(x > y, x, y) if join == GREATEST else where(x < y, x, y)


@helper
def fill_windows(table: Array, rows: Array, join: int, size: int, zero: Lanes, lanes: int) -> None:
    """`rows` may be the table's own first rows."""
    for row in range(size):
        window = load(rows, row * lanes, zero)
        store(table, row * lanes, window)
        for extra in range(1, LONGEST):
            window = joined(join, load(rows, min(row + extra, size - 1) * lanes, zero), window)
            store(table, (extra * size + row) * lanes, window)
    # The blank window, whose products change no total.
    store(table, (LONGEST * size - 1) * lanes, zero if join == SUM else filled(zero, np.nan))
