"""For each row, the greatest over its cells of the product of their other two rows.

That is `mp2` of an "amax" coincidence. `mp3` is the greatest product of all three rows. So it is
the row's own value times `mp2` or, where that value is negative, times the least product.
With `combine="sum"` the rows are added in place of multiplied, and no least is needed.
"""

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import quickest
from wirelap.projection.backends.cpu.coincidence.tables import GREATEST, LEAST, PLAIN, SIGNED
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile
from wirelap.projection.backends.cpu.coincidence.walk import walk, walk_cells, walk_signed
from wirelap.projection.backends.cpu.loads import load, store
from wirelap.projection.backends.cpu.memory import Array, View, fresh
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.plan import Plan


@helper
def find_extremes(job: Job, frame: View, top_won: Array | None, bottom_won: Array | None) -> bool:
    """Put the tile's greatest products in `top`, or 0 for a row with no cells. If `mp3` may need
    the least products, put those in `bottom`, and return True."""
    tables.fill_table(job.first, frame, GREATEST, job)
    kind = tables.kind_of(job.first, job)
    signed = kind != PLAIN and not job.adds
    for row in range(job.rows.start, job.rows.stop + job.width):
        has_cells = row < job.size and job.order.firsts[row] >= 0
        worst = np.inf if (signed or job.adds) and has_cells else 0.0
        store(job.top, row * job.lanes, filled(job.zero, 0.0 - worst))
        if signed:
            store(job.bottom, row * job.lanes, filled(job.zero, worst))
    if kind == PLAIN:
        walk(top_won, GREATEST, job.first, job.first, job)
    elif kind == SIGNED and signed:
        tables.fill_windows(job.second.windows, job.first.windows, LEAST, job)
        walk_signed(top_won, bottom_won, job)
    else:
        for join in range(GREATEST, LEAST + signed):
            totals, won = (job.top, top_won) if join == GREATEST else (job.bottom, bottom_won)
            walk_cells(totals, won, join, job.first, job.first, job)
    return signed


@helper
def _extremes(job: Job, frame: View, first: View, second: View, scales: bool) -> None:
    """With `scales`, write `mp2` and `mp3`. Without, stack the frames of `pair_extremes`."""
    signed, lanes, zero = find_extremes(job, frame, None, None), job.lanes, job.zero
    tables.write_tile(first, 0, job.top, job.rows, job)
    for at in range(job.rows.start * lanes, job.rows.stop * lanes if signed else 0, lanes):
        negative = load(job.first.windows, at, zero) < zero
        store(job.top, at, where(negative, load(job.bottom, at, zero), load(job.top, at, zero)))
    if scales:
        tables.scale_totals(job)
    if scales or not job.adds:
        tables.write_tile(second, 0 if scales else job.size, job.top, job.rows, job)


def fill_extremes(plan: Plan, frame: Tensor, mp2: View, mp3: View, adds: bool) -> None:
    """Write both results of an "amax" coincidence."""
    each_tile(_extremes, plan.derived(quickest), frame, mp2, mp3, True, adds=adds)


def extreme_values(plan: Plan, frame: Tensor, adds: bool) -> Tensor:
    """`pair_extremes` without `winners`."""
    out, view = fresh(frame, plan.size * (1 if adds else 2), frame.dtype)
    each_tile(_extremes, plan.derived(quickest), frame, view, view, False, adds=adds)
    return out
