"""The one loop that streams cell tensors: over bands of tiles, then blocks of cells, then tiles.

A kernel supplies only its `body(block, rows, x, y, mask, out, *rest)`, the arithmetic for one block
of one tile. `rows` is that tile of a frame, and the next four are `Stream`s; any may be None.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import item, on_stack
from wirelap.projection.backends.cpu.blocks import BUFFER, ROOM, Block, Rows, Stream
from wirelap.projection.backends.cpu.columns import OFFSETS, columns_of, locate_tiles, stage
from wirelap.projection.backends.cpu.memory import Array, Flat, aligned, flat, flat_index
from wirelap.projection.backends.cpu.simd import Lanes, zeros_of
from wirelap.projection.backends.cpu.tasks import Shares, Task
from wirelap.projection.backends.cpu.tiles import BAND, copy_out
from wirelap.projection.plan import Plan

AHEAD = 2  # blocks between the one being read and the one being prefetched

# A block's first cell and length; its tile's first column in the band; the band's columns; lanes.
Place = tuple[int, int, int, int, int]

_body: Any = None  # each variant of the loop has its own


@helper
def _repack(
    frame: Flat, packed: Array, offsets: Array, height: int, tiles: int, lanes: int, few: Lanes
) -> None:
    for at in range(0, tiles * lanes if lanes > 1 else 0, lanes):
        stage(packed, at * height, lanes, few, frame, offsets, (at, 0, height))


@helper
def _rows(frame: Flat, packed: Array, offsets: Array, height: int, place: Place) -> Rows:
    _, _, at, _, lanes = place
    if lanes == 1:
        return Rows(frame[0], item(offsets, 0), frame[1][1])
    return Rows(packed, at * height, lanes)


@helper
def _stream(cells: Flat, staged: Array, offsets: Array, place: Place, direct: bool) -> Stream:
    (source, shape), (start, length, at, columns, lanes) = cells, place
    first, step = item(offsets, at), shape[1]
    rows = Rows(source, first + start * step, step) if direct else Rows(staged, 0, lanes)
    later = (start + AHEAD * BUFFER // lanes) * step
    if step <= columns:  # The band is all of each row, so one stream serves every tile.
        return Stream(rows, direct, source, item(offsets, 0) + later + at * length, lanes)
    return Stream(rows, direct, source, first + later, step)


@helper
def _input(cells: Flat, staged: Array, offsets: Array, place: Place, few: Lanes) -> Stream:
    """Columns that lie side by side are read where they are. Spare lanes get whatever follows.

    A single column is always contiguous, so that a body can read eight of its cells at once.
    """
    (source, shape), (start, length, at, _, lanes) = cells, place
    end = item(offsets, at) + (start + length - 1) * shape[1] + max(8, lanes)
    direct = item(offsets, BAND + at // lanes) > 0 and end <= len(source)
    direct &= lanes > 1 or shape[1] == 1
    if not direct:
        stage(staged, 0, lanes, few, cells, offsets, (at, start, length))
    return _stream(cells, staged, offsets, place, direct)


@helper
def _output(cells: Flat, staged: Array, offsets: Array, place: Place, stop: int) -> Stream:
    """Spare lanes may spill over the next cells, if the task, which ends at `stop`, has those."""
    start, length, at, _, lanes = place
    width = item(offsets, BAND + at // lanes)
    spills = width == cells[1][1] and start + length + lanes <= stop
    return _stream(cells, staged, offsets, place, width == lanes or spills)


@cache
def _sweeper(make: Callable[..., Any], lanes: int, options: Any, *dtypes: Any) -> Any:
    """`dtypes` are those of the frame, x, y, mask, out and the index, or None."""
    has_frame, has_x, has_y, has_mask, has_out, _ = (dtype is not None for dtype in dtypes)
    _, x_kind, y_kind, _, out_kind, _ = (np.dtype(dtype).type for dtype in dtypes)
    narrow = lanes in (2, 4)

    def loop(
        task: Task,
        rooms: Array,
        index: Array,
        sizes: tuple[int, ...],
        frame: Flat,
        x: Flat,
        y: Flat,
        mask: Flat,
        out: Flat,
        rest: tuple[Any, ...],
    ) -> None:
        number, part, first_cell, last_cell, first_tile, last_tile = task
        planes, cells, size, height, band, all_tiles = sizes
        x_staged, x_offsets = on_stack(x_kind, BUFFER), on_stack(np.int64, OFFSETS)
        y_staged, y_offsets = on_stack(y_kind, BUFFER), on_stack(np.int64, OFFSETS)
        mask_staged, mask_offsets = on_stack(np.uint8, BUFFER), on_stack(np.int64, OFFSETS)
        out_staged, out_offsets = on_stack(out_kind, ROOM), on_stack(np.int64, OFFSETS)
        if has_frame:
            packed, offsets = rooms[number * band * height * lanes :], on_stack(np.int64, OFFSETS)
        few = zeros_of(np.int64, lanes) if narrow else None
        shape, first = x[1] if has_x else out[1], first_tile
        while first < last_tile:
            column, _, stop = columns_of(first, shape, lanes)
            tiles = min(band, last_tile - first, -((column - stop) // lanes))
            column, new, _ = columns_of(first + tiles - 1, shape, lanes)
            if has_frame:
                locate_tiles(offsets, frame[1], first, tiles, lanes)
                _repack(frame, packed, offsets, height, tiles, lanes, few)
            if has_x:
                locate_tiles(x_offsets, x[1], first, tiles, lanes)
            if has_y:
                locate_tiles(y_offsets, y[1], first, tiles, lanes)
            if has_mask:
                locate_tiles(mask_offsets, mask[1], first, tiles, lanes)
            if has_out:
                locate_tiles(out_offsets, out[1], first, tiles, lanes)
            for start in range(first_cell, last_cell, BUFFER // lanes):
                length, opens = min(BUFFER // lanes, last_cell - start), start == first_cell
                for tile in range(tiles):
                    at, totals = tile * lanes, (part * all_tiles + first + tile) * size * lanes
                    place = start, length, at, tiles * lanes, lanes
                    own = (new - column, stop - column) if tile == tiles - 1 else (0, lanes)
                    to = (
                        _output(out, out_staged, out_offsets, place, last_cell) if has_out else None
                    )
                    _body(
                        Block(index, cells, planes, size, start, length, totals, opens, own),
                        _rows(frame, packed, offsets, height, place) if has_frame else None,
                        _input(x, x_staged, x_offsets, place, few) if has_x else None,
                        _input(y, y_staged, y_offsets, place, few) if has_y else None,
                        _input(mask, mask_staged, mask_offsets, place, few) if has_mask else None,
                        to,
                        *rest,
                    )
                    if has_out and not to.direct:  # type: ignore[union-attr]
                        step = out[1][1]
                        copy_out(out_staged, 0, lanes, out[0], step, out_offsets, at, start, length)
            first += tiles

    # Numba's cache would never match a kernel with a compiled function in its closure.
    names = globals() | {"_body": helper(make(lanes, *options))}
    function = FunctionType(loop.__code__, names, make.__name__.strip("_"), None, loop.__closure__)
    return kernel(function, lanes, options, *dtypes)


def sweep(
    make: Callable[..., Any],
    options: tuple[Any, ...],
    plan: Plan,
    shares: Shares,
    rest: tuple[Any, ...] = (),
    *,
    frame: Tensor | None = None,
    x: Tensor | None = None,
    y: Tensor | None = None,
    mask: Tensor | None = None,
    out: Flat | None = None,
) -> None:
    """Run the body `make(lanes, *options)`. The options must settle the types of `rest`."""
    (index, counts), (lanes, tiles, band, tasks, _, _) = plan.derived(flat_index), shares
    rows, rooms, height = None, None, 0
    if frame is not None:
        rows, height = flat(frame), frame.shape[1]
        rooms = aligned(0 if lanes == 1 else len(tasks) * band * height * lanes, rows[0].dtype)
    # Written out, since comprehensions would be a tenth of a small call.
    first = None if x is None else flat(x)
    second = None if y is None else flat(y)
    keep = None if mask is None else flat(mask)
    function = _sweeper(
        make,
        lanes,
        options,
        rows and rows[0].dtype,
        first and first[0].dtype,
        second and second[0].dtype,
        keep and keep[0].dtype,
        out and out[0].dtype,
        index.dtype,
    )
    sizes = *counts, height, band, tiles
    threads.run(function, tasks, rooms, index, sizes, rows, first, second, keep, out, rest)
