"""Gather and scatter in one plane, a whole row of the result at a time.

A sweep keeps totals and tiles as large as a frame, which cost nothing beside a detector's cells.
They do where a row has few cells, as in `CoarsePool`, or thousands of ticks. This loop needs
neither: it reads the few rows that make up a row of the result, and writes that in its final type.
"""

from bisect import bisect_left
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.cells.totals import KEYS, key, number_of
from wirelap.projection.backends.cpu.loads import item, load, on_stack, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, flat, fresh
from wirelap.projection.backends.cpu.simd import filled, merge, where, zeros_of
from wirelap.projection.plan import Plan

STREAMS = 8  # rows that are read side by side
CHUNK = 2048  # columns, whose totals stay in the L1 cache from one such batch to the next
FEW = 16  # cells for each row
LONG = 256  # columns, from which memory serves rows in any order as fast as in a stream


class Lists(NamedTuple):
    """Row r of the result is made of the rows `sources[starts[r]:starts[r + 1]]`."""

    starts: Array
    sources: Array
    cells: Array  # the cell of each of those


def _to_cells(plan: Plan) -> Lists:
    numbers = np.arange(plan.cells + 1, dtype=np.int32)
    return Lists(numbers, plan.index[0].numpy().astype(np.int32), numbers)


def _to_rows(plan: Plan) -> Lists:
    rows = plan.index[0].numpy()
    cells = rows.argsort(kind="stable").astype(np.int32)
    starts = np.pad(np.bincount(rows, minlength=plan.size).cumsum(), (1, 0))
    return Lists(starts.astype(np.int32), cells, cells)


@cache
def _kernel(lanes: int, adds: bool, numbered: bool, weighted: bool, real: Any) -> Any:
    kind, nothing = (real, 0) if adds else (KEYS[real], int(np.iinfo(KEYS[real]).min))

    def rowwise(task: Any, lists: Any, views: Any, weights: Any, sign: float, empty: float) -> None:
        (starts, sources, cells), x, out = lists, Flat(*views[0]), Flat(*views[1])
        totals, winners = on_stack(kind, CHUNK), on_stack(np.int32, CHUNK)
        before, row = divmod(task[0], len(starts) - 1)
        blank = filled(zeros_of(kind, lanes), empty if adds else nothing)
        for target in range(task[0] * x.after, task[1] * x.after, x.after):
            start, stop = item(starts, row), item(starts, row + 1)
            for first in range(0, x.after, CHUNK):
                for batch in range(start, max(stop, start + 1), STREAMS):
                    for i in range(0, min(CHUNK, x.after - first), lanes):
                        at = min(first + i, x.after - lanes)  # The last overlaps the one before.
                        total, won = blank, filled(zeros_of(np.int32, lanes), -1)
                        if batch > start:
                            total, won = load(totals, i, lanes), load(winners, i, lanes)
                        for n in range(batch, min(batch + STREAMS, stop)):
                            place = before * x.before_stride + item(sources, n) * x.stride
                            value = load(x.array, place + at, lanes)
                            if weighted:
                                value = value * filled(value, item(weights, item(cells, n)))
                            new = value if adds else key(value, sign)
                            if numbered:
                                won = where(new > total, filled(won, item(cells, n)), won)
                            total = merge(total, new)
                        if batch + STREAMS < stop:
                            store(totals, i, total)
                            if numbered:
                                store(winners, i, won)
                            continue
                        store(
                            out.array, target + at, total if adds else number_of(total, sign, empty)
                        )
                        if numbered:
                            store(views[2][0], target + at, won)
            before, row = (before, row + 1) if row + 2 < len(starts) else (before + 1, 0)

    return kernel(rowwise, lanes, adds, numbered, weighted, real)


def suits(plan: Plan, x: Tensor, mask: Tensor | None) -> bool:
    """Whether this is the faster loop for a frame, or for values."""
    after = x.shape[2]
    if plan.planes > 1 or mask is not None or after < 8 or x.stride(2) != 1:
        return False
    return plan.cells <= FEW * plan.size or after >= LONG


def _run(
    lists: Lists, x: Tensor, weights: Any, dtype: Any, sign: float, empty: float, winners: bool
) -> list[Tensor]:
    (before, _, after), rows = x.shape, len(lists.starts) - 1
    outs, views = zip(
        *(fresh(x, rows, t) for t in (dtype, torch.int32)[: 1 + winners]), strict=True
    )
    # Threads get equal shares of the rows that are read and written.
    work = rows + len(lists.sources)
    parts = threads.ranges(before * work, threads.threads_for(8 * before * work * after))
    cuts = [a // work * rows + _row_at(lists.starts, a % work) for a, _ in parts[1:]]
    tasks = list(zip([0, *cuts], [*cuts, before * rows], strict=True))
    real = NUMPY[accumulator(x.dtype)]
    function = _kernel(16 if after >= 16 else 8, sign == 0, winners, weights is not None, real)
    factors = None if weights is None else weights[0].detach().contiguous().numpy()
    threads.run(function, tasks, lists[:], (flat(x), *views), factors, sign, float(empty))
    return list(outs)


def _row_at(starts: Array, work: int) -> int:
    return bisect_left(range(len(starts)), work, key=lambda row: row + int(starts[row]))


def gather(plan: Plan, frame: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _run(plan.derived(_to_cells), frame, weights, dtype, 0.0, -0.0, False)[0]


def scatter(plan: Plan, values: Tensor, *rest: Any) -> list[Tensor]:
    """`rest` is the weights, the result's type, `totals.merged`'s sign, `empty` and `winners`."""
    return _run(plan.derived(_to_rows), values, *rest)
