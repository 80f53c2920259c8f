"""The inner loops of a coincidence: go through a job's visits, and join products into totals.

A bundle costs one load of its kept row, one load of a window for each of its rows, and one product.
Those rows' totals lie side by side in one vector, which stays in registers for the whole visit.
There are three walks, of which the tile's `kind_of` picks the quickest that is right for it.

For an extreme, an int32 tile `won`, unless it is None, records the first bundle that reached it.
"""

from typing import Any

import numpy as np

from wirelap.projection.backends.compiling import helper, subroutine
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import MUTUAL, OWN, SPARE, VISIT, Order
from wirelap.projection.backends.cpu.coincidence.tables import GREATEST, LEAST, SUM, joined
from wirelap.projection.backends.cpu.coincidence.tasks import Job, Table
from wirelap.projection.backends.cpu.loads import item, load, load_rows, on_stack, prefetch, store
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.cpu.simd import Lanes, filled, higher, lower, where

LISTED = 1024  # numbers, four to a visit, that `_list_visits` gives at a time


@helper
def _products(kept: Array, windows: Array, bundle: int, first: int, like: Lanes, job: Job) -> Lanes:
    """The kept row times the windows of a bundle's rows, from its `first`, to fill `like`."""
    numbers, at = job.order.bundles, bundle * (1 + job.width)
    x = simd.repeated(load(kept, item(numbers, at) * job.lanes, job.zero), like)
    return tables.combined(x, load_rows(windows, numbers, at + 1 + first, job.zero, like), job)


@helper
def _noted(wins: Lanes, bundle: int, winner: Lanes) -> Lanes:
    """`bundle` where it wins. Left to itself, LLVM would broadcast it anew for each register."""
    return where(wins, simd.opaque(filled(winner, bundle)), winner)


@helper
def _foresee(stop: int, job: Job) -> None:
    """Fetch the bundles of these rows' next visit, which is too far off for the hardware to see."""
    for ahead in range(0, VISIT * (1 + job.width), 32):
        prefetch(job.order.bundles, stop * (1 + job.width) + ahead)


@helper
def _is_sparse(table: Table) -> bool:
    """Whether enough rows are all 0 to be worth looking for."""
    return bool(4 * table.earlier[-1] < 3 * len(table.earlier))


@helper
def _nonzero_bundles(visit: Any, kept: Table, moving: Table) -> tuple[int, int]:
    """A visit's range of bundles, less some whose products are all 0.

    It is empty if all its kept rows are 0, or all its moving rows. If the kept rows follow one
    another, the bundles before the first that is not 0 and after the last are cut off too.
    """
    least, most, start, stop = visit.least_kept, visit.most_kept, visit.start, visit.stop
    before, through = item(kept.earlier, least), item(kept.earlier, most + 1)
    dark = item(moving.earlier, visit.least_moving) == item(moving.earlier, visit.most_moving + 1)
    if dark | (before == through):
        return 0, 0
    below, above = item(kept.nonzero, before) - least, most - item(kept.nonzero, through - 1)
    if visit.heading == 0:
        return start, stop
    return (start + below, stop - above) if visit.heading > 0 else (start + above, stop - below)


@subroutine
def _list_visits(
    listed: Array, order: Order, visits: range, kept: Table, moving: Table, mutual: bool
) -> int:
    """List the first row, the range of bundles and the role of each visit that is worth making, and
    return the length of the list. In a sparse tile those bundles lie far apart, so fetch them."""
    count, sparse, size = 0, _is_sparse(kept) or _is_sparse(moving), 1 + order.width
    for number in visits:
        visit = order.visits[number]
        start, stop, role = visit.start, visit.stop, visit.role if mutual else OWN
        if role == SPARE:
            continue
        if sparse:
            start, stop = _nonzero_bundles(visit, kept, moving)
            if start == stop:
                continue
            for at in range(start * size, stop * size + 31, 32):
                prefetch(order.bundles, at)
        listed[count], listed[count + 1] = visit.row, role
        listed[count + 2], listed[count + 3] = start, stop
        count += 4
    return count


@helper
def _plainly_joined(join: int, x: Lanes, total: Lanes, job: Job) -> Lanes:
    """Floats that are not negative compare as their bits do, which is quicker."""
    return higher(x, total) if join == GREATEST and not job.adds else joined(join, x, total)


@helper
def _visit_mutually(
    row: int, bundles: range, join: int, kept: Table, moving: Table, job: Job
) -> None:
    """A visit in which each window also serves its kept row, times the window's own row.

    Loads are what is scarce, so a dense ProtoDUNE frame takes a quarter less time.
    """
    lanes, zero, zeros, numbers = job.lanes, job.zero, job.zeros, job.order.bundles
    own, total = load(kept.windows, row * lanes, zeros), tables.blank(zeros, job)
    for bundle in bundles:
        at = item(numbers, bundle * (1 + job.width)) * lanes
        windows = load_rows(moving.windows, numbers, bundle * (1 + job.width) + 1, zero, zeros)
        x, other = simd.repeated(load(kept.windows, at, zero), zeros), load(job.top, at, zero)
        total = _plainly_joined(join, tables.combined(x, windows, job), total, job)
        eight = tables.combined(own, windows, job)  # which are joined into the first
        four = _plainly_joined(join, eight, simd.rotated(eight, 2), job)
        two = _plainly_joined(join, four, simd.rotated(four, 4), job)
        one = _plainly_joined(join, two, simd.rotated(two, 8), job)
        store(job.top, at, _plainly_joined(join, simd.repeated(one, zero), other, job))
    # The kept rows may be among these rows, so their totals are read only now.
    store(
        job.top, row * lanes, _plainly_joined(join, total, load(job.top, row * lanes, zeros), job)
    )


@helper
def walk(won: Array | None, join: int, kept: Table, moving: Table, job: Job) -> None:
    """Into `top`: the sum of finite products, or the greatest product in a PLAIN tile."""
    lanes, zeros, sparse = job.lanes, job.zeros, _is_sparse(kept) or _is_sparse(moving)
    # A sum in one register would wait for each addition, so two take turns.
    alternates = join == SUM and job.width * lanes <= 8
    # A mutual visit needs AVX-512's registers, and may write to any row.
    mutual = won is None and job.width == 8 and len(job.rows) == job.size and not sparse
    listed = on_stack(np.int64, LISTED)
    for first in range(job.visits.start, job.visits.stop, LISTED // 4):
        visits = range(first, min(first + LISTED // 4, job.visits.stop))
        for at in range(0, _list_visits(listed, job.order, visits, kept, moving, mutual), 4):
            row, start, stop = item(listed, at), item(listed, at + 2), item(listed, at + 3)
            if not sparse:
                _foresee(stop, job)
            if mutual and item(listed, at + 1) == MUTUAL:
                _visit_mutually(row, range(start, stop), join, kept, moving, job)
                continue
            total, spare = load(job.top, row * lanes, zeros), zeros
            if won is not None:
                winner = load(won, row * lanes, zeros)
            for bundle in range(start, stop):
                product = _products(kept.windows, moving.windows, bundle, 0, zeros, job)
                if won is not None:  # A shared comparison would make the total wait for it.
                    winner = _noted(simd.opaque(product) > total, bundle, winner)
                total = _plainly_joined(join, product, total, job)
                if alternates:
                    total, spare = spare, total
            store(job.top, row * lanes, simd.plus(spare, total) if alternates else total)
            if won is not None:
                store(won, row * lanes, winner)


@helper
def walk_signed(top_won: Array | None, bottom_won: Array | None, job: Job) -> None:
    """Into `top` and `bottom`: the greatest and the least of finite products of either sign.

    The first table has the greatest of each window and the second the least; a run's extremes are
    its kept row times those two. The registers hold both totals for only `half` of a bundle, so
    each visit is made twice.
    """
    lanes, zeros, like, sparse = job.lanes, job.zeros, job.half, _is_sparse(job.first)
    for number in job.visits:
        visit = job.order.visits[number]
        first, start, stop = visit.row * lanes, visit.start, visit.stop
        if not sparse:
            _foresee(stop, job)
        # Once the totals lie either side of 0, a product of 0 cannot change them. Then zeros can be
        # skipped, and bits can be compared in place of floats.
        top, bottom = load(job.top, first, zeros), load(job.bottom, first, zeros)
        settled = not simd.anywhere((top < zeros) | (bottom > zeros))
        if sparse and settled:
            start, stop = _nonzero_bundles(visit, job.first, job.first)
        for windows in (job.first.windows, job.second.windows):
            tables.set_blank(windows, filled(job.zero, 0.0 if settled else np.nan), job)
        for offset in range(0, job.width * lanes if start < stop else 0, simd.lanes_of(like)):
            at, (member, lane) = first + offset, divmod(offset, lanes)
            highs, lows = job.first.windows[lane:], job.second.windows[lane:]
            high, low = load(job.top, at, like), load(job.bottom, at, like)
            if top_won is not None:
                high_won, low_won = load(top_won, at, like), load(bottom_won, at, like)
            by_bits = top_won is None and settled
            if by_bits:
                high, low = higher(high, like), lower(low, filled(like, -0.0))
            for bundle in range(start, stop if by_bits else start):
                for windows in (highs, lows):
                    p = _products(highs, windows, bundle, member, like, job)
                    high, low = higher(p, high), lower(p, low)
            for bundle in range(start, start if by_bits else stop):
                p = _products(highs, highs, bundle, member, like, job)
                q = _products(highs, lows, bundle, member, like, job)
                p, q = joined(GREATEST, p, q), joined(LEAST, p, q)
                if top_won is not None:
                    high_won = _noted(p > high, bundle, high_won)
                    low_won = _noted(q < low, bundle, low_won)
                high, low = joined(GREATEST, p, high), joined(LEAST, q, low)
            store(job.top, at, high)
            store(job.bottom, at, low)
            if top_won is not None:
                store(top_won, at, high_won)
                store(bottom_won, at, low_won)


@helper
def walk_cells(totals: Array, won: Any, join: int, kept: Table, moving: Table, job: Job) -> None:
    """Any join, one cell at a time, for a tile with a NaN or an infinity. A window would hide a
    NaN: inf * (0 + 1) is inf, but inf * 0 + inf * 1 is not."""
    numbers, size, lanes, zero = job.order.bundles, job.size, job.lanes, job.zero
    for number in job.visits:
        visit = job.order.visits[number]
        for member in range(job.width):
            at = (visit.row + member) * lanes
            total = load(totals, at, zero)
            for bundle in range(visit.start, visit.stop):
                first = bundle * (1 + job.width)
                x = load(kept.windows, item(numbers, first) * lanes, zero)
                extra, lowest = divmod(item(numbers, first + 1 + member), size)
                for row in range(lowest, lowest + extra + 1 if lowest + extra < size else 0):
                    product = tables.combined(x, load(moving.windows, row * lanes, zero), job)
                    if join == SUM:
                        total = total + product
                        continue
                    wins = product > total if join == GREATEST else product < total
                    wins = wins | ((product != product) & (total == total))  # The first NaN wins.
                    total = where(wins, product, total)
                    if won is not None:
                        winner = load(won, at, zero)
                        store(won, at, where(wins, filled(winner, bundle), winner))
            store(totals, at, total)
