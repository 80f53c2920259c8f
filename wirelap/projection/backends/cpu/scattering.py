"""Scatter: each thread streams its cells once into a frame of its own; then the frames are merged.

For amax and amin, numbers become integer keys in the same order, with NaN above all and "no entry"
below all, so that one integer comparison gives the right answer in each of those cases.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import item, load, on_stack, store
from wirelap.projection.backends.cpu.memory import (
    NUMPY,
    Array,
    Shape,
    aligned,
    flat,
    flat_index,
    flat_weights,
    fresh,
)
from wirelap.projection.backends.cpu.simd import filled, float_of, key_of, where
from wirelap.projection.backends.cpu.tiles import (
    BAND,
    BUFFER,
    Task,
    copy_in,
    copy_out,
    fetch_ahead,
    locate,
    shared_out,
    spaced,
    unrolled,
    upcoming,
)
from wirelap.projection.plan import Plan

_KEYS: dict[Any, Any] = {np.float32: np.int32, np.float64: np.int64}
_SIGNS = {"sum": 0.0, "amax": 1.0, "amin": -1.0}
_NO_WINNERS = np.empty(0, np.int32)


@cache
def _accumulator(
    lanes: int,
    fixed: int,
    adds: bool,
    numbered: bool,
    weighted: bool,
    masked: bool,
    real: Any,
    *arrays: Any,
) -> Any:
    nothing = 0 if adds else int(np.iinfo(_KEYS[real]).min)

    def accumulate(
        task: Task,
        totals: Array,
        winners: Array,
        sign: float,
        index: Array,
        sizes: tuple[int, int, int],
        values: Array,
        shape: Shape,
        weights: Array,
        weight_steps: tuple[int, int],
        mask: Array,
        mask_shape: Shape,
    ) -> None:
        """`totals` and `winners` are (parts, tiles, size, lanes)."""
        (planes, cells, size), (part, first_cell, last_cell, first_tile, last_tile, band) = (
            sizes,
            task,
        )
        staged, keep = on_stack(real, BUFFER), on_stack(np.float32, BUFFER)
        offsets, mask_offsets = on_stack(np.int64, BAND), on_stack(np.int64, BAND)
        step, blank = shape[1], filled(load(totals, 0, lanes), nothing)
        for first in range(first_tile, last_tile, band):
            tiles = min(band, last_tile - first)
            base = (part * -(-shape[4] // lanes) + first) * size * lanes
            for to in range(base, base + tiles * size * lanes, lanes):
                store(totals, to, blank)
                if numbered:
                    store(winners, to, filled(load(winners, to, lanes), -1))
            locate(offsets, shape, first * lanes, tiles * lanes)
            if masked:
                locate(mask_offsets, mask_shape, first * lanes, tiles * lanes)
            for start in range(first_cell, last_cell, BUFFER // lanes):
                count = min(BUFFER // lanes, last_cell - start)
                for tile in range(tiles):
                    origin, at = base + tile * size * lanes, tile * lanes
                    # Columns that lie side by side are read where they are.

                    direct = spaced(offsets, at, lanes, 1)
                    later = upcoming(offsets, tile, tiles, lanes, start, step)
                    if not direct:
                        copy_in(staged, 0, lanes, values, step, offsets, at, start, count)
                    if masked:
                        copy_in(keep, 0, lanes, mask, mask_shape[1], mask_offsets, at, start, count)
                    for i in range(count):
                        cell = start + i
                        fetch_ahead(values, later, i, lanes)
                        if direct:
                            value = load(values, item(offsets, at) + cell * step, lanes)
                        else:
                            value = load(staged, i * lanes, lanes)
                        for k in range(fixed or planes):
                            x = value
                            if weighted:
                                place = k * weight_steps[0] + cell * weight_steps[1]
                                x = x * filled(x, item(weights, place))
                            new = x if adds else key_of(x * filled(x, sign))
                            if masked:
                                kept = load(keep, i * lanes, lanes)
                                new = where(kept > filled(kept, 0), new, blank)
                            to = origin + item(index, k * cells + cell) * lanes
                            old = load(totals, to, lanes)
                            store(totals, to, old + new if adds else where(new > old, new, old))
                            if numbered:
                                won = load(winners, to, lanes)
                                store(
                                    winners,
                                    to,
                                    where(new > old, filled(won, cell * planes + k), won),
                                )

    return kernel(accumulate, lanes, fixed, adds, numbered, weighted, masked, real, *arrays)


@cache
def _merger(lanes: int, adds: bool, numbered: bool, real: Any) -> Any:
    nothing = int(np.iinfo(_KEYS[real]).min)

    def merge(
        tiles: tuple[int, int],
        totals: Array,
        winners: Array,
        sign: float,
        empty: float,
        size: int,
        out: Array,
        shape: Shape,
        out_winners: Array,
    ) -> None:
        staged, numbers = on_stack(real, BUFFER), on_stack(np.int32, BUFFER)
        offsets, frame = on_stack(np.int64, BAND), -(-shape[4] // lanes) * size * lanes
        for tile in range(tiles[0], tiles[1]):
            locate(offsets, shape, tile * lanes, lanes)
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
                        total = total + new if adds else where(new > total, new, total)
                    if adds:
                        store(staged, i * lanes, total)
                    else:
                        x = float_of(total)
                        x = x * filled(x, sign) + filled(x, 0)
                        store(
                            staged,
                            i * lanes,
                            where(total == filled(total, nothing), filled(x, empty), x),
                        )
                    if numbered:
                        store(numbers, i * lanes, won)
                copy_out(staged, 0, lanes, out, shape[1], offsets, 0, start, count)
                if numbered:
                    copy_out(numbers, 0, lanes, out_winners, shape[1], offsets, 0, start, count)

    return kernel(merge, lanes, adds, numbered, real)


def merged(
    like: Tensor,
    size: int,
    lanes: int,
    totals: Array,
    winners: Array = _NO_WINNERS,
    sign: float = 0.0,
    empty: float = 0.0,
) -> list[Tensor]:
    """Join the threads' totals into a frame for values `like` these. A `sign` of 0 means sums."""
    frame, dtype = (like.shape[0], size, like.shape[2]), accumulator(like.dtype)
    out, array, shape = fresh(frame, dtype)
    won = fresh(frame, torch.int32) if len(winners) else (out, _NO_WINNERS)
    merge = _merger(lanes, sign == 0, len(winners) > 0, NUMPY[dtype])
    threads.run(
        lambda own: merge(own, totals, winners, sign, float(empty), size, array, shape, won[1]),
        threads.ranges(-(-shape[4] // lanes), threads.threads_for(len(totals))),
    )
    return [out, won[0]] if len(winners) else [out]


def room_for(plan: Plan, tasks: list[Task], lanes: int) -> int:
    """The length of the totals: (parts, tiles, size, lanes)."""
    return (tasks[-1].part + 1) * tasks[-1].last_tile * plan.size * lanes


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
) -> list[Tensor]:
    array, shape = flat(values)
    real, sign = NUMPY[accumulator(values.dtype)], _SIGNS[reduce]
    lanes, tasks = shared_out(plan, shape)
    room = room_for(plan, tasks, lanes)
    numbers = aligned(room, np.int32) if winners else _NO_WINNERS
    partial = aligned(room, _KEYS[real] if sign else real), numbers, sign
    options = lanes, unrolled(plan), sign == 0, winners, weights is not None, mask is not None
    accumulate = _accumulator(*options, real, values.dtype, plan.index.dtype)
    inputs = *plan.derived(flat_index), array, shape, *flat_weights(weights), *flat(mask)
    threads.run(lambda task: accumulate(tuple(task), *partial, *inputs), tasks)
    return merged(values, plan.size, lanes, *partial, empty)
