"""Finds the cell that has each row's extreme product, and from it the gradient of an amax.

The walk records only the winning run, whose few cells are then tried again. Of tied cells the first
must win, so the runs are walked singly and in the order of their cells, not in bundles.

Forward takes the quicker walk, in `extremes.py`, and backward walks again here for the winners.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.extremes import find_extremes
from wirelap.projection.backends.cpu.coincidence.plan import Order, in_order, rows_of
from wirelap.projection.backends.cpu.coincidence.tables import read_tile, write_tile
from wirelap.projection.backends.cpu.coincidence.tasks import Job, Winners, each_tile, split_rows
from wirelap.projection.backends.cpu.loads import item, load, on_stack, prefetch, store
from wirelap.projection.backends.cpu.memory import Array, View, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, where
from wirelap.projection.backends.runs import LONGEST, runs_of
from wirelap.projection.plan import Plan


@helper
def _name_cell(
    out: Winners, at: int, run: int, like: Lanes, best: Array, falls: Array, job: Job
) -> None:
    """Record the first cell of a run whose product is that in the tile `best`. It does as many
    lanes as `like` has, from the place `at` in the tile. `falls` is `Runs.descending`."""
    tile, lanes, lane = job.first.windows, job.lanes, at & (job.lanes - 1)
    kept, window = item(job.order.bundles, 2 * run), item(job.order.bundles, 2 * run + 1)
    lowest, extra = rows_of(window, job.size)
    x = load(tile, kept * lanes + lane, like)
    found = filled(load(out.kept, at, like), lowest)
    descending = item(falls, run) > 0
    for later in range(LONGEST):  # from the last cell to the first, which so has the last word
        cell = max(extra - later, 0)
        moving = lowest + (extra - cell if descending else cell)
        product = tables.combined(x, load(tile, moving * lanes + lane, like), job)
        wins = (product == load(best, at, like)) | (product != product)
        found = where(wins, filled(found, moving), found)
    store(out.kept, at, filled(found, kept))
    store(out.moving, at, found)


@helper
def _name_cells(out: Winners, row: int, best: Array, falls: Array, job: Job) -> None:
    """Replace a row's winning runs by their cells. `best` has the winning products."""
    at, first, one = row * job.lanes, item(job.order.firsts, row), load(job.top, 0, 1)
    won, each = load(out.kept, at, job.zero), on_stack(np.int32, 64)
    store(each, 0, won)
    # In a sparse frame most products tie at 0, so most columns keep the first run. Do all lanes as
    # if they had, and then mend the others one by one.
    _name_cell(out, at, first, job.zero, best, falls, job)
    others = job.lanes if anywhere(won != filled(won, first)) else 0
    for lane in range(others):
        prefetch(job.order.bundles, 2 * item(each, lane))
        prefetch(falls, item(each, lane))
    for lane in range(others):
        if item(each, lane) != first:
            _name_cell(out, at + lane, item(each, lane), one, best, falls, job)


@helper
def find_runs(job: Job, frame: View) -> None:
    """`find_extremes`, with the winning bundles in the `kept` tiles of `high` and `low`."""
    for row in job.rows:  # A row's first wins unless it is beaten.
        for won in (job.high.kept, job.low.kept):
            store(won, row * job.lanes, filled(load(won, 0, job.zero), job.order.firsts[row]))
    find_extremes(job, frame, job.high.kept, job.low.kept)


@helper
def _find_winners(job: Job, frame: View, falls: Array) -> None:
    """Put the winners of `mp2` in `high`, and those of `mp3` in `low`; -1 if a row has no cells."""
    find_runs(job, frame)
    high, low, zero = job.high, job.low, job.zero
    for row in job.rows:
        at = row * job.lanes
        if job.order.firsts[row] < 0:
            for tile in (high.kept, high.moving, low.kept, low.moving):
                store(tile, at, filled(load(tile, 0, zero), -1))
            continue
        negative = load(job.first.windows, at, zero) < zero
        for side in range(2 if not job.adds and anywhere(negative) else 1):
            _name_cells(low if side else high, row, job.bottom if side else job.top, falls, job)
        for top, bottom in ((high.kept, low.kept), (high.moving, low.moving)):
            store(bottom, at, where(negative, load(bottom, at, zero), load(top, at, zero)))


@helper
def _write_winners(job: Job, frame: View, falls: Array, out: View) -> None:
    _find_winners(job, frame, falls)
    tiles = job.high.kept, job.high.moving, job.low.kept, job.low.moving
    for i in range(2 if job.adds else 4):
        write_tile(out, i * job.size, tiles[i], job.rows, job)


def winning_rows(plan: Plan, frame: Tensor, adds: bool) -> Tensor:
    """`pair_extremes` with `winners`."""
    out, view = fresh(frame, plan.size * (2 if adds else 4), torch.int32)
    order, falls = plan.derived(in_order), plan.derived(runs_of).descending
    each_tile(_write_winners, order, frame, falls, view, adds=adds, numbered=True)
    return out


@helper
def _gradient(job: Job, frame: View, out: View, falls: Array, grads: Any, used: Any) -> None:
    """`used` is the range of the results, 0 for `mp2` and 1 for `mp3`, that have `grads`."""
    _find_winners(job, frame, falls)
    winners, lanes = (job.high, job.low), job.lanes
    tile, totals, given = job.first.windows, job.top, job.bottom  # The extremes are done with.
    for row in range(job.size):
        store(totals, row * lanes, job.zero)
    for result in range(*used):
        read_tile(given, grads[result], job)
        kept, moving = winners[result]
        for row in job.rows:
            for lane in range(lanes if job.order.firsts[row] >= 0 else 0):
                at = row * lanes + lane
                a, b = item(kept, at) * lanes + lane, item(moving, at) * lanes + lane
                grad, x, y = load(given, at, 1), load(tile, a, 1), load(tile, b, 1)
                if result:  # mp3 has the row's own value as a third factor.
                    store(totals, at, load(totals, at, 1) + grad * (x * y))
                    grad = grad * load(tile, at, 1)
                store(totals, a, load(totals, a, 1) + grad * y)
                store(totals, b, load(totals, b, 1) + grad * x)
    write_tile(out, job.part * job.size, totals, range(job.size), job)


def routed(body: Any, order: Order, frame: Tensor, *rest: Any, adds: bool = False) -> Tensor:
    """Run a gradient. A winner may lie in any row, so each range of rows has a frame of its own."""
    _, tasks, _ = split_rows(order, frame)
    parts = len({task.part for task in tasks})
    out, view = fresh(frame, parts * frame.shape[1], frame.dtype)
    if parts > 1:  # Tiles whose rows are not cut write only the first.
        out[:, frame.shape[1] :] = 0
    each_tile(body, order, frame, view, *rest, adds=adds, numbered=True)
    return out if parts == 1 else out.unflatten(1, (parts, -1)).sum(1)


def product_gradient(plan: Plan, frame: Tensor, to_mp2: Any, to_mp3: Any) -> Tensor:
    """The frame's gradient for an amax of products, given that of one or both results.

    Each tile's gradient goes to its winners while they are in the cache. Composing this from
    `winning_rows` and `route` makes forward and backward 2.6 times as slow on a dense ProtoDUNE
    frame, and 5.5 times on a sparse one.
    """
    grads = tuple(flat(frame if grad is None else grad) for grad in (to_mp2, to_mp3))
    used, falls = (int(to_mp2 is None), 1 + (to_mp3 is not None)), plan.derived(runs_of).descending
    return routed(_gradient, plan.derived(in_order), frame, falls, grads, used)
