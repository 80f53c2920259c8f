"""What the body of a sweep is given, one block of cells in one tile, and how it reads that."""

from typing import NamedTuple

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item, load, prefetch, size_of, store
from wirelap.projection.backends.cpu.memory import Array, Flat
from wirelap.projection.backends.cpu.simd import Lanes, filled, width

BUFFER = 1024  # the most elements in a block, which is staged in L1
ROOM = BUFFER + 8  # `copy_out` reads eight lanes of each row, even if it has fewer


class Block(NamedTuple):
    entries: Array  # the index, (planes, cells)
    cells: int
    planes: int
    size: int
    start: int
    length: int
    totals: int  # where this tile starts in an array of (parts, tiles, size, lanes)
    opens: bool  # whether it is the task's first block of this tile
    tile: tuple[int, int, int]  # its number, all the columns, and the length of `after`


class Rows(NamedTuple):
    array: Array
    start: int
    step: int


class Stream(NamedTuple):
    """A block's rows, in the tensor itself or staged, and where to prefetch a later block."""

    rows: Rows
    direct: bool
    source: Array
    later: int
    gap: int


@helper
def row_of(block: Block, k: int, i: int) -> int:
    row: int = item(block.entries, k * block.cells + block.start + i)
    return row


@helper
def look_up(rows: Rows, row: int, like: Lanes) -> Lanes:
    return load(rows.array, rows.start + row * rows.step, like)


@helper
def read(stream: Stream, i: int, like: Lanes) -> Lanes:
    """Each cell also prefetches a piece of a later block, so that memory is never idle."""
    # The processor's own prefetcher does as well for narrow tiles.
    for line in range(0, width(like) if width(like) > 8 else 0, 64 // size_of(stream.source)):
        prefetch(stream.source, stream.later + i * stream.gap + line)
    return look_up(stream.rows, i, like)


@helper
def write(stream: Stream, i: int, x: Lanes) -> None:
    store(stream.rows.array, stream.rows.start + i * stream.rows.step, x)


@helper
def wanted(mask: Stream | None, i: int, zero: Lanes) -> Lanes:
    if mask is None:
        return zero == zero
    keep = read(mask, i, zero)
    return keep > filled(keep, 0)


@helper
def weighted(weights: Flat | None, block: Block, k: int, i: int, x: Lanes) -> Lanes:
    """`weights` is from `flat_weights`."""
    if weights is None:
        return x
    array, shape = weights
    return x * filled(x, item(array, k * shape[0] + (block.start + i) * shape[1]))
