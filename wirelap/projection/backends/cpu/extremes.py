"""Extremes of pairs, from tables of each run's greatest and least row; and their winners."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu.access import item, load, prefetch, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.backends.cpu.tables import (
    NONNEGATIVE,
    SIGNED,
    Task,
    count_lit,
    fill_table,
    kind_of,
    lanes_for,
    run_tiles,
    write_rows,
)
from wirelap.projection.backends.cpu.visits import RUNS, visit_at, visits_of
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan


@helper
def _first_cell(
    table: Array,
    plan: tuple[Array, Array, Array, Array],
    size: int,
    lanes: int,
    lane: int,
    run: int,
    best: float,
) -> tuple[int, int]:
    """The two rows of the first cell of a run whose product is `best`."""
    _, _, pairs, descending = plan
    a, b = item(pairs, 2 * run), item(pairs, 2 * run + 1)
    extra = 0
    for length in range(1, LONGEST):
        extra += b >= length * size
    lowest, kept = b - extra * size, item(table, a * lanes + lane)
    found = lowest
    for later in range(LONGEST):
        cell = max(extra - later, 0)
        row = lowest + (extra - cell if item(descending, run) else cell)
        product = kept * item(table, row * lanes + lane)
        found = row if (product == best) | (product != product) else found
    return a, found


@cache
def _maximiser(lanes: int, numbered: bool, real: Any, *arrays: Any) -> Any:
    def extreme_pairs(
        task: Task,
        scratch: tuple[Array, ...],
        plan: tuple[Array, Array, Array, Array],
        out: Array,
        out_shape: Shape,
        frame: Array,
        shape: Shape,
    ) -> None:
        highs, lows, top, bottom, top_runs, bottom_runs, top_rows, bottom_rows, lit = scratch
        visits, starts, pairs, _ = plan
        size, zero = len(lit) - 1, filled(load(highs, 0, lanes), 0)
        fill_table(highs, frame, shape, task[0], size, lanes)
        count_lit(lit, highs, highs, zero, lanes)
        kind = kind_of(highs, size, zero, lanes)
        for row in range(size):
            high = low = load(highs, row * lanes, lanes)
            for extra in range(min(LONGEST, size - row)):
                x = load(highs, (row + extra) * lanes, lanes)
                high, low = where(x > high, x, high), where(x < low, x, low)
                store(highs, (extra * size + row) * lanes, high)
                if kind == SIGNED:
                    store(lows, (extra * size + row) * lanes, low)
        for row in range(task[1], task[2]):
            worst = 0.0 if kind == NONNEGATIVE or starts[row] == starts[row + 1] else np.inf
            store(top, row * lanes, filled(zero, 0.0 - worst))
            store(bottom, row * lanes, filled(zero, worst))
            if numbered:
                earliest = filled(load(top_runs, 0, lanes), starts[row])
                store(top_runs, row * lanes, earliest)
                store(bottom_runs, row * lanes, earliest)

        for visit in range(task[3], task[4]):
            row, first, stop, dark = visit_at(visits, visit, lit)
            if dark and kind == NONNEGATIVE:
                continue
            prefetch(pairs, 2 * stop)
            prefetch(pairs, 2 * stop + RUNS)
            at = row * lanes
            high, high_run = load(top, at, lanes), load(top_runs, at, lanes)
            if kind == NONNEGATIVE:
                for run in range(first, stop):
                    p = load(highs, item(pairs, 2 * run) * lanes, lanes)
                    p = p * load(highs, item(pairs, 2 * run + 1) * lanes, lanes)
                    high_run = where(p > high, filled(high_run, run), high_run)
                    high = where(p > high, p, high)
            else:
                low, low_run = load(bottom, at, lanes), load(bottom_runs, at, lanes)
                if kind == SIGNED:
                    for run in range(first, first + 1 if dark else stop):
                        x, b = (
                            load(highs, item(pairs, 2 * run) * lanes, lanes),
                            item(pairs, 2 * run + 1),
                        )
                        p, q = x * load(highs, b * lanes, lanes), x * load(lows, b * lanes, lanes)
                        p, q = where(p > q, p, q), where(p < q, p, q)
                        high_run = where(p > high, filled(high_run, run), high_run)
                        low_run = where(q < low, filled(low_run, run), low_run)
                        high, low = where(p > high, p, high), where(q < low, q, low)
                else:
                    for run in range(first, stop):
                        x = load(highs, item(pairs, 2 * run) * lanes, lanes)
                        extra, lowest = divmod(item(pairs, 2 * run + 1), size)
                        for b in range(lowest, lowest + extra + 1):
                            p = x * load(highs, b * lanes, lanes)
                            up = (p > high) | ((p != p) & (high == high))
                            down = (p < low) | ((p != p) & (low == low))
                            high_run = where(up, filled(high_run, run), high_run)
                            low_run = where(down, filled(low_run, run), low_run)
                            high, low = where(up, p, high), where(down, p, low)
                store(bottom, at, low)
                if numbered:
                    store(bottom_runs, at, low_run)
            store(top, at, high)
            if numbered:
                store(top_runs, at, high_run)

        if not numbered:
            for at in range(task[1] * lanes, task[2] * lanes, lanes):
                negative = load(highs, at, lanes) < zero
                store(bottom, at, where(negative, load(bottom, at, lanes), load(top, at, lanes)))
            for which, result in enumerate((top, bottom)):
                write_rows(out, out_shape, which, result, size, task, lanes)
        else:
            # Each winner's first row replaces its run.
            for row in range(task[1], task[2]):
                for lane in range(lanes):
                    at, first_rows, second_rows = row * lanes + lane, (-1, -1), (-1, -1)
                    if starts[row] < starts[row + 1]:
                        first_rows = second_rows = _first_cell(
                            highs, plan, size, lanes, lane, top_runs[at], top[at]
                        )
                        if highs[at] < 0:
                            second_rows = _first_cell(
                                highs, plan, size, lanes, lane, bottom_runs[at], bottom[at]
                            )
                    top_runs[at], top_rows[at] = first_rows
                    bottom_runs[at], bottom_rows[at] = second_rows
            for which, rows in enumerate((top_runs, top_rows, bottom_runs, bottom_rows)):
                write_rows(out, out_shape, which, rows, size, task, lanes)

    return kernel(extreme_pairs, lanes, numbered, real, *arrays)


def pair_extremes(plan: Plan, frame: Tensor, winners: bool) -> Tensor:
    frames, dtype = (4, torch.int32) if winners else (2, frame.dtype)
    out, *outputs = fresh((frame.shape[0], frames * plan.size, frame.shape[2]), dtype)
    real, lanes = NUMPY[frame.dtype], lanes_for(frame, 4)
    function = _maximiser(lanes, winners, real, plan.derived(visits_of).pairs.dtype)
    scratch = [(LONGEST, real)] * 2 + [(1, real)] * 2 + [(1, np.int32)] * 4
    run_tiles(function, plan, lanes, scratch, *outputs, *flat(frame))
    return out
