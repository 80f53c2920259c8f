"""Gather and scatter in one plane, a whole row of the result at a time.

A sweep keeps totals and tiles as large as a frame, which cost nothing beside a detector's cells.
They do where a row has few cells, as in `CoarsePool`, or thousands of ticks. These loops need
neither: they read the rows that make up a row of the result, and write that in its final type.
A row's last vector overlaps the one before it, in order to be full.
"""

from bisect import bisect_left
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.cells.totals import KEYS, key, number_of
from wirelap.projection.backends.cpu.loads import item, load, on_stack, prefetch, size_of, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, View, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, filled, merge, where, zeros_of
from wirelap.projection.plan import Plan

STREAMS = 8  # rows that are read side by side
PLACES = 2 * STREAMS  # those, and the ones to prefetch
CHUNK = 2048  # columns, whose totals stay in the L1 cache from one such batch to the next
AHEAD = 4096  # bytes to prefetch
FEW = 16  # cells for each row
# The columns from which a row of any number of cells gains. A scatter reads them out of order.
LONG = {"gather": 32, "scatter": 256}


def suits(plan: Plan, x: Tensor, mask: Tensor | None, operation: str) -> bool:
    """Whether these are the faster loops for a frame, or for values."""
    if plan.planes > 1 or mask is not None or x.shape[2] < 8 or x.stride(2) != 1:
        return False
    return plan.cells <= FEW * plan.size or x.shape[2] >= LONG[operation]


def _lanes(x: Tensor) -> int:
    return 16 if x.shape[2] >= 16 else 8


def _factors(weights: Tensor | None) -> Array | None:
    return None if weights is None else weights[0].detach().contiguous().numpy()


@helper
def _weighted(weights: Array | None, cell: int, x: Lanes) -> Lanes:
    return x if weights is None else x * filled(x, item(weights, cell))


@helper
def _fetch(array: Array, at: int, lanes: int) -> None:
    for line in range(0, lanes, 64 // size_of(array)):
        prefetch(array, at + line)


@cache
def _gatherer(lanes: int) -> Any:
    def gather_rows(task: Any, rows: Array, frame: View, out: Array, weights: Any) -> None:
        x = Flat(*frame)
        (before, cell), last = divmod(task[0], len(rows)), x.after - lanes
        for target in range(task[0] * x.after, task[1] * x.after, x.after):
            source = before * x.before_stride + item(rows, cell) * x.stride
            for i in range(0, x.after, lanes):
                _fetch(out, target + i + AHEAD // size_of(out), lanes)
                value = load(x.array, source + min(i, last), lanes)
                store(out, target + min(i, last), _weighted(weights, cell, value))
            before, cell = (before, cell + 1) if cell + 1 < len(rows) else (before + 1, 0)

    return kernel(gather_rows, lanes)


def gather(plan: Plan, frame: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    out, view = fresh(frame, plan.cells, dtype)
    tasks = threads.ranges(len(frame) * plan.cells, threads.threads_for(2 * out.numel()))
    arguments = plan.index[0].numpy(), flat(frame), view[0], _factors(weights)
    threads.run(_gatherer(_lanes(frame)), tasks, *arguments)
    return out


@cache
def _scatterer(lanes: int, adds: bool, numbered: bool, real: Any) -> Any:
    kind, nothing = (real, 0) if adds else (KEYS[real], int(np.iinfo(KEYS[real]).min))

    def scatter_rows(
        task: Any, lists: Any, values: View, outs: Any, weights: Any, how: Any
    ) -> None:
        (starts, cells), x, (sign, empty) = lists, Flat(*values), how
        totals, winners = on_stack(kind, CHUNK), on_stack(np.int32, CHUNK)
        places, ahead = on_stack(np.int64, PLACES), AHEAD // size_of(x.array) // x.after + STREAMS
        blank, nobody = (
            filled(zeros_of(kind, lanes), nothing),
            filled(zeros_of(np.int32, lanes), -1),
        )
        before, row = divmod(task[0], len(starts) - 1)
        for target in range(task[0] * x.after, task[1] * x.after, x.after):
            start, stop, base = item(starts, row), item(starts, row + 1), before * x.before_stride
            for first in range(0, x.after, CHUNK):
                for batch in range(start, max(stop, start + 1), STREAMS):
                    count = min(STREAMS, stop - batch)
                    for n in range(count):
                        later = item(cells, min(batch + n + ahead, len(cells) - 1))
                        places[n] = base + item(cells, batch + n) * x.stride
                        places[STREAMS + n] = base + later * x.stride
                    for i in range(0, min(CHUNK, x.after - first), lanes):
                        at, total, won = min(first + i, x.after - lanes), blank, nobody
                        if batch > start:
                            total, won = load(totals, i, lanes), load(winners, i, lanes)
                        for n in range(count):
                            _fetch(x.array, item(places, STREAMS + n) + at, lanes)
                            cell, value = (
                                item(cells, batch + n),
                                load(x.array, item(places, n) + at, lanes),
                            )
                            value = _weighted(weights, cell, value)
                            new = value if adds else key(value, sign)
                            won = where(new > total, filled(won, cell), won)
                            total = merge(total, new)
                        if batch + STREAMS < stop:
                            store(totals, i, total)
                            if numbered:
                                store(winners, i, won)
                        else:
                            store(
                                outs[0],
                                target + at,
                                total if adds else number_of(total, sign, empty),
                            )
                            if numbered:
                                store(outs[1], target + at, won)
            before, row = (before, row + 1) if row + 2 < len(starts) else (before + 1, 0)

    return kernel(scatter_rows, lanes, adds, numbered, real)


def _by_row(plan: Plan) -> tuple[Array, Array]:
    """Where each row's cells start in the second array, which lists them in order."""
    rows = plan.index[0].numpy()
    starts = np.pad(np.bincount(rows, minlength=plan.size).cumsum(), (1, 0))
    return starts, rows.argsort(kind="stable").astype(np.int32)


def scatter(
    plan: Plan, values: Tensor, weights: Any, dtypes: list[torch.dtype], sign: float, empty: float
) -> list[Tensor]:
    """A second type asks for the winners. `sign` and `empty` are as in `totals.merged`."""
    (starts, cells), rows = plan.derived(_by_row), plan.size
    outs, views = zip(*(fresh(values, rows, dtype) for dtype in dtypes), strict=True)

    def row_at(done: int) -> int:
        before, done = divmod(done, rows + plan.cells)
        return before * rows + bisect_left(range(rows), done, key=lambda row: row + starts[row])

    # Threads get equal shares of the rows that are read and written.
    work = len(values) * (rows + plan.cells)
    parts = threads.ranges(work, threads.threads_for(2 * work * values.shape[2]))
    cuts = [0, *(row_at(start) for start, _ in parts[1:]), len(values) * rows]
    function = _scatterer(
        _lanes(values), sign == 0, len(outs) > 1, NUMPY[accumulator(values.dtype)]
    )
    arguments = flat(values), tuple(view[0] for view in views), _factors(weights)
    threads.run(function, list(pairwise(cuts)), (starts, cells), *arguments, (sign, float(empty)))
    return list(outs)
