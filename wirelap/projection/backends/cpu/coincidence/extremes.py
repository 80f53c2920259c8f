"""For each row, the greatest over its cells of the product of their other two rows.

That is `mp2` of an "amax" coincidence. `mp3` is the greatest product of all three rows. So it is
the row's own value times `mp2` or, where that value is negative, times the least product.
"""

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import quickest
from wirelap.projection.backends.cpu.coincidence.tables import GREATEST, LEAST, NONNEGATIVE, SIGNED
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile
from wirelap.projection.backends.cpu.coincidence.walk import walk, walk_cells, walk_signed
from wirelap.projection.backends.cpu.loads import load, store
from wirelap.projection.backends.cpu.memory import Array, View, fresh
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.plan import Plan


@helper
def find_extremes(job: Job, frame: View, top_won: Array | None, bottom_won: Array | None) -> int:
    """Put the tile's greatest products in `top`, and return its kind. Unless that is NONNEGATIVE,
    also put the least in `bottom`. A row with no cells gets 0."""
    tables.fill_table(job.first, frame, GREATEST, job)
    kind = tables.kind_of(job.first, job)
    for row in range(job.rows.start, job.rows.stop + job.width):
        has_cells = row < job.size and job.order.occupied[row]
        worst = np.inf if kind != NONNEGATIVE and has_cells else 0.0
        store(job.top, row * job.lanes, filled(job.zero, 0.0 - worst))
        if kind != NONNEGATIVE:
            store(job.bottom, row * job.lanes, filled(job.zero, worst))
    if kind == NONNEGATIVE:
        walk(top_won, GREATEST, job.first, job.first, job)
    elif kind == SIGNED:
        tables.fill_windows(job.second.windows, job.first.windows, LEAST, job)
        walk_signed(top_won, bottom_won, job)
    else:
        for join in range(GREATEST, LEAST + 1):
            totals, won = (job.top, top_won) if join == GREATEST else (job.bottom, bottom_won)
            walk_cells(totals, won, join, job.first, job.first, job)
    return kind


@helper
def _extremes(job: Job, frame: View, first: View, second: View, scales: bool) -> None:
    """With `scales`, write `mp2` and `mp3`. Without, stack the two frames of `pair_extremes`."""
    kind, lanes, zero = find_extremes(job, frame, None, None), job.lanes, job.zero
    tables.write_tile(first, 0, job.top, job.rows, job)
    if kind != NONNEGATIVE:
        for at in range(job.rows.start * lanes, job.rows.stop * lanes, lanes):
            negative = load(job.first.windows, at, zero) < zero
            store(job.top, at, where(negative, load(job.bottom, at, zero), load(job.top, at, zero)))
    if scales:
        tables.scale_totals(job)
    tables.write_tile(second, 0 if scales else job.size, job.top, job.rows, job)


def fill_extremes(plan: Plan, frame: Tensor, mp2: View, mp3: View) -> None:
    """Write both results of an "amax" coincidence."""
    each_tile(_extremes, plan.derived(quickest), frame, mp2, mp3, True)


def extreme_values(plan: Plan, frame: Tensor) -> Tensor:
    """`pair_extremes` without `winners`."""
    out, view = fresh(frame, 2 * plan.size, frame.dtype)
    each_tile(_extremes, plan.derived(quickest), frame, view, view, False)
    return out
