"""The cells that win the extremes of pairs. Runs are taken in order, so the first wins a tie."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu.access import item, load, store
from wirelap.projection.backends.cpu.extremes import find_extremes, scratch_for
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.sharing import Task, lanes_for, run_tiles
from wirelap.projection.backends.cpu.simd import filled
from wirelap.projection.backends.cpu.tables import read_rows, write_rows
from wirelap.projection.backends.cpu.visits import Order, in_order
from wirelap.projection.backends.runs import LONGEST, runs_of
from wirelap.projection.plan import Plan


@helper
def _first_cell(
    table: Array, runs: tuple[Array, ...], size: int, lanes: int, lane: int, run: int, best: float
) -> tuple[int, int]:
    """The two rows of the first cell of a run whose product is `best`."""
    _, pairs, descending = runs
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
def _judge(lanes: int, *arrays: Any) -> Any:
    part_lanes = lanes // 2 if lanes > 8 else lanes

    def find_winners(
        task: Task,
        scratch: tuple[Array, ...],
        order: Order,
        out: Array,
        out_shape: Shape,
        frame: Array,
        shape: Shape,
        runs: tuple[Array, Array, Array],
    ) -> None:
        highs, _, top, bottom, top_runs, top_rows, bottom_runs, bottom_rows, lit = scratch
        occupied, zero = order[2], filled(load(highs, 0, lanes), 0)
        size = len(occupied)
        read_rows(highs, frame, shape, task[0], size, lanes)
        for row in range(task[1], task[2]):
            for steps in (top_runs, bottom_runs):
                store(steps, row * lanes, filled(load(steps, 0, lanes), runs[0][row]))
        half = filled(load(highs, 0, part_lanes), 0)
        form, part = (lanes, 1, zero, zero), (lanes, 1, half, half)
        find_extremes(scratch[:4], top_runs, bottom_runs, lit[0], order, task, form, part)
        # Each winner's first row replaces its run.
        for row in range(task[1], task[2]):
            for lane in range(lanes):
                at, first_rows, second_rows = row * lanes + lane, (-1, -1), (-1, -1)
                if occupied[row]:
                    first_rows = second_rows = _first_cell(
                        highs, runs, size, lanes, lane, top_runs[at], top[at]
                    )
                    if highs[at] < 0:
                        second_rows = _first_cell(
                            highs, runs, size, lanes, lane, bottom_runs[at], bottom[at]
                        )
                top_runs[at], top_rows[at] = first_rows
                bottom_runs[at], bottom_rows[at] = second_rows
        for which, rows in enumerate((top_runs, top_rows, bottom_runs, bottom_rows)):
            write_rows(out, out_shape, which, rows, size, task, lanes)

    return kernel(find_winners, lanes, *arrays)


def winning_rows(plan: Plan, frame: Tensor) -> Tensor:
    out, *outputs = fresh((frame.shape[0], 4 * plan.size, frame.shape[2]), torch.int32)
    order, real = plan.derived(in_order), NUMPY[frame.dtype]
    lanes = lanes_for(frame, order)
    starts, _, descending = plan.derived(runs_of)
    function = _judge(lanes, real, order.slots.dtype)
    scratch = scratch_for(real) + [(1, np.int32)] * 4
    runs = starts, order.slots, descending
    run_tiles(function, order, lanes, scratch, *outputs, *flat(frame), runs)
    return out
