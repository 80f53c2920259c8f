"""The one loop that streams cell tensors: over bands of tiles, then blocks of cells, then tiles.

A kernel supplies only its `body(block, rows, x, y, mask, out, *rest)`, the arithmetic for one block
of one tile. `rows` is that tile of a frame, and the next four are `Stream`s; any may be None.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import on_stack
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, ROOM, Block
from wirelap.projection.backends.cpu.cells.columns import OFFSETS, band_at
from wirelap.projection.backends.cpu.cells.streams import (
    enter,
    flush,
    output,
    repack,
    rows_of,
    stream_of,
)
from wirelap.projection.backends.cpu.cells.tasks import Shares, Task
from wirelap.projection.backends.cpu.memory import Array, Flat, aligned, flat, flat_index
from wirelap.projection.backends.cpu.simd import zeros_of
from wirelap.projection.plan import Plan


@cache
def _sweeper(make: Callable[..., Any], lanes: int, options: Any, *dtypes: Any) -> Any:
    """`dtypes` are those of the frame, x, y, mask, out and the index, or None."""
    _, x_kind, y_kind, _, out_kind, _ = (np.dtype(dtype).type for dtype in dtypes)
    narrow, most = lanes in (2, 4), BUFFER // lanes
    # Numba compiles helpers anew for each int, which pays only for the tiles that transpose most.
    width: Any = lanes if lanes == 8 else np.int64(lanes)

    body = helper(make(lanes, *options))

    # Each variant compiles this anew, but shares the helpers. So they hold all the branches.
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
        number, part, first_cell, last_cell, first, last_tile = task
        planes, cells, size, height, band, all_tiles, after, columns = sizes
        few = zeros_of(np.int64, lanes) if narrow else None
        offsets = on_stack(np.int64, OFFSETS)
        x_room = on_stack(x_kind, ROOM), on_stack(np.int64, OFFSETS)
        y_room = on_stack(y_kind, ROOM), on_stack(np.int64, OFFSETS)
        mask_room = on_stack(np.uint8, ROOM), on_stack(np.int64, OFFSETS)
        out_room = on_stack(out_kind, ROOM), on_stack(np.int64, OFFSETS)
        while first < last_tile:
            tiles = band_at(first, min(band, last_tile - first), columns, after, width)
            span, own = (first, tiles, width), number * band * height * lanes
            repack(frame, rooms, own, offsets, height, span, few)
            enter(x, x_room, span)
            enter(y, y_room, span)
            enter(mask, mask_room, span)
            enter(out, out_room, span)
            for start in range(first_cell, last_cell, most):
                length, opens = min(most, last_cell - start), start == first_cell
                for tile in range(tiles):
                    totals = (part * all_tiles + first + tile) * size * lanes
                    place = start, length, tile * lanes, tiles * lanes, width
                    where = first + tile, columns, after
                    to = output(out, out_room, place, last_cell)
                    body(
                        Block(index, cells, planes, size, start, length, totals, opens, where),
                        rows_of(frame, rooms, own, offsets, height, place),
                        stream_of(x, x_room, place, few),
                        stream_of(y, y_room, place, few),
                        stream_of(mask, mask_room, place, few),
                        to,
                        *rest,
                    )
                    flush(out, out_room, place, lanes, to)
            first += tiles

    loop.__name__ = make.__name__.strip("_")
    return kernel(loop, lanes, options, *dtypes, module=make.__module__)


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
    sizes = *counts, height, band, tiles, *(first or out)[1][3:]  # type: ignore[index]
    threads.run(function, tasks, rooms, index, sizes, rows, first, second, keep, out, rest)
