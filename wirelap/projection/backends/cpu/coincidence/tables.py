"""Makes a tile of the frame into the table that `walk.py` reads, and copies results back.

A window is 1 to `LONGEST` neighbouring rows, joined by their sum, greatest or least. The table has
every window: its row `extra * size + lowest` joins the rows from `lowest` to `lowest + extra`.
"""

import numpy as np

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence.tasks import Job, Table
from wirelap.projection.backends.cpu.loads import load, on_stack, store
from wirelap.projection.backends.cpu.memory import Array, Flat, View
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, plus, times, where
from wirelap.projection.backends.cpu.tiles import Rows, copy_in, copy_out, locate
from wirelap.projection.backends.runs import LONGEST

# What a tile holds, and so how much care its products need.
PLAIN, SIGNED, NONFINITE = range(3)
# How rows, and products, are joined.
SUM, GREATEST, LEAST = range(3)


@helper
def read_tile(tile: Array, view: View, job: Job) -> None:
    """Copy all rows of the job's tile from a frame."""
    frame, offsets = Flat(*view), on_stack(np.int64, 64)
    locate(offsets, frame, job.tile * job.lanes, frame.columns, job.lanes)
    copy_in(tile, job.lanes, Rows(frame.array, 0, frame.stride), offsets, job.size)


@helper
def write_tile(view: View, first: int, tile: Array, rows: range, job: Job) -> None:
    """Copy some rows of a tile into a frame that begins at the row `first` of `view`."""
    out, offsets = Flat(*view), on_stack(np.int64, 64)
    locate(offsets, out, job.tile * job.lanes, out.columns, job.lanes)
    target = Rows(out.array, (first + rows.start) * out.stride, out.stride)
    copy_out(tile[rows.start * job.lanes :], job.lanes, target, offsets, len(rows))


@helper
def combined(x: Lanes, y: Lanes, job: Job) -> Lanes:
    """The product of two rows of a cell. Where the job `adds`, "product" means their sum."""
    return plus(x, y) if job.adds else times(x, y)


@helper
def joined(join: int, x: Lanes, y: Lanes) -> Lanes:
    """An extreme ignores a NaN in `x`."""
    if join == SUM:
        return plus(x, y)
    return where(x > y, x, y) if join == GREATEST else where(x < y, x, y)


@helper
def blank(like: Lanes, job: Job) -> Lanes:
    """The product that changes no sum, and no greatest in a PLAIN tile."""
    return filled(like, -np.inf if job.adds else 0.0)


@helper
def set_blank(windows: Array, value: Lanes, job: Job) -> None:
    """The blank window's products must change no total: 0 or -inf where that cannot win, or NaN."""
    store(windows, (LONGEST * job.size - 1) * job.lanes, value)


@helper
def fill_windows(windows: Array, tile: Array, join: int, job: Job) -> None:
    """`tile` may be the first rows of `windows` itself."""
    size, lanes, zero = job.size, job.lanes, job.zero
    for row in range(size):
        window = load(tile, row * lanes, zero)
        store(windows, row * lanes, window)
        for extra in range(1, LONGEST):
            window = joined(join, load(tile, min(row + extra, size - 1) * lanes, zero), window)
            store(windows, (extra * size + row) * lanes, window)
    set_blank(windows, blank(zero, job), job)


@helper
def fill_table(table: Table, frame: View, join: int, job: Job) -> None:
    read_tile(table.windows, frame, job)
    table.earlier[0] = count = 0
    for row in range(job.size):
        table.nonzero[count] = row
        # In a sum, a row of zeros counts like any other.
        count += job.adds or anywhere(load(table.windows, row * job.lanes, job.zero) != job.zero)
        table.earlier[row + 1] = count
    fill_windows(table.windows, table.windows, join, job)


@helper
def kind_of(table: Table, job: Job) -> int:
    """NONFINITE, SIGNED or else PLAIN. A sum needs no care for a negative value, even -inf."""
    least = spoilt = zero = job.zero
    for row in range(job.size):
        x = load(table.windows, row * job.lanes, zero)
        x = joined(GREATEST, zero, x) if job.adds else x
        least, spoilt = where(x < least, x, least), spoilt + (x - x)
    if anywhere(spoilt != zero):
        return NONFINITE
    return SIGNED if anywhere(least < zero) else PLAIN


@helper
def scale_totals(job: Job) -> None:
    """Combine `top` with the tile, to make mp3. A row with no cells keeps its 0, NaN or not."""
    for row in job.rows:
        if job.order.firsts[row] >= 0:
            at = row * job.lanes
            own = load(job.first.windows, at, job.zero)
            store(job.top, at, combined(own, load(job.top, at, job.zero), job))
