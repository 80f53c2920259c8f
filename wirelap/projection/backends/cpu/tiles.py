"""Copies between tensors of any strides and tiles, whose rows are `lanes` columns side by side.

The arithmetic sees only tiles, so it is written once for every layout and floating type.
"""

from typing import NamedTuple

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item, load, store
from wirelap.projection.backends.cpu.memory import Array, Shape
from wirelap.projection.backends.cpu.simd import filled, transposed
from wirelap.projection.backends.cpu.threads import ranges, threads_for
from wirelap.projection.plan import Plan

BUFFER = 1024  # elements of the cell tensor that are staged at a time, in L1
BAND = 1024  # the most columns that are handled in one pass over the cells


class Task(NamedTuple):
    part: int  # which of the ranges of cells this is
    first_cell: int
    last_cell: int
    first_tile: int
    last_tile: int
    band: int  # tiles in one pass over the cells


def lanes_for(plan: Plan, columns: int) -> int:
    # An index with fewer entries than rows would spend its time on copying rows that it never uses.
    if columns <= 2 or plan.planes * plan.cells < plan.size // 2:
        return 1
    return 8 if columns <= 16 else 32


def tasks_for(plan: Plan, shape: Shape, lanes: int, by_cells: bool = False) -> list[Task]:
    """Share out the cells, so that each thread streams its own memory; or, if few, the tiles."""
    _, step, _, _, columns = shape
    tiles = -(-columns // lanes)
    band = 1 if step == 1 or lanes == 1 else min(tiles, BAND // lanes)
    threads = threads_for(plan.planes * plan.cells * columns)
    most = threads if by_cells else max(1, plan.planes * plan.cells // (8 * plan.size))
    parts = 1 if most < threads <= tiles else min(threads, most)
    return [
        Task(part, *cells, *own, band)
        for part, cells in enumerate(ranges(plan.cells, parts))
        for own in ranges(tiles, 1 if by_cells else threads // parts)
    ]


@helper
def locate(offsets: Array, shape: Shape, first: int, count: int) -> None:
    """List the offsets of `count` columns from `first` on; -1 for those past the last."""
    for i in range(count):
        column = first + i
        offset = column // shape[3] * shape[0] + column % shape[3] * shape[2]
        offsets[i] = offset if column < shape[4] else -1


@helper
def _spaced(offsets: Array, at: int, gap: int) -> bool:
    """Whether eight columns exist and lie `gap` apart."""
    regular = item(offsets, at + 7) >= 0
    for lane in range(1, 8):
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
            if _spaced(offsets, here, 1):
                for row in range(rows):
                    store(tile, into + row * lanes, load(source, start + row * step, 8))
                continue
            if _spaced(offsets, here, 0):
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
        if lanes > 1 and _spaced(offsets, here, 1):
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
