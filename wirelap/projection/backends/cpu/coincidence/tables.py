"""A tile of the frame as the table that the pair kernels read, and their results' way back.

Row `extra * size + lowest` of a table is the window of the rows from `lowest` to `lowest + extra`.
"""

import numpy as np

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu.access import load, on_stack, prefetch, size_of, store
from wirelap.projection.backends.cpu.cells.blocks import Rows, look_up
from wirelap.projection.backends.cpu.coincidence.sharing import Task
from wirelap.projection.backends.cpu.memory import Array, Shape
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, lanes_of, plus, times, where
from wirelap.projection.backends.cpu.tiles import BAND, adjacent, copy_in, copy_out, locate
from wirelap.projection.backends.runs import LONGEST

# What a tile holds, and so how much care its products need.
NONNEGATIVE, SIGNED, NONFINITE = range(3)
# How rows are joined.
SUM, GREATEST, LEAST = range(3)


AHEAD = 24  # rows; those of a long frame are too far apart for the processor to foresee


@helper
def _copy_rows(target: Rows, source: Rows, far: Rows, count: int, zero: Lanes) -> None:
    """`far` is whichever of the two is the frame."""
    for row in range(count):
        for lane in range(lanes_of(zero) - 1, -1, -64 // size_of(far.array)):
            prefetch(far.array, far.start + (row + AHEAD) * far.step + lane)
        store(target.array, target.start + row * target.step, look_up(source, row, zero))


@subroutine
def read_rows(table: Array, frame: Array, shape: Shape, tile: int, size: int, zero: Lanes) -> None:
    offsets, lanes = on_stack(np.int64, BAND), lanes_of(zero)
    locate(offsets, shape, tile * lanes, lanes)
    if adjacent(offsets, 0, lanes):
        far = Rows(frame, offsets[0], shape[1])
        _copy_rows(Rows(table, 0, lanes), far, far, size, zero)
    else:
        copy_in(table, 0, lanes, frame, shape[1], offsets, 0, 0, size)


@subroutine
def write_rows(out: Array, shape: Shape, source: Array, task: Task, zero: Lanes) -> None:
    """Copy the task's rows of a tile into a frame."""
    offsets, lanes, (tile, first, last, _, _) = on_stack(np.int64, BAND), lanes_of(zero), task
    locate(offsets, shape, tile * lanes, lanes)
    if adjacent(offsets, 0, lanes):
        far = Rows(out, offsets[0] + first * shape[1], shape[1])
        _copy_rows(far, Rows(source, first * lanes, lanes), far, last - first, zero)
    else:
        copy_out(source, first * lanes, lanes, out, shape[1], offsets, 0, first, last - first)


@helper
def scale_rows(
    totals: Array, table: Array, occupied: Array, task: Task, zero: Lanes, lanes: int
) -> None:
    """Multiply totals by their own rows. One with no cells keeps its 0, even against a NaN."""
    for row in range(task[1], task[2]):
        if occupied[row]:
            at = row * lanes
            store(totals, at, times(load(table, at, zero), load(totals, at, zero)))


@helper
def count_lit(lit: Array, table: Array, zero: Lanes, lanes: int) -> None:
    """List in `lit[1]` the rows that are not all 0, and count in `lit[0]` those before each row."""
    lit[0, 0] = count = 0
    for row in range(lit.shape[1] - 1):
        lit[1, count] = row
        count += anywhere(load(table, row * lanes, zero) != zero)
        lit[0, row + 1] = count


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
    set_blank(table, size, zero, lanes)


@helper
def set_blank(table: Array, size: int, value: Lanes, lanes: int) -> None:
    """The blank window's products must change no total: 0 if that cannot win, or else NaN."""
    store(table, (LONGEST * size - 1) * lanes, value)
