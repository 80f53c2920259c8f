"""Which columns each tile of a sweep has, so that most tiles are read and written where they are.

Unless `after` is short, no tile spans two values of `before`, and the last tile of each overlaps
the one before it in order to be full. Columns that two tiles share get the same result twice.
"""

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu.access import interleaved, load, picked, store
from wirelap.projection.backends.cpu.memory import Array, Flat, Shape
from wirelap.projection.backends.cpu.simd import Lanes, masked
from wirelap.projection.backends.cpu.tiles import BAND, copy_in, locate, spaced

# The offsets of a band's columns, and then a width for each of its tiles.
OFFSETS = BAND + BAND // 8

Span = tuple[int, int, int]  # a tile's first column in the band; a first row; a number of rows


def group_of(columns: int, after: int, lanes: int) -> int:
    """How many successive columns are cut into tiles together."""
    return after if 2 * after >= lanes >= 8 else columns


_group_of = helper(group_of)


@helper
def columns_of(tile: int, shape: Shape, lanes: int) -> tuple[int, int, int]:
    """A tile's first column, the first that no earlier tile has, and the end of its group."""
    group = _group_of(shape[4], shape[3], lanes)
    number, within = divmod(tile, -(-group // lanes))
    start, own = number * group, within * lanes
    return start + max(0, min(own, group - lanes)), start + own, start + group


@subroutine
def locate_tiles(offsets: Array, shape: Shape, first: int, tiles: int, lanes: int) -> None:
    """A tile's width is the number of its columns if they lie side by side, and otherwise 0."""
    for tile in range(tiles):
        column, _, stop = columns_of(first + tile, shape, lanes)
        locate(offsets[tile * lanes :], (*shape[:4], stop), column, max(8, lanes))
        offsets[BAND + tile] = min(lanes, stop - column) * spaced(offsets, tile * lanes, lanes, 1)


@helper
def stage(
    tile: Array, to: int, lanes: int, few: Lanes | None, source: Flat, offsets: Array, span: Span
) -> None:
    """`copy_in`, also for tiles of 2 or 4 lanes, for which `few` is a vector of that width."""
    array, step, (at, first, rows) = source[0], source[1][1], span
    if few is None:
        copy_in(tile, to, lanes, array, step, offsets, at, first, rows)
    else:
        places, done = load(offsets, at, few), rows // 8 * 8 if step == 1 else 0
        places = masked(places > few, places)
        for row in range(0, done, 8):
            store(tile, to + row * lanes, interleaved(array, first + row, places))
        for row in range(done, rows):
            store(tile, to + row * lanes, picked(array, (first + row) * step, places))
