"""The one loop that streams cell tensors, for gather, scatter and softmax.

    for each pass, which takes some neighbouring tiles:
        copy those tiles of the frame
        for each block of the task's cells:
            for each tile of the pass:
                body(block, operands, *rest)

An operation supplies only the body. Where a tile's columns lie side by side in a cell tensor, the
body reads or writes them there; otherwise the loop copies the block through a small buffer. An
operand that is None gives None in every helper here, and Numba compiles no code for it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.cells import tasks
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, ROOM, Block, Operands, Stream
from wirelap.projection.backends.cpu.cells.tasks import OFFSETS, WIDEST, columns_of, locate_tiles
from wirelap.projection.backends.cpu.loads import (
    interleaved,
    item,
    load,
    on_stack,
    picked,
    size_of,
    store,
)
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, View, aligned, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, masked, zeros_of
from wirelap.projection.backends.cpu.tiles import Rows, copy_in, copy_out
from wirelap.projection.plan import Plan

AHEAD = 12 * 1024  # bytes that are read between a prefetch and its use; they must fit in L1

# `make(lanes, *options)` gives a body, in which those arguments are constants.
Make = Callable[..., Callable[..., None]]
Index = tuple[Array, int, int, int, bool]  # the first fields of a `Block`


class Room(NamedTuple):
    """What the loop keeps for one operand."""

    buffer: Array
    offsets: Array  # of the columns of this pass, from `locate_tiles`


class Place(NamedTuple):
    """Where a block lies."""

    start: int  # its first cell
    length: int
    at: int  # its tile's first column, counted within the pass
    columns: int  # of the pass


@helper
def _copy(tensor: Flat, room: Room, place: Place, lanes: int, few: Lanes | None) -> None:
    """Copy a block into the buffer. For a tile of 2 or 4 lanes, `few` is as many zeros."""
    array, stride, (start, length, at, _) = tensor.array, tensor.stride, place
    if few is None:
        copy_in(room.buffer, lanes, Rows(array, start * stride, stride), room.offsets[at:], length)
    else:
        places, done = load(room.offsets, at, few), length // 8 * 8 if stride == 1 else 0
        places = masked(places > few, places)
        for i in range(0, done, 8):
            store(room.buffer, i * lanes, interleaved(array, start + i, places))
        for i in range(done, length):
            store(room.buffer, i * lanes, picked(array, (start + i) * stride, places))


@helper
def _begin_pass(view: View | None, room: Room, first: int, tiles: int, lanes: int) -> None:
    if view is not None:
        locate_tiles(room.offsets, Flat(*view), first, tiles, lanes)


@helper
def _copy_frame(frame: Any, room: Room, rows: int, tiles: int, lanes: int, few: Any) -> None:
    if frame is not None:
        for at in range(0, tiles * lanes if lanes > 1 else 0, lanes):
            own = Room(room.buffer[at * rows :], room.offsets)
            _copy(Flat(*frame), own, Place(0, rows, at, 0), lanes, few)


@helper
def _tile_of(view: View | None, room: Room, rows: int, place: Place, lanes: int) -> Rows | None:
    """A single column is read where it is."""
    if view is None:
        return None
    frame = Flat(*view)
    if lanes == 1:
        return Rows(frame.array, item(room.offsets, place.at), frame.stride)
    return Rows(room.buffer, place.at * rows, lanes)


@helper
def _stream(tensor: Flat, room: Room, place: Place, lanes: int, direct: bool) -> Stream:
    array, stride = tensor.array, tensor.stride
    rows = Rows(array, item(room.offsets, place.at) + place.start * stride, stride)
    calls = -(-AHEAD // (BUFFER * size_of(array)))  # of the body, which goes tile by tile
    blocks, at = divmod(place.at + calls * lanes, place.columns)
    cell = place.start + blocks * place.length
    later = Rows(array, item(room.offsets, at) + cell * stride, stride)
    return Stream(rows if direct else Rows(room.buffer, 0, lanes), direct, later)


@helper
def _input(view: View | None, room: Room, place: Place, lanes: int, few: Any) -> Stream | None:
    """Columns that lie side by side are read where they are. Spare lanes get whatever follows.

    A single column is always contiguous, so that a body can read eight of its cells at once.
    """
    if view is None:
        return None
    tensor = Flat(*view)
    last = item(room.offsets, place.at) + (place.start + place.length - 1) * tensor.stride
    direct = item(room.offsets, WIDEST + place.at // lanes) > 0
    direct &= (last + max(8, lanes) <= len(tensor.array)) & ((lanes > 1) | (tensor.stride == 1))
    if not direct:
        _copy(tensor, room, place, lanes, few)
    return _stream(tensor, room, place, lanes, direct)


@helper
def _output(view: View | None, room: Room, place: Place, lanes: int, stop: int) -> Stream | None:
    """Spare lanes may spill over the next cells, if the task, which ends at `stop`, has those."""
    if view is None:
        return None
    tensor, adjacent = Flat(*view), item(room.offsets, WIDEST + place.at // lanes)
    spills = (adjacent == tensor.stride) & (place.start + place.length + lanes <= stop)
    return _stream(tensor, room, place, lanes, (adjacent == lanes) | spills)


@helper
def _flush(view: View | None, room: Room, place: Place, lanes: int, stream: Stream) -> None:
    if view is not None and not stream.direct:
        tensor = Flat(*view)
        target = Rows(tensor.array, place.start * tensor.stride, tensor.stride)
        copy_out(room.buffer, lanes, target, room.offsets[place.at :], place.length)


@cache
def _kernel(make: Make, lanes: int, options: tuple[Any, ...]) -> Any:
    body = helper(make(lanes, *options), optimised=True)
    narrow, most = lanes in (2, 4), BUFFER // lanes
    # Numba compiles a helper anew for each Python int. That pays only for the tiles that are most
    # often transposed, and for `_flush`.
    wide: Any = lanes if lanes == 8 else np.int64(lanes)

    # Each variant compiles this anew, but shares the helpers. So they hold all the branches.
    def loop(task: Any, copied: Array, index: Index, sizes: Any, io: Any, rest: Any) -> None:
        (part, start, stop, first, stop_tile), (frame, x, y, mask, out) = task, io
        rows, per_pass, tiles, columns, after, size = sizes
        few = zeros_of(np.int64, lanes) if narrow else None
        frame_room = Room(copied, on_stack(np.int64, OFFSETS))
        x_room = Room(on_stack(x, ROOM), on_stack(np.int64, OFFSETS))
        y_room = Room(on_stack(y, ROOM), on_stack(np.int64, OFFSETS))
        mask_room = Room(on_stack(mask, ROOM), on_stack(np.int64, OFFSETS))
        out_room = Room(on_stack(out, ROOM), on_stack(np.int64, OFFSETS))
        while first < stop_tile:
            column, _, end = columns_of(first, columns, after, wide)
            count = min(per_pass, stop_tile - first, -((column - end) // lanes))  # of one group
            _begin_pass(frame, frame_room, first, count, wide)
            _begin_pass(x, x_room, first, count, wide)
            _begin_pass(y, y_room, first, count, wide)
            _begin_pass(mask, mask_room, first, count, wide)
            _begin_pass(out, out_room, first, count, wide)
            _copy_frame(frame, frame_room, rows, count, wide, few)
            for cell in range(start, stop, most):
                length = min(most, stop - cell)
                for tile in range(first, first + count):
                    place = Place(cell, length, (tile - first) * lanes, count * lanes)
                    totals = (part * tiles + tile) * size * lanes
                    own = columns_of(tile, columns, after, wide)
                    operands = Operands(
                        _tile_of(frame, frame_room, rows, place, wide),
                        _input(x, x_room, place, wide, few),
                        _input(y, y_room, place, wide, few),
                        _input(mask, mask_room, place, wide, few),
                        _output(out, out_room, place, wide, stop),
                    )
                    body(Block(*index, cell, length, totals, cell == start, own), operands, *rest)
                    _flush(out, out_room, place, lanes, operands.out)
            first += count

    loop.__name__ = make.__name__.strip("_")
    return kernel(loop, lanes, options, module=make.__module__)


def _index(plan: Plan) -> Index:
    """`repeats` is judged from a sample of the cells."""
    index, every = plan.index.numpy(), plan.cells // 512 | 1
    changes = np.count_nonzero(index[0, :-1:every] != index[0, 1::every]) * every
    return index.ravel(), plan.planes, plan.cells, plan.size, bool(8 * changes < plan.cells)


def sweep(
    make: Make, options: Any, plan: Plan, split: tasks.CellSplit, io: Operands, out: Any, *rest: Any
) -> None:
    """Run the body `make(lanes, *options)` on every block. `out` is None, or a `View` to write."""
    function, index = _kernel(make, split.lanes, options), plan.derived(_index)
    views = flat(io.frame), flat(io.x), flat(io.y), flat(io.mask), out
    rows = 0 if io.frame is None else io.frame.shape[1]
    sizes = rows, split.per_pass, split.tiles, split.columns, split.after, plan.size
    room = split.per_pass * rows * split.lanes if split.lanes > 1 else 0

    def work(task: threads.Task) -> None:
        tiles = aligned(room, NUMPY[io.frame.dtype]) if io.frame is not None else None
        function(task[:], tiles, index, sizes, views, rest)

    threads.run(work, split.tasks)


def to_cells(
    make: Make, options: Any, plan: Plan, dtype: torch.dtype, io: Operands, *rest: Any
) -> Tensor:
    """A new cell tensor, which the body writes as its `out`."""
    out, view = fresh(io.frame, plan.cells, dtype)
    split = tasks.split_cells(plan, out if io.x is None else io.x)
    sweep(make, options, plan, split, io, view, *rest)
    return out
