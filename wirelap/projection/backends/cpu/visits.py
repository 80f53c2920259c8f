"""The order in which the pair kernels go through the runs.

A visit is a few consecutive runs of one row. Neighbouring rows cross the same wires at about the
same place, so taking their visits in turn keeps the table's rows in L1.
"""

from typing import NamedTuple

import numpy as np

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan

RUNS = 32  # in a visit
ROWS = 64  # that take turns


class Visits(NamedTuple):
    # Seven numbers each: the row, its range of runs, and the ranges of the kept and moving rows.
    visits: Array
    starts: Array
    pairs: Array
    descending: Array
    groups: Array  # the first visit of each group of ROWS rows, and the total


def visits_of(plan: Plan) -> Visits:
    starts, pairs, descending = runs_of(plan)
    counts = -(-np.diff(starts) // RUNS)
    row = np.repeat(np.arange(plan.size), counts)
    turn = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    first = starts[row] + turn * RUNS
    kept, (extra, lowest) = pairs[:, 0], np.divmod(pairs[:, 1], plan.size)
    fields = [row, first, np.minimum(first + RUNS, starts[row + 1])]
    for least, most in ((kept, kept), (lowest, lowest + extra)):
        fields += [np.minimum.reduceat(least, first), np.maximum.reduceat(most, first)]
    order = np.lexsort((turn, row // ROWS))
    groups = np.searchsorted(row, np.arange(0, plan.size + ROWS, ROWS))
    visits = np.stack(fields, 1, dtype=np.int32)[order]
    return Visits(visits.ravel(), starts, pairs.ravel(), descending, groups)


@helper
def visit_at(visits: Array, visit: int, lit: Array) -> tuple[int, int, int, bool]:
    """A visit's row and runs, and whether its products are all 0. `lit` counts non-zero rows."""
    at = 7 * visit
    dark = item(lit, item(visits, at + 3)) == item(lit, item(visits, at + 4) + 1)
    dark |= item(lit, item(visits, at + 5)) == item(lit, item(visits, at + 6) + 1)
    return item(visits, at), item(visits, at + 1), item(visits, at + 2), dark
