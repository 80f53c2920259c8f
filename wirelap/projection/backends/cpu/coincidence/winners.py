"""The cells that win the extremes of pairs. Runs are taken in order, so the first wins a tie."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu.access import item, load, on_stack, prefetch, store
from wirelap.projection.backends.cpu.coincidence.bundles import unpacked
from wirelap.projection.backends.cpu.coincidence.extremes import find_extremes
from wirelap.projection.backends.cpu.coincidence.plan import Order, in_order
from wirelap.projection.backends.cpu.coincidence.sharing import (
    Scratch,
    Shares,
    Task,
    run_tiles,
    shared_out,
)
from wirelap.projection.backends.cpu.coincidence.tables import read_rows, write_rows
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, Shape, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, where, width
from wirelap.projection.backends.runs import LONGEST, runs_of
from wirelap.projection.plan import Plan

Runs = tuple[Array, Array, Array]  # as `runs_of` gives them, but flat


@helper
def _first_cell(
    table: Array, runs: Runs, run: int, lanes: int, lane: int, best: Lanes, like: Lanes
) -> tuple[Lanes, Lanes]:
    """The two rows of the first cell of a run whose product is `best`, for columns from `lane`."""
    starts, pairs, descending = runs
    kept, window = item(pairs, 2 * run), item(pairs, 2 * run + 1)
    lowest, extra = unpacked(window, len(starts) - 1)
    x, found = load(table, kept * lanes + lane, best), filled(like, lowest)
    for later in range(LONGEST):
        cell = max(extra - later, 0)
        row = lowest + (extra - cell if item(descending, run) else cell)
        product = x * load(table, row * lanes + lane, best)
        found = where((product == best) | (product != product), filled(like, row), found)
    return filled(like, kept), found


@helper
def _name_cells(
    table: Array, runs: Runs, row: int, best: Array, won: Array, second: Array, zero: Lanes
) -> None:
    """Replace a row's winning runs in `won` by their cells' first rows, and fill in `second`."""
    lanes, first = width(zero), item(runs[0], row)
    at = row * lanes
    steps, winners = load(won, at, zero), on_stack(np.int32, 64)
    store(winners, 0, steps)
    # In a sparse frame most products tie at 0, and so most columns keep the first run.
    a, b = _first_cell(table, runs, first, lanes, 0, load(best, at, zero), steps)
    store(won, at, a)
    store(second, at, b)
    others = lanes if anywhere(steps != filled(steps, first)) else 0
    for lane in range(others):
        prefetch(runs[1], 2 * item(winners, lane))
        prefetch(runs[2], item(winners, lane))
    for lane in range(others):
        if item(winners, lane) != first:
            value, like = load(best, at + lane, 1), load(won, 0, 1)
            c, d = _first_cell(table, runs, item(winners, lane), lanes, lane, value, like)
            store(won, at + lane, c)
            store(second, at + lane, d)


@cache
def _judge(lanes: int, *arrays: Any) -> Any:
    part_lanes = lanes // 2 if lanes > 8 else lanes

    def find_winners(
        task: Task, scratch: Scratch, order: Order, rows: Array, frame: Flat, runs: Runs
    ) -> None:
        highs, top, bottom = scratch[0][0], scratch[0][2], scratch[0][3]
        top_a, top_b, bottom_a, bottom_b = rows[0], rows[1], rows[2], rows[3]
        zero, nowhere = filled(load(highs, 0, lanes), 0), filled(load(top_a, 0, lanes), -1)
        read_rows(highs, frame[0], frame[1], task[0], len(order[2]), zero)
        for row in range(task[1], task[2]):
            for steps in (top_a, bottom_a):
                store(steps, row * lanes, filled(nowhere, runs[0][row]))
        half = filled(load(highs, 0, part_lanes), 0)
        form, part = (lanes, 1, zero, zero), (lanes, 1, half, half)
        find_extremes(scratch, top_a, bottom_a, order, task, form, part)
        for row in range(task[1], task[2]):
            at = row * lanes
            negative = load(highs, at, zero) < zero
            if not order[2][row]:
                for which in range(4):
                    store(rows[which], at, nowhere)
                continue
            for side in range(1 + anywhere(negative)):
                best, a, b = (bottom, bottom_a, bottom_b) if side else (top, top_a, top_b)
                _name_cells(highs, runs, row, best, a, b, zero)
            for high, low in ((top_a, bottom_a), (top_b, bottom_b)):
                store(low, at, where(negative, load(low, at, zero), load(high, at, zero)))

    return kernel(find_winners, lanes, *arrays)


def with_winners(plan: Plan, frame: Tensor, shares: Shares, then: Callable[..., None]) -> None:
    """Call `then(task, tables, rows)` for each task. The first table holds its tile of the frame,
    and the next two are free. `rows` has the four tiles that `pair_extremes` stacks."""
    (order, lanes, *_), (starts, _, descending) = shares, plan.derived(runs_of)
    real, inputs = NUMPY[frame.dtype], (flat(frame), (starts, order.slots, descending))
    judge = _judge(lanes, real, order.slots.dtype)

    def function(task: Task, scratch: Scratch, visits: Order) -> None:
        rows = scratch[0][4].view(np.int32).reshape(4, -1)  # A table has room for four tiles.
        judge(task, scratch, visits, rows, *inputs)
        then(task, scratch[0], rows)

    run_tiles(function, shares, 5, real)


@cache
def _writer(lanes: int) -> Any:
    def write_winners(task: Task, rows: Array, out: Array, shape: Shape) -> None:
        for which in range(4):
            like = load(rows[0], 0, lanes)
            write_rows(out[which * shape[0] // 4 :], shape, rows[which], task, like)

    return kernel(write_winners, lanes)


def winning_rows(plan: Plan, frame: Tensor) -> Tensor:
    out, array, shape = fresh((frame.shape[0], 4 * plan.size, frame.shape[2]), torch.int32)
    shares = shared_out(plan.derived(in_order), shape, frame.itemsize)
    write = _writer(shares[1])
    with_winners(plan, frame, shares, lambda task, _, rows: write(task, rows, array, shape))
    return out
