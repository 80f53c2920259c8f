"""Extremes of pairs, from tables of each window's greatest and least row."""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu.access import load, store
from wirelap.projection.backends.cpu.coincidence.plan import Order, quickest
from wirelap.projection.backends.cpu.coincidence.sharing import Scratch, Task, run_tiles, shared_out
from wirelap.projection.backends.cpu.coincidence.tables import (
    GREATEST,
    LEAST,
    NONNEGATIVE,
    SIGNED,
    count_lit,
    fill_windows,
    kind_of,
    read_rows,
    scale_rows,
    write_rows,
)
from wirelap.projection.backends.cpu.coincidence.walking import Form, walk, walk_cells, walk_signed
from wirelap.projection.backends.cpu.memory import Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.plan import Plan


@helper
def find_extremes(
    scratch: Scratch,
    top_won: Array | None,
    bottom_won: Array | None,
    order: Order,
    task: Task,
    form: Form,
    part: Form,
) -> int:
    """The scratch's tables are `highs`, `lows`, `top` and `bottom`. From a tile in `highs`, put the
    greatest products in `top`; unless the tile's kind, which is returned, is NONNEGATIVE, put the
    least in `bottom`."""
    tables, lit, (lanes, width, zero, _), occupied = scratch[0], scratch[1][0], form, order[2]
    highs, lows, top, bottom = tables[0], tables[1], tables[2], tables[3]
    size = len(occupied)
    count_lit(lit, highs, zero, lanes)
    kind = kind_of(highs, size, zero, lanes)
    fill_windows(highs, highs, GREATEST, size, zero, lanes)
    for row in range(task[1], task[2] + width):
        worst = np.inf if kind != NONNEGATIVE and row < size and occupied[row] else 0.0
        store(top, row * lanes, filled(zero, 0.0 - worst))
        if kind != NONNEGATIVE:
            store(bottom, row * lanes, filled(zero, worst))
    if kind == NONNEGATIVE:
        walk(top, top_won, GREATEST, (highs, highs), (lit, lit), order, task, form)
    elif kind == SIGNED:
        fill_windows(lows, highs, LEAST, size, zero, lanes)
        walk_signed((top, bottom), top_won, bottom_won, highs, lows, lit, order, task, form, part)
    else:
        for join in range(GREATEST, LEAST + 1):
            totals, won = (top, top_won) if join == GREATEST else (bottom, bottom_won)
            walk_cells(totals, won, join, (highs, highs), order, task, form)
    return kind


@cache
def _maximiser(lanes: int, width: int, *arrays: Any) -> Any:
    span = lanes * width
    part_span = span // 2 if width > 1 else span

    def extreme_pairs(
        task: Task,
        scratch: Scratch,
        order: Order,
        out_shape: Shape,
        first: Array,
        second: Array,
        frame: Array,
        shape: Shape,
        scales: bool,
    ) -> None:
        highs, top, bottom = scratch[0][0], scratch[0][2], scratch[0][3]
        size, zero = len(order[2]), filled(load(top, 0, lanes), 0)
        form = lanes, width, zero, filled(load(top, 0, span), 0)
        part = lanes, width, zero, filled(load(top, 0, part_span), 0)
        read_rows(highs, frame, shape, task[0], size, zero)
        kind = find_extremes(scratch, None, None, order, task, form, part)
        write_rows(first, out_shape, top, task, zero)
        if kind != NONNEGATIVE:
            for at in range(task[1] * lanes, task[2] * lanes, lanes):
                negative = load(highs, at, lanes) < zero
                store(top, at, where(negative, load(bottom, at, lanes), load(top, at, lanes)))
        if scales:
            scale_rows(top, highs, order[2], task, zero, lanes)
        write_rows(second, out_shape, top, task, zero)

    return kernel(extreme_pairs, lanes, width, *arrays)


def fill_extremes(
    plan: Plan, frame: Tensor, shape: Shape, first: Array, second: Array, scales: bool
) -> None:
    """Write the two frames of `pair_extremes`; with `scales`, the second times the frame."""
    order, real = plan.derived(quickest), first.dtype
    shares = shared_out(order, shape, real.itemsize)
    function = _maximiser(shares[1], order.width, real, order.slots.dtype)
    run_tiles(function, shares, 4, real, shape, first, second, *flat(frame), scales)


def extreme_values(plan: Plan, frame: Tensor) -> Tensor:
    out, array, shape = fresh((frame.shape[0], 2 * plan.size, frame.shape[2]), frame.dtype)
    fill_extremes(plan, frame, shape, array, array[plan.size * shape[1] :], False)
    return out
