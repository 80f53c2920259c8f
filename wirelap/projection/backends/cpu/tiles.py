"""Copies between tensors of any strides and tiles, whose rows are `lanes` columns side by side.

The arithmetic sees only tiles, so it is written once for every layout. `lanes` is 1 or a multiple
of 8, and for `copy_out` also 2 or 4.
"""

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu.access import item, load, picked, square, store, verbatim
from wirelap.projection.backends.cpu.memory import Array, Shape
from wirelap.projection.backends.cpu.simd import filled, masked, progression, transposed

BAND = 1024  # the most columns that are handled in one pass over the cells


@subroutine
def locate(offsets: Array, shape: Shape, first: int, count: int) -> None:
    """List the offsets of `count` columns from `first` on; -1 for those past the last."""
    before, after = divmod(first, shape[3])
    for i in range(count):
        offsets[i] = before * shape[0] + after * shape[2] if first + i < shape[4] else -1
        before, after = (before, after + 1) if after + 1 < shape[3] else (before + 1, 0)


@helper
def spaced(offsets: Array, at: int, count: int, gap: int) -> bool:
    """Whether those of `count` columns that exist lie `gap` apart."""
    regular = True
    for lane in range(1, count):
        offset = item(offsets, at + lane)
        regular &= (offset < 0) | (offset == item(offsets, at) + lane * gap)
    return regular


@helper
def adjacent(offsets: Array, at: int, count: int) -> bool:
    """Whether `count` columns exist and lie side by side."""
    return item(offsets, at + count - 1) >= 0 and spaced(offsets, at, count, 1)


@subroutine
def _eight_in(
    tile: Array,
    to: int,
    lanes: int,
    source: Array,
    step: int,
    offsets: Array,
    first: int,
    rows: int,
) -> None:
    places, done = load(offsets, 0, 8), 0
    exists = places > filled(places, -1)
    places, start = masked(exists, places), max(0, item(offsets, 0)) + first * step
    if spaced(offsets, 0, 8, 1) and start + (rows - 1) * step + 8 <= len(source):
        for row in range(rows):
            store(tile, to + row * lanes, masked(exists, verbatim(source, start + row * step, 8)))
        return
    if spaced(offsets, 0, 8, 0):
        done = rows
        for row in range(rows):
            store(tile, to + row * lanes, picked(source, start + row * step, filled(places, 0)))
    elif step == 1:
        done = rows // 8 * 8
        for row in range(0, done, 8):
            block = transposed(square(source, first + row, places))
            for i in range(8):
                store(tile, to + (row + i) * lanes, block[i])
    for row in range(done, rows):
        store(tile, to + row * lanes, picked(source, (first + row) * step, places))
    for row in range(rows if item(offsets, 7) < 0 else 0):
        store(tile, to + row * lanes, masked(exists, verbatim(tile, to + row * lanes, 8)))


@helper
def copy_in(
    tile: Array,
    to: int,
    lanes: int,
    source: Array,
    step: int,
    offsets: Array,
    at: int,
    first: int,
    rows: int,
) -> None:
    """Copy `rows` rows from `first` on, of the columns at `offsets[at:]`. Missing columns are 0."""
    for row in range(rows if lanes == 1 else 0):
        store(tile, to + row, verbatim(source, item(offsets, at) + (first + row) * step, 1))
    for group in range(0, lanes - 1, 8):
        _eight_in(tile, to + group, lanes, source, step, offsets[at + group :], first, rows)


@subroutine
def _eight_out(
    tile: Array,
    start: int,
    lanes: int,
    out: Array,
    step: int,
    offsets: Array,
    first: int,
    rows: int,
) -> None:
    done = 0
    if adjacent(offsets, 0, 8):
        to = item(offsets, 0) + first * step
        for row in range(rows):
            store(out, to + row * step, verbatim(tile, start + row * lanes, 8))
        return
    if step == 1:
        done = rows // 8 * 8
        for row in range(0, done, 8):
            block = transposed(square(tile, start + row * lanes, progression(lanes)))
            for lane in range(8):
                if item(offsets, lane) >= 0:
                    store(out, item(offsets, lane) + first + row, block[lane])
    for lane in range(8):
        offset = item(offsets, lane)
        for row in range(done, rows if offset >= 0 else 0):
            store(out, offset + (first + row) * step, verbatim(tile, start + row * lanes + lane, 1))


@helper
def copy_out(
    tile: Array,
    start: int,
    lanes: int,
    out: Array,
    step: int,
    offsets: Array,
    at: int,
    first: int,
    rows: int,
) -> None:
    """The reverse of `copy_in`."""
    for row in range(rows if lanes == 1 else 0):
        store(out, item(offsets, at) + (first + row) * step, verbatim(tile, start + row, 1))
    for group in range(0, lanes - 1, 8):
        _eight_out(tile, start + group, lanes, out, step, offsets[at + group :], first, rows)
