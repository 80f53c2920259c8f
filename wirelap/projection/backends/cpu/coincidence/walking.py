"""The pair kernels' inner loops: join each step's products into its bundle's totals.

A bundle's totals lie side by side in one vector, which stays in registers for a visit. For an
extreme, `won` may record the first step that reached it.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import item, load, load_rows, on_stack, store
from wirelap.projection.backends.cpu.coincidence.plan import (
    Order,
    foresee,
    is_sparse,
    list_visits,
    lit_steps,
    visit_at,
)
from wirelap.projection.backends.cpu.coincidence.sharing import Task
from wirelap.projection.backends.cpu.coincidence.tables import (
    GREATEST,
    LEAST,
    SUM,
    joined,
    set_blank,
)
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.cpu.simd import (
    Lanes,
    anywhere,
    filled,
    lanes_of,
    operation,
    repeated,
    retyped,
    times,
    where,
)

LISTED = 768  # numbers, three to a visit, that are listed at a time

# The lanes of a tile, the rows of a bundle, and zeros for one row and for a bundle.
Form = tuple[int, int, Lanes, Lanes]


def _by_bits(compare: str) -> Any:
    """The float whose bits are the greater integer. That leaves the multipliers free."""

    @operation(lambda x, y: x)
    def by_bits(context: Any, builder: Any, call: Any, x: Any, y: Any) -> Any:
        integers = retyped(ir.IntType(call.return_type.dtype.bitwidth), x)
        a, b = builder.bitcast(x, integers), builder.bitcast(y, integers)
        return builder.bitcast(builder.select(getattr(builder, compare)(">", a, b), a, b), x.type)

    return by_bits


# Without NaN: the greater, if either has no sign bit; and the lesser, if either has one.
_higher, _lower = _by_bits("icmp_signed"), _by_bits("icmp_unsigned")


@helper
def _products(
    kept: Array, windows: Array, slots: Array, step: int, member: int, form: Form
) -> Lanes:
    lanes, width, one, zero = form
    at = step * (1 + width)
    x = repeated(load(kept, item(slots, at) * lanes, one), zero)
    return times(x, load_rows(windows, slots, at + 1 + member, lanes, one, zero))


@helper
def walk(
    totals: Array,
    won: Array | None,
    join: int,
    tables: tuple[Array, Array],
    lit: tuple[Array, Array],
    order: Order,
    task: Task,
    form: Form,
) -> None:
    """Sums, or the greatest of products that are not negative. `tables` and their `lit` counts are
    of the kept rows and of the windows."""
    (lanes, width, _, zero), sparse = form, is_sparse(lit[0]) or is_sparse(lit[1])
    # A sum in one register would wait for each addition, so two take turns.
    alternates = join == SUM and width * lanes <= 8
    listed = on_stack(np.int64, LISTED)
    for start in range(task[3], task[4], LISTED // 3):
        end = min(start + LISTED // 3, task[4])
        for at in range(0, list_visits(listed, order, start, end, width, lit), 3):
            row, first, stop = item(listed, at), item(listed, at + 1), item(listed, at + 2)
            if not sparse:
                foresee(order, stop, width)
            total, spare = load(totals, row * lanes, zero), zero
            if won is not None:
                winner = load(won, row * lanes, zero)
            for step in range(first, stop):
                product = _products(tables[0], tables[1], order[1], step, 0, form)
                if won is not None:
                    winner = where(product > total, filled(winner, step), winner)
                total = joined(SUM, product, total) if join == SUM else _higher(product, total)
                if alternates:
                    total, spare = spare, total
            store(totals, row * lanes, joined(SUM, spare, total) if alternates else total)
            if won is not None:
                store(won, row * lanes, winner)


@helper
def walk_signed(
    totals: tuple[Array, Array],
    high_won: Array | None,
    low_won: Array | None,
    highs: Array,
    lows: Array,
    lit: Array,
    order: Order,
    task: Task,
    form: Form,
    part: Form,
) -> None:
    """The greatest and the least product, from tables of the greatest and least of each window.

    The registers hold both for only a `part` of a bundle, so each visit is made part by part.
    Once the greatest and the least lie either side of 0, their bits can be compared instead.
    """
    (lanes, width, one, zero), like, sparse = form, part[3], is_sparse(lit)
    for visit in range(task[3], task[4]):
        row, first, stop = visit_at(order, visit)
        if not sparse:
            foresee(order, stop, width)
        top, bottom = load(totals[0], row * lanes, zero), load(totals[1], row * lanes, zero)
        settled = not anywhere((top < zero) | (bottom > zero))  # so that a 0 cannot count
        if sparse and settled:
            first, stop = lit_steps(order, visit, lit, lit)
        for table in (highs, lows):
            set_blank(table, len(order[2]), filled(one, 0.0 if settled else np.nan), lanes)
        for offset in range(0, width * lanes if first < stop else 0, lanes_of(like)):
            at, (member, lane) = row * lanes + offset, divmod(offset, lanes)
            upper, lower = highs[lane:], lows[lane:]
            high, low = load(totals[0], at, like), load(totals[1], at, like)
            if high_won is not None:
                high_step, low_step = load(high_won, at, like), load(low_won, at, like)
            by_bits = high_won is None and settled
            if by_bits:
                high, low = _higher(high, like), _lower(low, filled(like, -0.0))
            for step in range(first, stop if by_bits else first):
                for windows in (upper, lower):
                    p = _products(upper, windows, order[1], step, member, part)
                    high, low = _higher(p, high), _lower(p, low)
            for step in range(first, first if by_bits else stop):
                p = _products(upper, upper, order[1], step, member, part)
                q = _products(upper, lower, order[1], step, member, part)
                p, q = joined(GREATEST, p, q), joined(LEAST, p, q)
                if high_won is not None:
                    high_step = where(p > high, filled(high_step, step), high_step)
                    low_step = where(q < low, filled(low_step, step), low_step)
                high, low = joined(GREATEST, p, high), joined(LEAST, q, low)
            store(totals[0], at, high)
            store(totals[1], at, low)
            if high_won is not None:
                store(high_won, at, high_step)
                store(low_won, at, low_step)


@helper
def walk_cells(
    totals: Array,
    won: Array | None,
    join: int,
    tables: tuple[Array, Array],
    order: Order,
    task: Task,
    form: Form,
) -> None:
    """One cell at a time, since a window would hide a NaN, as in inf * (0 + 1)."""
    (_, slots, occupied), (lanes, width, one, _) = order, form
    size, stride = len(occupied), 1 + width
    for visit in range(task[3], task[4]):
        row, first, stop = visit_at(order, visit)
        for member in range(width):
            at = (row + member) * lanes
            total = load(totals, at, one)
            for step in range(first, stop):
                x = load(tables[0], item(slots, step * stride) * lanes, one)
                extra, lowest = divmod(item(slots, step * stride + 1 + member), size)
                for cell in range(lowest, lowest + extra + 1 if lowest + extra < size else 0):
                    product = x * load(tables[1], cell * lanes, one)
                    if join == SUM:
                        total = total + product
                        continue
                    wins = product > total if join == GREATEST else product < total
                    wins = wins | ((product != product) & (total == total))
                    total = where(wins, product, total)
                    if won is not None:
                        winner = load(won, at, one)
                        store(won, at, where(wins, filled(winner, step), winner))
            store(totals, at, total)
