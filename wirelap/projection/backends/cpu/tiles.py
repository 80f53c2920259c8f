"""Copies between tensors of any strides and tiles, whose rows are `lanes` columns side by side.

The arithmetic sees only tiles, so it is written once for every layout and floating type.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item, load, on_stack, prefetch, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, aligned
from wirelap.projection.backends.cpu.simd import filled, transposed
from wirelap.projection.backends.cpu.threads import ranges, threads_for
from wirelap.projection.plan import Plan

# Planes combined in registers at a time. More would outrun the prefetcher where K is large.
PLANES = 4
BUFFER = 1024  # elements of the cell tensor that are staged at a time, in L1
AHEAD = 64  # cells between the one being read and the one being prefetched
BAND = 1024  # the most columns that are handled in one pass over the cells


class Task(NamedTuple):
    part: int  # which of the ranges of cells this is
    first_cell: int
    last_cell: int
    first_tile: int
    last_tile: int
    band: int  # tiles in one pass over the cells


def unrolled(plan: Plan) -> int:
    """The number of planes, if it is small enough to compile in; otherwise 0."""
    return plan.planes if plan.planes <= PLANES else 0


def _lanes_for(plan: Plan, columns: int) -> int:
    # An index with fewer entries than rows would spend its time on copying rows that it never uses.
    if columns <= 2 or plan.planes * plan.cells < plan.size // 2:
        return 1
    return 8 if columns <= 16 else 32


def shared_out(plan: Plan, shape: Shape, by_cells: bool = False) -> tuple[int, list[Task]]:
    """The lanes of a tile, and a task for each thread: a range of cells or, if few, of tiles."""
    _, step, _, _, columns = shape
    lanes = _lanes_for(plan, columns)
    tiles = -(-columns // lanes)
    band = 1 if step == 1 or lanes == 1 else min(tiles, BAND // lanes)
    threads = threads_for(plan.planes * plan.cells * columns)
    if threads == 1:
        return lanes, [Task(0, 0, plan.cells, 0, tiles, band)]
    most = threads if by_cells else max(1, plan.planes * plan.cells // (8 * plan.size))
    parts = 1 if most < threads <= tiles else min(threads, most)
    return lanes, [
        Task(part, *cells, *own, band)
        for part, cells in enumerate(ranges(plan.cells, parts))
        for own in ranges(tiles, 1 if by_cells else threads // parts)
    ]


def band_for(task: Task, lanes: int, frame: Tensor) -> Array:
    """Room for `repack`."""
    return aligned(0 if lanes == 1 else task.band * frame.shape[1] * lanes, NUMPY[frame.dtype])


@helper
def locate(offsets: Array, shape: Shape, first: int, count: int) -> None:
    """List the offsets of `count` columns from `first` on; -1 for those past the last."""
    for i in range(count):
        column = first + i
        offset = column // shape[3] * shape[0] + column % shape[3] * shape[2]
        offsets[i] = offset if column < shape[4] else -1


@helper
def spaced(offsets: Array, at: int, count: int, gap: int) -> bool:
    """Whether `count` columns exist and lie `gap` apart."""
    regular: bool = item(offsets, at + count - 1) >= 0
    for lane in range(1, count):
        regular &= item(offsets, at + lane) == item(offsets, at) + lane * gap
    return regular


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
    for group in range(0, lanes, 8):
        here, into, done = at + group, to + group, 0
        if lanes > 1:
            start = item(offsets, here) + first * step
            if spaced(offsets, here, 8, 1):
                for row in range(rows):
                    store(tile, into + row * lanes, load(source, start + row * step, 8))
                continue
            if spaced(offsets, here, 8, 0):
                for row in range(rows):
                    store(tile, into + row * lanes, load(source, start + row * step, 1))
                    x = item(tile, into + row * lanes)
                    store(tile, into + row * lanes, filled(load(tile, into, 8), x))
                continue
            if item(offsets, here + 7) < 0:
                for row in range(rows):
                    store(tile, into + row * lanes, filled(load(tile, into, 8), 0))
            elif step == 1:
                done = rows // 8 * 8
                for row in range(0, done, 8):
                    block = transposed(
                        (
                            load(source, item(offsets, here) + first + row, 8),
                            load(source, item(offsets, here + 1) + first + row, 8),
                            load(source, item(offsets, here + 2) + first + row, 8),
                            load(source, item(offsets, here + 3) + first + row, 8),
                            load(source, item(offsets, here + 4) + first + row, 8),
                            load(source, item(offsets, here + 5) + first + row, 8),
                            load(source, item(offsets, here + 6) + first + row, 8),
                            load(source, item(offsets, here + 7) + first + row, 8),
                        )
                    )
                    for i in range(8):
                        store(tile, into + (row + i) * lanes, block[i])
        for lane in range(min(lanes, 8)):
            offset = item(offsets, here + lane)
            for row in range(done, rows if offset >= 0 else 0):
                store(
                    tile, into + row * lanes + lane, load(source, offset + (first + row) * step, 1)
                )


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
    for group in range(0, lanes, 8):
        here, base, done = at + group, start + group, 0
        if lanes > 1 and spaced(offsets, here, 8, 1):
            to = item(offsets, here) + first * step
            for row in range(rows):
                store(out, to + row * step, load(tile, base + row * lanes, 8))
            continue
        if lanes > 1 and step == 1:
            done = rows // 8 * 8
            for row in range(0, done, 8):
                corner = base + row * lanes
                block = transposed(
                    (
                        load(tile, corner, 8),
                        load(tile, corner + lanes, 8),
                        load(tile, corner + 2 * lanes, 8),
                        load(tile, corner + 3 * lanes, 8),
                        load(tile, corner + 4 * lanes, 8),
                        load(tile, corner + 5 * lanes, 8),
                        load(tile, corner + 6 * lanes, 8),
                        load(tile, corner + 7 * lanes, 8),
                    )
                )
                for lane in range(8):
                    if item(offsets, here + lane) >= 0:
                        store(out, item(offsets, here + lane) + first + row, block[lane])
        for lane in range(min(lanes, 8)):
            offset = item(offsets, here + lane)
            for row in range(done, rows if offset >= 0 else 0):
                store(out, offset + (first + row) * step, load(tile, base + row * lanes + lane, 1))


@helper
def upcoming(
    offsets: Array, tile: int, tiles: int, lanes: int, start: int, step: int
) -> tuple[int, int]:
    """Where a later block starts and how far apart its pieces are, in the order of memory."""
    first, later = item(offsets, tile * lanes), (start + AHEAD) * step
    if step == 1 and lanes > 1:
        return first + later, item(offsets, tile * lanes + 1) - first
    if step <= tiles * lanes:  # The band is all of each row, so one stream serves every tile.
        return item(offsets, 0) + later + tile * BUFFER, lanes
    return first + later, step


@helper
def fetch_ahead(source: Array, block: tuple[int, int], i: int, lanes: int) -> None:
    """Prefetch a piece of the `upcoming` block for each cell, so that memory is never idle."""
    if lanes * lanes == BUFFER:
        prefetch(source, block[0] + i * block[1])
        prefetch(source, block[0] + i * block[1] + 16)


@helper
def repack(
    packed: Array, frame: Array, shape: Shape, size: int, first: int, tiles: int, lanes: int
) -> tuple[Array, int, int]:
    """Where a band's rows are to be read: an array, the first row's offset, and their step."""
    offsets = on_stack(np.int64, BAND)
    locate(offsets, shape, first * lanes, tiles * lanes)
    if lanes == 1:
        return frame, item(offsets, 0), shape[1]
    for tile in range(tiles):
        copy_in(packed, tile * size * lanes, lanes, frame, shape[1], offsets, tile * lanes, 0, size)
    return packed, 0, lanes
