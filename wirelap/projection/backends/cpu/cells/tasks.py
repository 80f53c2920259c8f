"""Cuts a cell tensor into tiles of columns, and its work into a task for each thread.

Tiles are placed so that most can be read and written where they lie in the tensor. Unless `after`
is short, none spans two values of `before`; and the last tile of each overlaps the one before it,
in order to be full. The columns that two tiles share get the same result twice.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper, register_bytes, subroutine
from wirelap.projection.backends.cpu.memory import Array, Flat
from wirelap.projection.backends.cpu.threads import Task, ranges, threads_for
from wirelap.projection.backends.cpu.tiles import locate, spaced
from wirelap.projection.plan import Plan

WIDEST = 1024  # the most columns that one pass over the cells takes
OFFSETS = WIDEST + WIDEST // 8  # the length of what `locate_tiles` fills
CACHED = 2**17  # elements below which other widths gain too little to be worth compiling
MANY = 2**15  # cells below which the same is true of tiles of 2 or 4 lanes


class CellSplit(NamedTuple):
    columns: int
    after: int
    lanes: int
    tiles: int
    per_pass: int  # tiles that one pass over the cells takes
    tasks: list[Task]
    totals: int  # the length of an array of (parts, tiles, size, lanes)
    merges: list[tuple[int, int]]  # each thread's range of tiles, when the parts are merged


def _group_of(columns: int, after: int, lanes: int) -> int:
    """How many successive columns are cut into tiles together: one `before`'s, or all."""
    return after if 2 * after >= lanes >= 8 else columns


_compiled_group_of = helper(_group_of)


@helper
def columns_of(tile: int, columns: int, after: int, lanes: int) -> tuple[int, int, int]:
    """A tile's first column, the first that no earlier tile has, and the end of its group."""
    group = _compiled_group_of(columns, after, lanes)
    number, within = divmod(tile, -(-group // lanes))
    start, own = number * group, within * lanes
    return start + max(0, min(own, group - lanes)), start + own, start + group


@subroutine
def locate_tiles(offsets: Array, tensor: Flat, first: int, tiles: int, lanes: int) -> None:
    """List the offsets of the columns of some tiles. From `offsets[WIDEST]` on, put each tile's
    number of columns if they lie side by side, and otherwise 0."""
    for tile in range(tiles):
        column, _, stop = columns_of(first + tile, tensor.columns, tensor.after, lanes)
        own = offsets[tile * lanes :]
        locate(own, tensor, column, stop, max(8, lanes))
        offsets[WIDEST + tile] = min(lanes, stop - column) * spaced(own, lanes, 1)


def _lanes_for(cells: int, columns: int, after: int, lengthwise: bool, dtype: torch.dtype) -> int:
    """`lengthwise` says that each column is contiguous, as with `dim=-1`."""
    # On a ProtoDUNE anode, 8 lanes take 16 to 64% longer for two columns, and 4 to 20% for four.
    if columns <= 4 and cells >= MANY:
        return 4 if columns == 3 else columns
    if columns <= 16:
        return 8 if columns > 1 else 1
    lanes = 128 // accumulator(dtype).itemsize
    if cells * columns < CACHED:
        return lanes
    # A wide tile would then be read from many places at once, and memory serves only a few well.
    if lengthwise or 1 < after <= lanes // 2:
        return 8
    # Twice the lanes take a quarter less time for each, if they fit in the registers. That pays
    # unless many more of them are spare.
    across = -(-_group_of(columns, after, lanes) // lanes)
    return lanes if register_bytes() < 64 or (across % 2 and across < 9) else 2 * lanes


@lru_cache(256)
def _split(
    sizes: tuple[int, ...], lengthwise: bool, dtype: torch.dtype, threads: int, by_cells: bool
) -> CellSplit:
    planes, cells, size, columns, after = sizes
    # An index with fewer entries than rows would spend its time on copying rows that it never uses.
    few = planes * cells < size // 2
    lanes = 1 if few else _lanes_for(cells, columns, after, lengthwise, dtype)
    group = _group_of(columns, after, lanes)
    across = -(-group // lanes)
    tiles = columns // group * across
    # A pass that takes all of each cell's columns reads memory in order. If they are too many,
    # narrower passes at least leave the totals in the cache.
    wide = across if across * lanes <= WIDEST else WIDEST // 2 // lanes
    per_pass = 1 if lengthwise or lanes == 1 else wide
    # Each range of cells needs totals of its own, which pays only if the cells far outnumber the
    # rows. So the threads share out the passes instead, if those come out even.
    most = threads if by_cells else max(1, planes * cells // (8 * size))
    passes = 0 if by_cells else -(-tiles // per_pass)
    even = passes >= 8 * threads or (passes > 0 and passes % threads == 0)
    parts = ranges(cells, 1 if even or most < threads <= tiles else min(threads, most))
    shares = ranges(tiles, 1 if by_cells else threads // len(parts))
    tasks = [Task(i, *part, *share) for i, part in enumerate(parts) for share in shares]
    totals = len(parts) * tiles * size * lanes
    merges = ranges(tiles, min(threads, threads_for(totals)))
    return CellSplit(columns, after, lanes, tiles, per_pass, tasks, totals, merges)


def split_cells(plan: Plan, values: Tensor, by_cells: bool = False) -> CellSplit:
    """The tiles and tasks for a cell tensor. With `by_cells`, no two tasks share a cell."""
    (before, cells, after), (outer, stride, _) = values.shape, values.stride()
    lengthwise = stride == 1 or (after == 1 and 0 < stride < outer)
    # Moving a cell costs about as much as a plane does, and fewer columns as much as eight.
    threads = threads_for((plan.planes + 1) * cells * max(before * after, 8))
    sizes = plan.planes, cells, plan.size, before * after, after
    return _split(sizes, lengthwise, values.dtype, threads, by_cells)
