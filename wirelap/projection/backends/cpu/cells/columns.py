"""Which columns each tile of a sweep has, so that most tiles are read and written where they are.

Unless `after` is short, no tile spans two values of `before`, and the last tile of each overlaps
the one before it in order to be full. Columns that two tiles share get the same result twice.
"""

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu.memory import Array, Shape
from wirelap.projection.backends.cpu.tiles import BAND, locate, spaced

# The offsets of a band's columns, and then a width for each of its tiles.
OFFSETS = BAND + BAND // 8


def group_of(columns: int, after: int, lanes: int) -> int:
    """How many successive columns are cut into tiles together."""
    return after if 2 * after >= lanes >= 8 else columns


_group_of = helper(group_of)


@helper
def columns_of(tile: int, columns: int, after: int, lanes: int) -> tuple[int, int, int]:
    """A tile's first column, the first that no earlier tile has, and the end of its group."""
    group = _group_of(columns, after, lanes)
    number, within = divmod(tile, -(-group // lanes))
    start, own = number * group, within * lanes
    return start + max(0, min(own, group - lanes)), start + own, start + group


@helper
def band_at(first: int, most: int, columns: int, after: int, lanes: int) -> int:
    """The number of tiles from `first` on that one pass takes: all are of one group."""
    column, _, stop = columns_of(first, columns, after, lanes)
    return min(most, -((column - stop) // lanes))


@subroutine
def locate_tiles(offsets: Array, shape: Shape, first: int, tiles: int, lanes: int) -> None:
    """A tile's width is the number of its columns if they lie side by side, and otherwise 0."""
    for tile in range(tiles):
        column, _, stop = columns_of(first + tile, shape[4], shape[3], lanes)
        locate(offsets[tile * lanes :], (*shape[:4], stop), column, max(8, lanes))
        offsets[BAND + tile] = min(lanes, stop - column) * spaced(offsets, tile * lanes, lanes, 1)
