"""Finds the cell that has each row's extreme product, and from it the gradient of an amax.

The walk records only the winning run, whose few cells are then tried again. Of tied cells the first
must win, so the runs are walked singly and in the order of their cells, not in bundles.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence.extremes import find_extremes
from wirelap.projection.backends.cpu.coincidence.plan import in_order, rows_of
from wirelap.projection.backends.cpu.coincidence.tables import read_tile, write_tile
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile, split_rows
from wirelap.projection.backends.cpu.loads import item, load, on_stack, prefetch, store
from wirelap.projection.backends.cpu.memory import Array, View, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, where
from wirelap.projection.backends.runs import LONGEST, Runs, runs_of
from wirelap.projection.plan import Plan


class Winners(NamedTuple):
    """Two int32 tiles: the other two rows of the winning cell, for each row and column."""

    kept: Array  # until the cells are known, the winning run
    moving: Array


@helper
def _name_cell(out: Winners, at: int, run: int, best: Lanes, runs: Runs, job: Job) -> None:
    """Record the first cell of a run whose product is `best`, in as many lanes as that has."""
    tile, lanes, lane = job.first.windows, job.lanes, at & (job.lanes - 1)
    kept, window = item(job.order.bundles, 2 * run), item(job.order.bundles, 2 * run + 1)
    lowest, extra = rows_of(window, job.size)
    x, found = load(tile, kept * lanes + lane, best), filled(load(out.kept, at, best), lowest)
    for later in range(LONGEST):  # from the last cell to the first, which so has the last word
        cell = max(extra - later, 0)
        moving = lowest + (extra - cell if item(runs.descending, run) else cell)
        product = x * load(tile, moving * lanes + lane, best)
        found = where((product == best) | (product != product), filled(found, moving), found)
    store(out.kept, at, filled(found, kept))
    store(out.moving, at, found)


@helper
def _name_cells(out: Winners, row: int, best: Array, runs: Runs, job: Job) -> None:
    """Replace a row's winning runs by their cells. `best` has the winning products."""
    at, first = row * job.lanes, item(runs.starts, row)
    won, each = load(out.kept, at, job.zero), on_stack(np.int32, 64)
    store(each, 0, won)
    # In a sparse frame most products tie at 0, so most columns keep the first run. Do all lanes as
    # if they had, and then mend the others one by one.
    _name_cell(out, at, first, load(best, at, job.zero), runs, job)
    others = job.lanes if anywhere(won != filled(won, first)) else 0
    for lane in range(others):
        prefetch(job.order.bundles, 2 * item(each, lane))
        prefetch(runs.descending, item(each, lane))
    for lane in range(others):
        if item(each, lane) != first:
            _name_cell(out, at + lane, item(each, lane), load(best, at + lane, 1), runs, job)


@helper
def _find_winners(job: Job, frame: View, runs: Runs) -> tuple[Winners, Winners]:
    """The winners of `mp2` and of `mp3`, in the job's `numbers`. A row with no cells has -1."""
    high, low = Winners(job.numbers[0], job.numbers[1]), Winners(job.numbers[2], job.numbers[3])
    zero, nowhere = job.zero, filled(load(high.kept, 0, job.zero), -1)
    for row in job.rows:
        for won in (high.kept, low.kept):
            store(won, row * job.lanes, filled(nowhere, runs.starts[row]))
    find_extremes(job, frame, high.kept, low.kept)
    for row in job.rows:
        at = row * job.lanes
        if not job.order.occupied[row]:
            for tile in job.numbers:
                store(tile, at, nowhere)
            continue
        negative = load(job.first.windows, at, zero) < zero
        for side in range(1 + anywhere(negative)):
            _name_cells(low if side else high, row, job.bottom if side else job.top, runs, job)
        for top, bottom in ((high.kept, low.kept), (high.moving, low.moving)):
            store(bottom, at, where(negative, load(bottom, at, zero), load(top, at, zero)))
    return high, low


@helper
def _write_winners(job: Job, frame: View, runs: Runs, out: View) -> None:
    _find_winners(job, frame, runs)
    for i in range(4):
        write_tile(out, i * job.size, job.numbers[i], job.rows, job)


def winning_rows(plan: Plan, frame: Tensor) -> Tensor:
    """`pair_extremes` with `winners`."""
    (out, view), runs = fresh(frame, 4 * plan.size, torch.int32), plan.derived(runs_of)
    each_tile(_write_winners, plan.derived(in_order), frame, runs, view, numbered=True)
    return out


@helper
def _gradient(job: Job, frame: View, runs: Runs, grads: Any, used: Any, out: View) -> None:
    """`used` is the range of the results, 0 for `mp2` and 1 for `mp3`, that have `grads`."""
    winners, lanes = _find_winners(job, frame, runs), job.lanes
    tile, totals, given = job.first.windows, job.top, job.bottom  # The extremes are done with.
    for row in range(job.size):
        store(totals, row * lanes, job.zero)
    for result in range(*used):
        read_tile(given, grads[result], job)
        kept, moving = winners[result]
        for row in job.rows:
            for lane in range(lanes if job.order.occupied[row] else 0):
                at = row * lanes + lane
                a, b = item(kept, at) * lanes + lane, item(moving, at) * lanes + lane
                grad, x, y = load(given, at, 1), load(tile, a, 1), load(tile, b, 1)
                if result:  # mp3 has the row's own value as a third factor.
                    store(totals, at, load(totals, at, 1) + grad * (x * y))
                    grad = grad * load(tile, at, 1)
                store(totals, a, load(totals, a, 1) + grad * y)
                store(totals, b, load(totals, b, 1) + grad * x)
    write_tile(out, job.part * job.size, totals, range(job.size), job)


def coincidence_gradient(
    plan: Plan, frame: Tensor, to_mp2: Tensor | None, to_mp3: Tensor | None
) -> Tensor:
    """The frame's gradient for an amax, given that of one or both results.

    Each tile's gradient goes to its winners while they are in the cache. Composing this from
    `winning_rows` and `route` makes forward and backward 2.6 times as slow on a dense ProtoDUNE
    frame, and 5.5 times on a sparse one.
    """
    order, runs = plan.derived(in_order), plan.derived(runs_of)
    grads = tuple(flat(frame if grad is None else grad) for grad in (to_mp2, to_mp3))
    used = int(to_mp2 is None), 1 + (to_mp3 is not None)
    # A winner may lie in any row, so each range of rows adds into a frame of its own.
    _, tasks, _ = split_rows(order, frame)
    parts = len({task.part for task in tasks})
    out, view = fresh(frame, parts * plan.size, frame.dtype)
    each_tile(_gradient, order, frame, runs, grads, used, view, numbered=True)
    return out if parts == 1 else out.unflatten(1, (parts, -1)).sum(1)
