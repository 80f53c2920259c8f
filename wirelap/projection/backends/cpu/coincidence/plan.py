"""Turns an index into the order in which `walk.py` goes through its cells, once for each plan.

A run is up to `LONGEST` cells of one row that keep one of their other two rows, while the third,
the moving row, goes through neighbouring values: a window (`backends/runs.py`).

A bundle is the runs of `WIDTH` neighbouring rows that keep the same row, so that one load of it
serves them all. It is stored as that kept row and then a window for each of the rows. Where
neighbouring rows have little in common, the width is 1, and a bundle is a single run.

A visit is some successive bundles of the same rows, whose totals stay in registers meanwhile.
Neighbouring rows cross the same wires at about the same place, so `ROWS` of them take turns, visit
by visit, and the windows that they share stay in the L1 cache.

The bundles of the first plane hold every cell once, so they can serve the plane of their kept rows
too. Their visits are marked `MUTUAL`, and those of that other plane, then not needed, `SPARE`.

An index has two orders. `quickest` serves wherever only values are wanted. `in_order` has single
runs in the order of their cells, so that the first of tied cells can win.
"""

from typing import NamedTuple

import numpy as np

from wirelap.projection.backends.compiling import helper, kernel, register_bytes
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import LONGEST, runs_of, window_type
from wirelap.projection.plan import Plan

WIDTH = register_bytes() // 8  # rows in a bundle: 8 with AVX-512, and otherwise 4
VISIT = 32  # bundles in a visit, as a rule
ROWS = 64  # rows whose visits take turns; a task has whole such groups
SAMPLE = 2**15  # about as many cells are tried before the whole index is bundled
MANY = 2**15  # entries, below which no special plan or kernel repays its making

OWN, MUTUAL, SPARE = range(3)  # a visit's `role`

# A visit has the bundles `start` to `stop`, of the rows from `row` on. The fields after `role` let
# `walk.py` skip zeros: the ranges of its kept and its moving rows, and a `heading` of 1 or -1 if
# the kept row moves on by that much from each bundle to the next, or else 0.
_FIELDS = "row start stop role least_kept most_kept least_moving most_moving heading"
_VISIT = np.dtype([(name, np.int32) for name in _FIELDS.split()])


class Order(NamedTuple):
    visits: Array  # records with the fields above
    bundles: Array  # (bundles, 1 + width), flat
    firsts: Array  # for each row, the first bundle in which it has a run; or -1 if it has no cells
    groups: Array  # the first visit of each group of ROWS rows, and the end
    width: int


class _Bundles(NamedTuple):
    """Those of the rows of one plane, sorted by their first row and then by their kept row."""

    rows: Array  # (bundles,): the first row of each
    numbers: Array  # (bundles, 1 + WIDTH): the kept row and the windows
    kept: int  # the plane of the kept rows


def _blank(size: int) -> int:
    """The window of a row that has no run in a bundle. It would reach past the last row."""
    return LONGEST * size - 1


@helper
def rows_of(window: int, size: int) -> tuple[int, int]:
    """A window's lowest row, and how many more it has. A division would be slower."""
    extra = 0
    for length in range(1, LONGEST):
        extra += window >= length * size
    return window - extra * size, extra


@kernel
def _fill_bundles(keys: Array, bits: int, size: int, blank: int, out: _Bundles) -> int:
    """Turn the sorted keys of `_bundles` into bundles, and count those."""
    count = first = bundle = length = 0
    previous, low = -2, (1 << bits) - 1
    for key in keys:
        # The head says which rows and which kept row, and the member which one of those rows.
        (head, member), known = divmod(key >> bits, WIDTH), previous >> bits
        if key == previous + 1 and length < LONGEST:  # The window grows by a row.
            out.numbers[bundle, 1 + member] += size
            length += 1
        else:
            first = first if head == known // WIDTH else count
            # A row that has several runs with one kept row needs a bundle for each.
            bundle, length = bundle + 1 if key >> bits == known else first, 1
            if bundle == count:
                out.rows[bundle], out.numbers[bundle, 0] = (head >> bits) * WIDTH, head & low
                for other in range(WIDTH):
                    out.numbers[bundle, 1 + other] = blank
                count += 1
            out.numbers[bundle, 1 + member] = key & low
        previous = key
    return count


def _bundles(index: Array, roles: list[int], size: int) -> _Bundles:
    """`roles` are the planes of the rows, of the kept rows and of the moving rows.

    Sorting the cells by (row // WIDTH, kept row, row % WIDTH, moving row) puts those of each
    bundle, and of each run, together. It also makes the runs longer than in the cells' own order.
    """
    rows, kept, moving = (index[k] for k in roles)
    bits = size.bit_length()  # with room to spare, so that no run carries into the next field
    keys = (rows // WIDTH).astype(np.int64)
    for field, span in ((kept, 1 << bits), (rows & (WIDTH - 1), WIDTH), (moving, 1 << bits)):
        keys *= span
        keys += field
    keys.sort()
    # Room for the worst case, of which the pages that are not written cost nothing.
    numbers = np.empty((len(keys), 1 + WIDTH), window_type(size))
    out = _Bundles(np.empty(len(keys), np.int32), numbers, roles[1])
    count = _fill_bundles(keys, bits, size, _blank(size), out)
    return _Bundles(out.rows[:count], out.numbers[:count], out.kept)


def _saves_loads(planes: list[_Bundles], size: int) -> bool:
    """A bundle loads a kept row and `WIDTH` windows, blank or not; a run by itself loads two."""
    runs = sum(np.count_nonzero(numbers != _blank(size)) - len(rows) for rows, numbers, _ in planes)
    return bool(sum(plane.numbers.size for plane in planes) < 2 * runs)


def _bundled(index: Array, size: int) -> list[_Bundles] | None:
    """Each plane's bundles; or None if neighbouring rows have too little in common to gain."""
    if index.size < MANY or 3 * size.bit_length() > 63:  # A key holds three rows.
        return None
    every, chosen, planes = 1 + index.shape[1] // SAMPLE, [], []
    for k, rows in enumerate(index):
        # On some of its rows, try which of the other two planes is the better one to keep.
        fours = rows // WIDTH  # NumPy divides several times faster than it takes remainders.
        sample = index[:, np.flatnonzero(fours - fours // every * every == fours[0] % every)]
        options = [[k, kept, 3 - k - kept] for kept in range(3) if kept != k]
        tried = [_bundles(sample, roles, size) for roles in options]
        best = np.argmin([len(trial.rows) for trial in tried])
        chosen.append(options[best])
        planes.append(tried[best])

    def complete(share: tuple[int, int]) -> None:
        for k in range(*share):
            planes[k] = _bundles(index, chosen[k], size)

    if every > 1 and _saves_loads(planes, size):
        threads.run(complete, threads.ranges(3, threads.threads_for(index.size)))
    return planes if _saves_loads(planes, size) else None


@kernel
def _describe(visits: Array, bundles: Array, firsts: Array, blank: int) -> None:
    """Work out each visit's later fields from its first ones, and fill in `firsts`."""
    size = len(firsts)
    for visit in visits:
        least, most, lowest, highest = size, 0, size, 0
        rises = falls = True
        for bundle in range(visit.start, visit.stop):
            kept = int(bundles[bundle, 0])
            rises &= kept == bundles[visit.start, 0] + (bundle - visit.start)
            falls &= kept == bundles[visit.start, 0] - (bundle - visit.start)
            least, most = min(least, kept), max(most, kept)
            for member in range(bundles.shape[1] - 1):
                if bundles[bundle, 1 + member] != blank:
                    low, extra = rows_of(bundles[bundle, 1 + member], size)
                    lowest, highest = min(lowest, low), max(highest, low + extra)
                    if firsts[visit.row + member] < 0:
                        firsts[visit.row + member] = bundle
        visit.least_kept, visit.most_kept = least, most
        visit.least_moving, visit.most_moving = lowest, highest
        visit.heading = 1 if rises else -1 if falls else 0


def _arranged(
    size: int, bundles: Array, starts: Array, rows: Array, turns: Array, roles: Array | int = OWN
) -> Order:
    """Describe the visits that begin at the bundles `starts`, and sort each group's by `turns`."""
    visits, firsts = np.empty(len(starts), _VISIT), np.full(size, -1, np.int32)
    visits["row"], visits["start"], visits["role"] = rows, starts, roles
    visits["stop"] = np.append(starts[1:], len(bundles))
    _describe(visits, bundles, firsts, _blank(size))
    visits = visits[np.lexsort((turns, rows // ROWS))]
    groups = np.searchsorted(visits["row"] // ROWS, np.arange(-(-size // ROWS) + 1))
    return Order(visits, bundles.ravel(), firsts, groups, bundles.shape[1] - 1)


def in_order(plan: Plan) -> Order:
    """Single runs, in the order of their cells, as the search for the first winner needs them."""
    starts, pairs, _ = plan.derived(runs_of)
    # Where cells hardly form runs, neighbouring rows share nothing and turns only cost time.
    length = VISIT if len(pairs) < 2.5 * plan.cells else 16 * VISIT
    counts = -(-np.diff(starts) // length)
    rows = np.repeat(np.arange(plan.size), counts)
    turns = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    return _arranged(plan.size, pairs, starts[rows] + turns * length, rows, turns)


def quickest(plan: Plan) -> Order:
    """Bundles of `WIDTH` rows where they gain. A visit then covers a range of `VISIT` kept rows."""
    if (planes := _bundled(plan.index.numpy(), plan.size)) is None:
        return plan.derived(in_order)
    rows, bundles = (np.concatenate([plane[i] for plane in planes]) for i in range(2))
    roles = np.array([MUTUAL, SPARE, OWN] if planes[0].kept == 1 else [MUTUAL, OWN, SPARE], np.int8)
    marks = rows, bundles[:, 0] // VISIT, roles.repeat([len(plane.rows) for plane in planes])
    starts = np.flatnonzero(np.append(True, np.any([m[1:] != m[:-1] for m in marks], axis=0)))
    return _arranged(plan.size, bundles, starts, *(mark[starts] for mark in marks))
