"""What the body of a sweep is given, and the helpers with which it reads and writes.

A body does the arithmetic for one block of consecutive cells in one tile of columns. Its `i` counts
the cells of the block, and its `k` the planes of the index.
"""

from typing import Any, NamedTuple

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.loads import item, load, prefetch, size_of, store
from wirelap.projection.backends.cpu.memory import Array, View
from wirelap.projection.backends.cpu.simd import Lanes, filled, lanes_of
from wirelap.projection.backends.cpu.tiles import Rows

BUFFER = 1024  # a block's cells times its lanes, at most; so a copy of it stays in the L1 cache
ROOM = BUFFER + 8  # for such a copy: `copy_out` reads eight lanes of each row, even if it has fewer


class Block(NamedTuple):
    entries: Array  # the index, (planes, cells), flat
    planes: int
    cells: int
    size: int  # the rows of a frame
    repeats: bool  # whether successive cells mostly share their row of the first plane
    start: int  # the block's first cell
    length: int
    totals: int  # where this tile starts in an array of (parts, tiles, size, lanes)
    opens: bool  # whether it is the task's first block of this tile
    columns: tuple[int, int, int]  # the tile's `columns_of`


class Operands(NamedTuple):
    """The tensors of a sweep, with None for those that it lacks.

    A body gets the tile of `frame` as `Rows`, and its block of each of the others as a `Stream`.
    """

    frame: Any = None
    x: Any = None  # a cell tensor to read
    y: Any = None  # another
    mask: Any = None
    out: Any = None  # a cell tensor to write


class Stream(NamedTuple):
    """A block of a cell tensor: in the tensor itself if `direct`, and otherwise in a copy."""

    rows: Rows
    direct: bool
    later: Rows  # a later block in the tensor, to prefetch


@helper
def row_of(block: Block, k: int, i: int) -> int:
    row: int = item(block.entries, k * block.cells + block.start + i)
    return row


@helper
def look_up(rows: Rows, row: int, like: Lanes) -> Lanes:
    return load(rows.array, rows.start + row * rows.stride, like)


@helper
def read(stream: Stream, i: int, like: Lanes) -> Lanes:
    """A cell's values. Also prefetches a piece of a later block, so that memory is never idle."""
    later, lanes = stream.later, lanes_of(like)
    # The processor's own prefetcher does as well for narrow tiles.
    for line in range(0, lanes if lanes > 8 else 0, 64 // size_of(later.array)):
        prefetch(later.array, later.start + i * later.stride + line)
    return look_up(stream.rows, i, like)


@helper
def write(stream: Stream, i: int, x: Lanes) -> None:
    store(stream.rows.array, stream.rows.start + i * stream.rows.stride, x)


@helper
def wanted(mask: Stream | None, i: int, zero: Lanes) -> Lanes:
    """The lanes in which a cell counts."""
    if mask is None:
        return zero == zero
    keep = read(mask, i, zero)
    return keep > filled(keep, 0)


@helper
def weighted(weights: View | None, block: Block, k: int, i: int, x: Lanes) -> Lanes:
    """`x` times the weight of an entry. `weights` is (planes, cells, 1)."""
    if weights is None:
        return x
    array, plane_stride, stride, _, _, _ = weights
    return x * filled(x, item(array, k * plane_stride + (block.start + i) * stride))
