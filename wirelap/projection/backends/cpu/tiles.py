"""Copies between tensors of any strides and tiles, for the kernels of `cells/` and `coincidence/`.

A tile is a few neighbouring columns, stored row after row, so that each row is one vector with a
lane for each column. The arithmetic sees only tiles, and so is written once for every layout.
A tile has 1 lane or a multiple of 8; `copy_out` also takes 2 or 4.

`offsets` lists where each of a tile's columns starts in the tensor, with -1 for a lane that lies
past the last column.
"""

from typing import NamedTuple

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu import loads
from wirelap.projection.backends.cpu.loads import item, load, picked, square, store, verbatim
from wirelap.projection.backends.cpu.memory import Array, Flat
from wirelap.projection.backends.cpu.simd import filled, masked, progression, transposed

AHEAD = 24  # rows to prefetch: those of a long frame lie too far apart for the processor to foresee


class Rows(NamedTuple):
    """Row i begins at `array[start + i * stride]`."""

    array: Array
    start: int
    stride: int


@subroutine
def locate(offsets: Array, tensor: Flat, first: int, stop: int, count: int) -> None:
    """Fill in `count` offsets, of the columns from `first` on. There are none from `stop` on."""
    before, after = divmod(first, tensor.after)
    for i in range(count):
        offset = before * tensor.before_stride + after * tensor.after_stride
        offsets[i] = offset if first + i < stop else -1
        before, after = (before, after + 1) if after + 1 < tensor.after else (before + 1, 0)


@helper
def spaced(offsets: Array, count: int, gap: int) -> bool:
    """Whether those of the first `count` columns that exist lie `gap` apart."""
    regular = True
    for lane in range(1, count):
        offset = item(offsets, lane)
        regular &= (offset < 0) | (offset == item(offsets, 0) + lane * gap)
    return regular


@helper
def _adjacent(offsets: Array, count: int) -> bool:
    """Whether the first `count` columns exist and lie side by side."""
    return item(offsets, count - 1) >= 0 and spaced(offsets, count, 1)


@helper
def _copy_adjacent(target: Rows, source: Rows, far: Rows, rows: int, count: int) -> None:
    """Copy `count` columns that lie side by side. `far` is whichever of the two is the tensor."""
    for row in range(rows):
        for lane in range(count - 1, -1, -64 // loads.size_of(far.array)):
            loads.prefetch(far.array, far.start + (row + AHEAD) * far.stride + lane)
        for lane in range(0, count, 8):
            x = verbatim(source.array, source.start + row * source.stride + lane, 8)
            store(target.array, target.start + row * target.stride + lane, x)


@subroutine
def _eight_in(tile: Array, lanes: int, source: Rows, offsets: Array, rows: int) -> None:
    (array, start, stride), places, done = source, load(offsets, 0, 8), rows
    exists = places > filled(places, -1)
    places, first = masked(exists, places), start + max(0, item(offsets, 0))
    if spaced(offsets, 8, 1) and first + (rows - 1) * stride + 8 <= len(array):
        far = Rows(array, first, stride)
        _copy_adjacent(Rows(tile, 0, lanes), far, far, rows, 8)
    elif spaced(offsets, 8, 0):  # One column is broadcast, as in a mask of cells.
        for row in range(rows):
            store(tile, row * lanes, picked(array, first + row * stride, filled(places, 0)))
    else:  # If each column is contiguous, transpose 8 x 8 squares in registers.
        done = rows // 8 * 8 if stride == 1 else 0
        for row in range(0, done, 8):
            turned = transposed(square(array, start + row, places))
            for i in range(8):
                store(tile, (row + i) * lanes, turned[i])
    for row in range(done, rows):
        store(tile, row * lanes, picked(array, start + row * stride, places))
    for row in range(rows if item(offsets, 7) < 0 else 0):
        store(tile, row * lanes, masked(exists, verbatim(tile, row * lanes, 8)))


@helper
def copy_in(tile: Array, lanes: int, source: Rows, offsets: Array, rows: int) -> None:
    """Copy `rows` rows of the columns at `offsets` into a tile. Lanes with no column get 0."""
    far = Rows(source.array, source.start + item(offsets, 0), source.stride)
    if lanes == 1:
        for row in range(rows):
            store(tile, row, verbatim(far.array, far.start + row * far.stride, 1))
    elif lanes > 8 and _adjacent(offsets, lanes):
        _copy_adjacent(Rows(tile, 0, lanes), far, far, rows, lanes)
    else:
        for lane in range(0, lanes, 8):
            _eight_in(tile[lane:], lanes, source, offsets[lane:], rows)


@subroutine
def _eight_out(tile: Array, lanes: int, target: Rows, offsets: Array, rows: int) -> None:
    (array, start, stride), done = target, 0
    if _adjacent(offsets, 8):
        far = Rows(array, start + item(offsets, 0), stride)
        _copy_adjacent(far, Rows(tile, 0, lanes), far, rows, 8)
        return
    if stride == 1:
        done = rows // 8 * 8
        for row in range(0, done, 8):
            turned = transposed(square(tile, row * lanes, progression(lanes)))
            for lane in range(8):
                if item(offsets, lane) >= 0:
                    store(array, start + item(offsets, lane) + row, turned[lane])
    for lane in range(8):
        offset = item(offsets, lane)
        for row in range(done, rows if offset >= 0 else 0):
            store(array, start + offset + row * stride, verbatim(tile, row * lanes + lane, 1))


@helper
def copy_out(tile: Array, lanes: int, target: Rows, offsets: Array, rows: int) -> None:
    """The reverse of `copy_in`."""
    far = Rows(target.array, target.start + item(offsets, 0), target.stride)
    if lanes == 1:
        for row in range(rows):
            store(far.array, far.start + row * far.stride, verbatim(tile, row, 1))
    elif lanes > 8 and _adjacent(offsets, lanes):
        _copy_adjacent(far, Rows(tile, 0, lanes), far, rows, lanes)
    else:
        for lane in range(0, lanes, 8):
            _eight_out(tile[lane:], lanes, target, offsets[lane:], rows)
