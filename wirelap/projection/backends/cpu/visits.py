"""The order in which the pair kernels go through the steps.

A visit is a few consecutive steps of one bundle. Neighbouring bundles cross the same wires at about
the same place, so taking their visits in turn keeps the table's rows in L1.
"""

from typing import NamedTuple

import numpy as np

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item, prefetch
from wirelap.projection.backends.cpu.bundles import blank, bundled, places, stretches
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan

STEPS = 32  # in a visit
ROWS = 64  # that take turns
MANY = 2**15  # entries or slots, below which no special plan or kernel repays its making


class Visits(NamedTuple):
    # Seven numbers each: the first row, the range of steps, and those of the kept and moving rows.
    visits: Array
    slots: Array  # for each step, the kept row and `width` windows
    occupied: Array  # for each row, whether it has cells
    groups: Array  # the first visit of each group of ROWS rows, and the total
    width: int  # rows in a bundle


Order = tuple[Array, Array, Array]  # the first three of those, which kernels take


def _arranged(plan: Plan, slots: Array, first: Array, row: Array, turn: Array) -> Visits:
    """Put in order the visits that start at the steps `first`."""
    size, kept, windows = plan.size, slots[:, 0], np.ascontiguousarray(slots[:, 1:].T)
    extra, lowest = np.divmod(windows, size)
    highest = (lowest + extra) * (windows != blank(size))
    fields = [row, first, np.append(first[1:], len(slots))]
    for least, most in ((kept, kept), (lowest.min(0), highest.max(0))):
        fields += [np.minimum.reduceat(least, first), np.maximum.reduceat(most, first)]
    order = np.lexsort((turn, row // ROWS))
    groups = np.searchsorted(row[order] // ROWS, np.arange(-(-size // ROWS) + 1))
    occupied = np.zeros(size, bool)
    for member, own in enumerate(windows):
        occupied[row[np.minimum.reduceat(own, first) < blank(size)] + member] = True
    visits = np.stack(fields, 1, dtype=np.int32)[order]
    return Visits(visits.ravel(), slots.ravel(), occupied, groups, len(windows))


def in_order(plan: Plan) -> Visits:
    """Bundles of one row, whose steps are its runs in the order of their cells."""
    starts, pairs, _ = plan.derived(runs_of)
    # Where cells hardly form runs, neighbouring rows share nothing and turns only cost time.
    steps = STEPS if len(pairs) < 2.5 * plan.cells else 16 * STEPS
    counts = -(-np.diff(starts) // steps)
    row, turn = np.repeat(np.arange(plan.size), counts), places(counts)
    return _arranged(plan, pairs, starts[row] + turn * steps, row, turn)


def quickest(plan: Plan) -> Visits:
    planes = bundled(plan.index.numpy(), plan.size) if 3 * plan.cells >= MANY else None
    if planes is None:
        return plan.derived(in_order)
    rows, slots = map(np.concatenate, zip(*planes, strict=True))
    turns = slots[:, 0] // STEPS
    first, _ = stretches(rows * plan.size + turns, 0)
    return _arranged(plan, slots, first, rows[first], turns[first])


@helper
def visit_at(order: Order, visit: int, width: int, sparse: bool) -> tuple[int, int, int]:
    """A visit's first row, and its range of steps."""
    (visits, slots, _), at = order, 7 * visit
    stop = item(visits, at + 2)
    if not sparse:  # The bundle's next visit will be too far away for the hardware to foresee.
        for ahead in range(0, STEPS * (1 + width), 32):
            prefetch(slots, stop * (1 + width) + ahead)
    return item(visits, at), item(visits, at + 1), stop


@helper
def is_sparse(lit: Array) -> bool:
    """Whether enough rows are all 0 to be worth looking for. `lit` is from `count_lit`."""
    return bool(4 * lit[-1] < 3 * len(lit))


@helper
def _dark(lit: Array, first: int, last: int) -> bool:
    return bool(item(lit, first) == item(lit, last + 1))


@helper
def lit_steps(order: Order, visit: int, width: int, kept: Array, moving: Array) -> tuple[int, int]:
    """A visit's range of steps, less some whose products are all 0."""
    (visits, slots, _), at, stride = order, 7 * visit, 1 + width
    if _dark(kept, item(visits, at + 3), item(visits, at + 4)) or _dark(
        moving, item(visits, at + 5), item(visits, at + 6)
    ):
        return 0, 0
    first, last = item(visits, at + 1), item(visits, at + 2) - 1
    while first < last and _dark(kept, slots[first * stride], slots[first * stride]):
        first += 1
    while first < last and _dark(kept, slots[last * stride], slots[last * stride]):
        last -= 1
    return first, last + 1
