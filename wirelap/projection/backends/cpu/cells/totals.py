"""The totals into which a sweep adds its cells, and their merging into a frame.

Each range of cells has totals of its own, (tiles, size, lanes), so threads need no locks. These
parts are merged in order, so a result repeats to the bit. For amax and amin the totals are integer
keys in the order of the numbers (`simd.key_of`), with NaN above all and "no entry" below all, so
that one comparison serves every case.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, ROOM, Block, Operands, row_of
from wirelap.projection.backends.cpu.cells.sweep import Make, sweep
from wirelap.projection.backends.cpu.cells.tasks import OFFSETS, locate_tiles, split_cells
from wirelap.projection.backends.cpu.loads import load, on_stack, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, aligned, fresh
from wirelap.projection.backends.cpu.simd import (
    Lanes,
    filled,
    float_of,
    key_of,
    lane_bytes,
    lanes_of,
    merge,
    where,
)
from wirelap.projection.backends.cpu.tiles import Rows, copy_out
from wirelap.projection.plan import Plan

KEYS: dict[Any, Any] = {np.float32: np.int32, np.float64: np.int64}


class Held(NamedTuple):
    """What has been added to a row of the first plane, but is still in registers."""

    row: int
    total: Lanes


@helper
def opened(totals: Array, block: Block, blank: Lanes) -> Held:
    """Begin a block: hold nothing yet, and fill the tile with `blank` if this is its first."""
    for row in range(block.size if block.opens else 0):
        store(totals, block.totals + row * lanes_of(blank), blank)
    return Held(row_of(block, 0, 0), blank)


@helper
def release(totals: Array, block: Block, held: Held) -> None:
    """Add what is held to the totals. A block must end with this."""
    at = block.totals + held.row * lanes_of(held.total)
    store(totals, at, merge(load(totals, at, held.total), held.total))


@helper
def add(totals: Array, block: Block, held: Held, k: int, row: int, x: Lanes) -> Held:
    """Add `x` to a row of plane k, or keep the greater key.

    While the first plane's row stays the same, its total stays in registers, so that no cell waits
    for a store. Unless the index `repeats`, the processor would keep mispredicting whether it does.
    """
    if k > 0:
        release(totals, block, Held(row, x))
        return held
    if block.repeats and held.row == row:
        return Held(row, merge(held.total, x))
    release(totals, block, held)
    return Held(row, x)


@helper
def key(x: Lanes, sign: float) -> Lanes:
    """The key of `sign * x`."""
    return key_of(x * filled(x, sign))


@helper
def number_of(total: Lanes, sign: float, empty: float) -> Lanes:
    """The reverse of `key`, with `empty` for "no entry", which is the least integer."""
    x = float_of(total)
    nothing = total == filled(total, -1 << (8 * lane_bytes(total) - 1))
    return where(nothing, filled(x, empty), x * filled(x, sign) + filled(x, 0))


@cache
def _merger(lanes: int, adds: bool, numbered: bool, real: Any) -> Any:
    wide: Any = np.int64(lanes)  # Numba would compile the copying anew for each Python int.

    def merge_parts(tiles: Any, totals: Array, winners: Array, outs: Any, numbers: Any) -> None:
        (view, winners_view), (size, part, sign, empty) = outs, numbers
        out, values, entries = Flat(*view), on_stack(real, ROOM), on_stack(np.int32, ROOM)
        offsets = on_stack(np.int64, OFFSETS)
        for tile in range(*tiles):
            locate_tiles(offsets, out, tile, 1, wide)
            for start in range(0, size, BUFFER // lanes):
                count = min(BUFFER // lanes, size - start)
                for i in range(count):
                    at = (tile * size + start + i) * lanes
                    total = load(totals, at, lanes)
                    if numbered:
                        won = load(winners, at, lanes)
                    for later in range(at + part, len(totals), part):
                        new = load(totals, later, lanes)
                        if numbered:
                            won = where(new > total, load(winners, later, lanes), won)
                        total = merge(total, new)
                    store(values, i * lanes, total if adds else number_of(total, sign, empty))
                    if numbered:
                        store(entries, i * lanes, won)
                at, stride = start * out.stride, out.stride
                copy_out(values, wide, Rows(out.array, at, stride), offsets, count)
                if numbered:
                    target = Rows(Flat(*winners_view).array, at, stride)
                    copy_out(entries, wide, target, offsets, count)

    return kernel(merge_parts, lanes, adds, numbered, real)


def merged(
    like: Tensor, size: int, split: Any, totals: Array, winners: Any, sign: float, empty: float
) -> list[Tensor]:
    """Join the parts of the totals into a frame, and those of the `winners`, if any, into another.

    `sign` is 0 for sums, 1 for amax and -1 for amin. A row with no key gets `empty`.
    """
    out, view = fresh(like, size, accumulator(like.dtype))
    won, won_view = (None, None) if winners is None else fresh(like, size, torch.int32)
    function = _merger(split.lanes, sign == 0, won is not None, NUMPY[out.dtype])
    numbers = size, split.tiles * size * split.lanes, sign, float(empty)
    threads.run(function, split.merges, totals, winners, (view, won_view), numbers)
    return [out] if won is None else [out, won]


def to_rows(make: Make, options: Any, plan: Plan, io: Operands, count: int = 1) -> list[Tensor]:
    """`count` new frames of sums. The body gets the totals of each after its operands."""
    split, real = split_cells(plan, io.x), NUMPY[accumulator(io.x.dtype)]
    totals = [aligned(split.totals, real) for _ in range(count)]
    sweep(make, options, plan, split, io, None, *totals)
    return [out for each in totals for out in merged(io.x, plan.size, split, each, None, 0.0, 0.0)]
