"""Each thread accumulates into a frame of its own; then those are merged, in order.

Totals are (parts, tiles, size, lanes). For amax and amin they are integer keys in the order of the
numbers, with NaN above all and "no entry" below all, so that one comparison serves every case.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import load, on_stack, store
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, ROOM, Block, row_of
from wirelap.projection.backends.cpu.cells.columns import OFFSETS, locate_tiles
from wirelap.projection.backends.cpu.cells.tasks import Shares
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, fresh
from wirelap.projection.backends.cpu.simd import Lanes, filled, float_of, merge, where, width
from wirelap.projection.backends.cpu.tiles import copy_out
from wirelap.projection.plan import Plan

KEYS: dict[Any, Any] = {np.float32: np.int32, np.float64: np.int64}

# A row, and its total in registers.
Held = tuple[int, Lanes]


def in_runs(plan: Plan) -> bool:
    """Whether successive cells mostly share their row of the first plane, judged from a sample."""
    rows, step = plan.index[0].numpy(), plan.cells // 512 | 1
    return bool(8 * np.count_nonzero(rows[:-1:step] != rows[1::step]) * step < plan.cells)


@helper
def opened(totals: Array, block: Block, blank: Lanes) -> Held:
    """Clear a tile before its first block, and hold nothing yet."""
    for row in range(block.size if block.opens else 0):
        store(totals, block.totals + row * width(blank), blank)
    return row_of(block, 0, 0), blank


@helper
def accumulate(totals: Array, block: Block, row: int, x: Lanes) -> None:
    at = block.totals + row * width(x)
    store(totals, at, merge(load(totals, at, x), x))


@helper
def hold(totals: Array, block: Block, runs: bool, held: Held, row: int, x: Lanes) -> Held:
    """`accumulate`, but in registers while the row stays, so that no cell waits for a store.

    Where the index is not `in_runs`, the processor would keep mispredicting whether it stays.
    """
    if runs and held[0] == row:
        return row, merge(held[1], x)
    accumulate(totals, block, held[0], held[1])
    return row, x


@cache
def _merger(lanes: int, adds: bool, numbered: bool, real: Any) -> Any:
    nothing = int(np.iinfo(KEYS[real]).min)
    wide: Any = np.int64(lanes)  # Numba would compile the copying anew for each int.

    def merge_parts(
        tiles: tuple[int, int],
        totals: Array,
        winners: Array,
        sign: float,
        empty: float,
        size: int,
        frame: int,
        out: Array,
        shape: Shape,
        out_winners: Array,
    ) -> None:
        staged, numbers = on_stack(real, ROOM), on_stack(np.int32, ROOM)
        offsets = on_stack(np.int64, OFFSETS)
        for tile in range(tiles[0], tiles[1]):
            locate_tiles(offsets, shape, tile, 1, wide)
            for start in range(0, size, BUFFER // lanes):
                count = min(BUFFER // lanes, size - start)
                for i in range(count):
                    at = (tile * size + start + i) * lanes
                    total = load(totals, at, lanes)
                    if numbered:
                        won = load(winners, at, lanes)
                    for later in range(at + frame, len(totals), frame):
                        new = load(totals, later, lanes)
                        if numbered:
                            won = where(new > total, load(winners, later, lanes), won)
                        total = merge(total, new)
                    if adds:
                        x = total
                    else:
                        x = float_of(total)
                        x = x * filled(x, sign) + filled(x, 0)
                        x = where(total == filled(total, nothing), filled(x, empty), x)
                    store(staged, i * lanes, x)
                    if numbered:
                        store(numbers, i * lanes, won)
                copy_out(staged, 0, wide, out, shape[1], offsets, 0, start, count)
                if numbered:
                    copy_out(numbers, 0, wide, out_winners, shape[1], offsets, 0, start, count)

    return kernel(merge_parts, lanes, adds, numbered, real)


def merged(
    like: Tensor,
    size: int,
    shares: Shares,
    totals: Array,
    winners: Array | None = None,
    sign: float = 0.0,
    empty: float = 0.0,
) -> list[Tensor]:
    """Join the threads' totals into a frame for values `like` these. A `sign` of 0 means sums."""
    before, _, after = like.shape
    dtype = accumulator(like.dtype)
    out, array, shape = fresh((before, size, after), dtype)
    won = numbers = None
    if winners is not None:
        won, numbers, _ = fresh((before, size, after), torch.int32)
    function = _merger(shares.lanes, sign == 0, won is not None, NUMPY[dtype])
    frame = shares.tiles * size * shares.lanes
    arguments = totals, winners, sign, float(empty), size, frame, array, shape, numbers
    threads.run(function, shares.merges, *arguments)
    return [out] if won is None else [out, won]
