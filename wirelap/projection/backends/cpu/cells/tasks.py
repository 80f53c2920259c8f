"""How a sweep is cut up: the width of a tile, and each thread's cells and tiles."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cpu.cells.columns import group_of
from wirelap.projection.backends.cpu.threads import ranges, threads_for
from wirelap.projection.backends.cpu.tiles import BAND
from wirelap.projection.plan import Plan

# Its number; which of the ranges of cells it has; its first and last cell; its first and last tile.
Task = tuple[int, int, int, int, int, int]

CACHED = 2**20  # elements below which other widths gain too little to be worth compiling
MANY = 2**15  # and cells, for tiles of 2 or 4 lanes


class Shares(NamedTuple):
    lanes: int
    tiles: int
    band: int  # tiles in one pass over the cells
    tasks: list[Task]
    totals: int  # the length of an array of (ranges of cells, tiles, size, lanes)
    merges: list[tuple[int, int]]  # each thread's tiles of those totals


def _lanes_for(cells: int, columns: int, after: int, lengthwise: bool, dtype: torch.dtype) -> int:
    if columns <= 4 and cells >= MANY:
        return 4 if columns == 3 else columns
    if columns <= 16:
        return 8 if columns > 1 else 1
    lanes = 128 // accumulator(dtype).itemsize
    if cells * columns < CACHED:
        return lanes
    # Wide tiles would then be many streams, and memory serves only a few well.
    if lengthwise or 1 < after <= lanes // 2:
        return 8
    return lanes if group_of(columns, after, lanes) % (2 * lanes) else 2 * lanes


@lru_cache(256)
def _shares(
    planes: int,
    cells: int,
    size: int,
    columns: int,
    after: int,
    lengthwise: bool,
    dtype: torch.dtype,
    threads: int,
    by_cells: bool,
) -> Shares:
    # An index with fewer entries than rows would spend its time on copying rows that it never uses.
    few = planes * cells < size // 2
    lanes = 1 if few else _lanes_for(cells, columns, after, lengthwise, dtype)
    group = group_of(columns, after, lanes)
    across = -(-group // lanes)
    tiles = columns // group * across
    # Whole rows are one stream. If they must be cut, shorter pieces leave the totals in the cache.
    wide = across if across * lanes <= BAND else BAND // 2 // lanes
    band = 1 if lengthwise or lanes == 1 else wide
    # Each range of cells needs a frame of its own, which pays only if the cells far outnumber it.
    most = threads if by_cells else max(1, planes * cells // (8 * size))
    bands = 0 if by_cells else -(-tiles // band)
    even = bands >= 8 * threads or (bands > 0 and bands % threads == 0)
    parts = ranges(cells, 1 if even or most < threads <= tiles else min(threads, most))
    pieces = [
        (part, *own_cells, *own_tiles)
        for part, own_cells in enumerate(parts)
        for own_tiles in ranges(tiles, 1 if by_cells else threads // len(parts))
    ]
    tasks, totals = (
        [(i, *piece) for i, piece in enumerate(pieces)],
        len(parts) * tiles * size * lanes,
    )
    return Shares(
        lanes, tiles, band, tasks, totals, ranges(tiles, min(threads, threads_for(totals)))
    )


def shared_out(plan: Plan, values: Tensor, by_cells: bool = False) -> Shares:
    """A task for each thread: a range of the cells or, if they are few, of the tiles."""
    (before, cells, after), (outer, step, _) = values.shape, values.stride()
    lengthwise = step == 1 or (after == 1 and 0 < step < outer)
    columns = before * after
    # Moving a cell costs about as much as a plane does, and fewer columns as much as eight.
    threads = threads_for((plan.planes + 1) * cells * max(columns, 8))
    return _shares(
        plan.planes, cells, plan.size, columns, after, lengthwise, values.dtype, threads, by_cells
    )
