"""Extremes of pairs, from tables of each window's greatest and least row."""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu.access import load, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.sharing import Task, lanes_for, run_tiles
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.backends.cpu.tables import (
    GREATEST,
    LEAST,
    NONNEGATIVE,
    SIGNED,
    count_lit,
    fill_windows,
    kind_of,
    read_rows,
    write_rows,
)
from wirelap.projection.backends.cpu.visits import Order, quickest
from wirelap.projection.backends.cpu.walking import Form, walk, walk_cells, walk_signed
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan


@helper
def find_extremes(
    scratch: tuple[Array, ...],
    top_won: Array | None,
    bottom_won: Array | None,
    lit: Array,
    order: Order,
    task: Task,
    form: Form,
    part: Form,
) -> int:
    """From a tile in `highs`, put the greatest products in `top`, and return the tile's kind.
    Unless that is NONNEGATIVE, put the least products in `bottom`."""
    (highs, lows, top, bottom), (lanes, width, zero, _), occupied = scratch, form, order[2]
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


def scratch_for(real: Any) -> list[tuple[int, Any]]:
    return [(LONGEST, real)] * 2 + [(1, real)] * 2


@cache
def _maximiser(lanes: int, width: int, *arrays: Any) -> Any:
    span = lanes * width
    part_span = span // 2 if width > 1 else span

    def extreme_pairs(
        task: Task,
        scratch: tuple[Array, ...],
        order: Order,
        out: Array,
        out_shape: Shape,
        frame: Array,
        shape: Shape,
    ) -> None:
        highs, _, top, bottom, lit = scratch
        size, zero = len(order[2]), filled(load(top, 0, lanes), 0)
        form = lanes, width, zero, filled(load(top, 0, span), 0)
        part = lanes, width, zero, filled(load(top, 0, part_span), 0)
        read_rows(highs, frame, shape, task[0], size, lanes)
        if find_extremes(scratch[:4], None, None, lit[0], order, task, form, part) == NONNEGATIVE:
            bottom = top
        else:
            for at in range(task[1] * lanes, task[2] * lanes, lanes):
                negative = load(highs, at, lanes) < zero
                store(bottom, at, where(negative, load(bottom, at, lanes), load(top, at, lanes)))
        for which, result in enumerate((top, bottom)):
            write_rows(out, out_shape, which, result, size, task, lanes)

    return kernel(extreme_pairs, lanes, width, *arrays)


def extreme_values(plan: Plan, frame: Tensor) -> Tensor:
    out, *outputs = fresh((frame.shape[0], 2 * plan.size, frame.shape[2]), frame.dtype)
    order, real = plan.derived(quickest), NUMPY[frame.dtype]
    lanes = lanes_for(frame, order)
    function = _maximiser(lanes, order.width, real, order.slots.dtype)
    run_tiles(function, order, lanes, scratch_for(real), *outputs, *flat(frame))
    return out
