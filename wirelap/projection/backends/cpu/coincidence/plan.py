"""The order in which the pair kernels go through the steps.

A visit is a few consecutive steps of one bundle. Neighbouring bundles cross the same wires at about
the same place, so taking their visits in turn keeps the table's rows in L1.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from wirelap.projection.backends.compiling import helper, kernel, subroutine
from wirelap.projection.backends.cpu.access import item, prefetch
from wirelap.projection.backends.cpu.coincidence.bundles import blank, bundled, unpacked
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan

FIELDS = 8
STEPS = 32  # in a visit
ROWS = 64  # that take turns
MANY = 2**15  # entries or slots, below which no special plan or kernel repays its making


class Visits(NamedTuple):
    # FIELDS numbers each: the first row; the range of steps; those of the kept and moving rows; and
    # 1 or -1 if every step moves the kept row on by that much, or else 0.
    visits: Array
    slots: Array  # for each step, the kept row and `width` windows
    occupied: Array  # for each row, whether it has cells
    groups: Array  # the first visit of each group of ROWS rows, and the total
    width: int  # rows in a bundle


Order = tuple[Array, Array, Array]  # the first three of those, which kernels take


@cache
def _describer(dtype: Any) -> Any:
    def describe(visits: Array, slots: Array, occupied: Array, blank: int) -> None:
        """Work out each visit's later fields from its first three, and mark the rows with cells."""
        size = len(occupied)
        for visit in visits:
            row, first, stop = visit[0], visit[1], visit[2]
            least, most, lowest, highest = size, 0, size, 0
            rises = falls = True
            for step in range(first, stop):
                kept = int(slots[step, 0])
                rises &= kept == slots[first, 0] + (step - first)
                falls &= kept == slots[first, 0] - (step - first)
                least, most = min(least, kept), max(most, kept)
                for member in range(slots.shape[1] - 1):
                    if slots[step, 1 + member] != blank:
                        low, extra = unpacked(slots[step, 1 + member], size)
                        lowest, highest = min(lowest, low), max(highest, low + extra)
                        occupied[row + member] = True
            visit[3], visit[4], visit[5], visit[6] = least, most, lowest, highest
            visit[7] = 1 if rises else -1 if falls else 0

    return kernel(describe, dtype)


def _arranged(plan: Plan, slots: Array, first: Array, row: Array, turn: Array) -> Visits:
    """Put in order the visits that start at the steps `first`."""
    visits, occupied = np.empty((len(first), FIELDS), np.int32), np.zeros(plan.size, bool)
    visits[:, :3] = np.stack([row, first, np.append(first[1:], len(slots))], 1)
    _describer(slots.dtype)(visits, slots, occupied, blank(plan.size))
    order = np.lexsort((turn, row // ROWS))
    groups = np.searchsorted(row[order] // ROWS, np.arange(-(-plan.size // ROWS) + 1))
    return Visits(visits[order].ravel(), slots.ravel(), occupied, groups, slots.shape[1] - 1)


def in_order(plan: Plan) -> Visits:
    """Bundles of one row, whose steps are its runs in the order of their cells."""
    starts, pairs, _ = plan.derived(runs_of)
    # Where cells hardly form runs, neighbouring rows share nothing and turns only cost time.
    steps = STEPS if len(pairs) < 2.5 * plan.cells else 16 * STEPS
    counts = -(-np.diff(starts) // steps)
    row = np.repeat(np.arange(plan.size), counts)
    turn = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    return _arranged(plan, pairs, starts[row] + turn * steps, row, turn)


def quickest(plan: Plan) -> Visits:
    planes = bundled(plan.index.numpy(), plan.size) if 3 * plan.cells >= MANY else None
    if planes is None:
        return plan.derived(in_order)
    rows, slots = map(np.concatenate, zip(*planes, strict=True))
    turns = slots[:, 0] // STEPS
    first = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]) | (turns[1:] != turns[:-1])))
    return _arranged(plan, slots, first, rows[first], turns[first])


@helper
def foresee(order: Order, stop: int, width: int) -> None:
    """Fetch a bundle's next visit, which will be too far away for the hardware to foresee."""
    for ahead in range(0, STEPS * (1 + width), 32):
        prefetch(order[1], stop * (1 + width) + ahead)


@helper
def visit_at(order: Order, visit: int) -> tuple[int, int, int]:
    """A visit's first row, and its range of steps."""
    visits, at = order[0], FIELDS * visit
    return item(visits, at), item(visits, at + 1), item(visits, at + 2)


@helper
def is_sparse(lit: Array) -> bool:
    """Whether enough rows are all 0 to be worth looking for. `lit` is from `count_lit`."""
    return bool(4 * lit[0, -1] < 3 * lit.shape[1])


@helper
def lit_steps(order: Order, visit: int, kept: Array, moving: Array) -> tuple[int, int]:
    """A visit's range of steps, less some whose products are all 0."""
    visits, at = order[0], FIELDS * visit
    least, most = item(visits, at + 3), item(visits, at + 4)
    before, through = item(kept[0], least), item(kept[0], most + 1)
    dark = item(moving[0], item(visits, at + 5)) == item(moving[0], item(visits, at + 6) + 1)
    if dark | (before == through):
        return 0, 0
    first, stop, heading = item(visits, at + 1), item(visits, at + 2), item(visits, at + 7)
    below, above = item(kept[1], before) - least, most - item(kept[1], through - 1)
    if heading == 0:
        return first, stop
    return (first + below, stop - above) if heading > 0 else (first + above, stop - below)


@subroutine
def list_visits(
    listed: Array, order: Order, start: int, end: int, width: int, lit: tuple[Array, Array]
) -> int:
    """List what `visit_at` gives for the visits worth making, and start to fetch their steps if
    they are scattered. Returns the length of the list."""
    count, sparse = 0, is_sparse(lit[0]) or is_sparse(lit[1])
    for visit in range(start, end):
        row, first, stop = visit_at(order, visit)
        if sparse:
            first, stop = lit_steps(order, visit, lit[0], lit[1])
            if first == stop:
                continue
            for at in range(first * (1 + width), stop * (1 + width) + 31, 32):
                prefetch(order[1], at)
        listed[count], listed[count + 1], listed[count + 2] = row, first, stop
        count += 3
    return count
