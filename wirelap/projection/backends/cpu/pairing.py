"""The pair primitives: for each tile of columns, build the runs' tables, then make the visits."""

from functools import cache
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import cpu_features, helper, kernel
from wirelap.projection.backends.cpu import bits, threads
from wirelap.projection.backends.cpu.access import item, load, on_stack, prefetch, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, aligned, flat, fresh
from wirelap.projection.backends.cpu.simd import Lanes, anywhere, filled, where
from wirelap.projection.backends.cpu.tiles import BAND, copy_in, copy_out, locate
from wirelap.projection.backends.cpu.visits import ROWS, RUNS, visit_at, visits_of
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan

# A tile, a range of rows, and the range of their visits.
Task = tuple[int, int, int, int, int]

# What a tile holds, and so how much care its products need.
NONNEGATIVE, SIGNED, NONFINITE = range(3)


@helper
def _fill(table: Array, frame: Array, shape: Shape, tile: int, size: int, lanes: int) -> None:
    offsets = on_stack(np.int64, BAND)
    locate(offsets, shape, tile * lanes, lanes)
    copy_in(table, 0, lanes, frame, shape[1], offsets, 0, 0, size)


@helper
def _write(
    out: Array, shape: Shape, frame: int, source: Array, size: int, task: Task, lanes: int
) -> None:
    """Copy the task's rows of a tile into one of the frames that are stacked in `out`."""
    offsets, (tile, first, last, _, _) = on_stack(np.int64, BAND), task
    locate(offsets, shape, tile * lanes, lanes)
    copy_out(
        source, first * lanes, lanes, out, shape[1], offsets, 0, frame * size + first, last - first
    )


@helper
def _count_lit(lit: Array, x: Array, y: Array, zero: Lanes, lanes: int) -> None:
    lit[0] = 0
    for row in range(len(lit) - 1):
        some = (load(x, row * lanes, zero) != zero) | (load(y, row * lanes, zero) != zero)
        lit[row + 1] = lit[row] + anywhere(some)


@helper
def _kind(table: Array, size: int, zero: Lanes, lanes: int) -> int:
    kind = NONNEGATIVE
    for row in range(size):
        x = load(table, row * lanes, zero)
        kind = max(kind, SIGNED * anywhere(x < zero), NONFINITE * anywhere(x - x != zero))
    return kind


@cache
def _summer(lanes: int, both: bool, kind: Any, *arrays: Any) -> Any:
    words = kind is np.int64

    def sum_pairs(
        task: Task,
        scratch: tuple[Array, Array, Array, Array],
        plan: tuple[Array, Array, Array, Array],
        out: Array,
        out_shape: Shape,
        frame: Array,
        shape: Shape,
        other: Array,
        other_shape: Shape,
    ) -> None:
        (x, y, totals, lit), (visits, _, pairs, _) = scratch, plan
        size, zero = len(lit) - 1, filled(load(x, 0, lanes), 0)
        exact = False
        for table, source, layout in ((x, frame, shape), (y, other, other_shape)):
            _fill(table, source, layout, task[0], size, lanes)
            if not words:
                exact |= _kind(table, size, zero, lanes) == NONFINITE
            for extra in range(1, LONGEST):
                for row in range(size - extra):
                    fewer = load(table, ((extra - 1) * size + row) * lanes, lanes)
                    last = load(table, (row + extra) * lanes, lanes)
                    store(
                        table, (extra * size + row) * lanes, fewer | last if words else fewer + last
                    )
            if not both:
                y = x
                break
        _count_lit(lit, x, y, zero, lanes)
        for row in range(task[1], task[2]):
            store(totals, row * lanes, zero)
        for visit in range(task[3], task[4]):
            row, first, stop, dark = visit_at(visits, visit, lit)
            if dark and not exact:
                continue
            prefetch(pairs, 2 * stop)
            prefetch(pairs, 2 * stop + RUNS)
            total = load(totals, row * lanes, lanes)
            if exact:  # inf * (0 + 1) would hide a NaN, so take the cells one by one.
                for run in range(first, stop):
                    a, (extra, lowest) = (
                        item(pairs, 2 * run) * lanes,
                        divmod(item(pairs, 2 * run + 1), size),
                    )
                    for b in range(lowest * lanes, (lowest + extra + 1) * lanes, lanes):
                        if not words:
                            total = total + load(x, a, lanes) * load(y, b, lanes)
                        if both:
                            total = total + load(y, a, lanes) * load(x, b, lanes)
            else:
                for run in range(first, stop):
                    a, b = item(pairs, 2 * run) * lanes, item(pairs, 2 * run + 1) * lanes
                    if words:
                        total = total | (load(x, a, lanes) & load(x, b, lanes))
                    else:
                        total = total + load(x, a, lanes) * load(y, b, lanes)
                    if both:
                        total = total + load(y, a, lanes) * load(x, b, lanes)
            store(totals, row * lanes, total)
        _write(out, out_shape, 0, totals, size, task, lanes)

    return kernel(sum_pairs, lanes, both, kind, *arrays)


@helper
def _first_cell(
    table: Array,
    plan: tuple[Array, Array, Array, Array],
    size: int,
    lanes: int,
    lane: int,
    run: int,
    best: float,
) -> tuple[int, int]:
    """The two rows of the first cell of a run whose product is `best`."""
    _, _, pairs, descending = plan
    a, b = item(pairs, 2 * run), item(pairs, 2 * run + 1)
    extra = 0
    for length in range(1, LONGEST):
        extra += b >= length * size
    lowest, kept = b - extra * size, item(table, a * lanes + lane)
    found = lowest
    for later in range(LONGEST):
        cell = max(extra - later, 0)
        row = lowest + (extra - cell if item(descending, run) else cell)
        product = kept * item(table, row * lanes + lane)
        found = row if (product == best) | (product != product) else found
    return a, found


@cache
def _maximiser(lanes: int, numbered: bool, real: Any, *arrays: Any) -> Any:
    def extreme_pairs(
        task: Task,
        scratch: tuple[Array, ...],
        plan: tuple[Array, Array, Array, Array],
        out: Array,
        out_shape: Shape,
        frame: Array,
        shape: Shape,
    ) -> None:
        highs, lows, top, bottom, top_runs, bottom_runs, top_rows, bottom_rows, lit = scratch
        visits, starts, pairs, _ = plan
        size, zero = len(lit) - 1, filled(load(highs, 0, lanes), 0)
        _fill(highs, frame, shape, task[0], size, lanes)
        _count_lit(lit, highs, highs, zero, lanes)
        kind = _kind(highs, size, zero, lanes)
        for row in range(size):
            high = low = load(highs, row * lanes, lanes)
            for extra in range(min(LONGEST, size - row)):
                x = load(highs, (row + extra) * lanes, lanes)
                high, low = where(x > high, x, high), where(x < low, x, low)
                store(highs, (extra * size + row) * lanes, high)
                if kind == SIGNED:
                    store(lows, (extra * size + row) * lanes, low)
        for row in range(task[1], task[2]):
            worst = 0.0 if kind == NONNEGATIVE or starts[row] == starts[row + 1] else np.inf
            store(top, row * lanes, filled(zero, 0.0 - worst))
            store(bottom, row * lanes, filled(zero, worst))
            if numbered:
                earliest = filled(load(top_runs, 0, lanes), starts[row])
                store(top_runs, row * lanes, earliest)
                store(bottom_runs, row * lanes, earliest)

        for visit in range(task[3], task[4]):
            row, first, stop, dark = visit_at(visits, visit, lit)
            if dark and kind == NONNEGATIVE:
                continue
            prefetch(pairs, 2 * stop)
            prefetch(pairs, 2 * stop + RUNS)
            at = row * lanes
            high, high_run = load(top, at, lanes), load(top_runs, at, lanes)
            if kind == NONNEGATIVE:
                for run in range(first, stop):
                    p = load(highs, item(pairs, 2 * run) * lanes, lanes)
                    p = p * load(highs, item(pairs, 2 * run + 1) * lanes, lanes)
                    high_run = where(p > high, filled(high_run, run), high_run)
                    high = where(p > high, p, high)
            else:
                low, low_run = load(bottom, at, lanes), load(bottom_runs, at, lanes)
                if kind == SIGNED:
                    for run in range(first, first + 1 if dark else stop):
                        x, b = (
                            load(highs, item(pairs, 2 * run) * lanes, lanes),
                            item(pairs, 2 * run + 1),
                        )
                        p, q = x * load(highs, b * lanes, lanes), x * load(lows, b * lanes, lanes)
                        p, q = where(p > q, p, q), where(p < q, p, q)
                        high_run = where(p > high, filled(high_run, run), high_run)
                        low_run = where(q < low, filled(low_run, run), low_run)
                        high, low = where(p > high, p, high), where(q < low, q, low)
                else:
                    for run in range(first, stop):
                        x = load(highs, item(pairs, 2 * run) * lanes, lanes)
                        extra, lowest = divmod(item(pairs, 2 * run + 1), size)
                        for b in range(lowest, lowest + extra + 1):
                            p = x * load(highs, b * lanes, lanes)
                            up = (p > high) | ((p != p) & (high == high))
                            down = (p < low) | ((p != p) & (low == low))
                            high_run = where(up, filled(high_run, run), high_run)
                            low_run = where(down, filled(low_run, run), low_run)
                            high, low = where(up, p, high), where(down, p, low)
                store(bottom, at, low)
                if numbered:
                    store(bottom_runs, at, low_run)
            store(top, at, high)
            if numbered:
                store(top_runs, at, high_run)

        if not numbered:
            for at in range(task[1] * lanes, task[2] * lanes, lanes):
                negative = load(highs, at, lanes) < zero
                store(bottom, at, where(negative, load(bottom, at, lanes), load(top, at, lanes)))
            for which, result in enumerate((top, bottom)):
                _write(out, out_shape, which, result, size, task, lanes)
        else:
            # Each winner's first row replaces its run.
            for row in range(task[1], task[2]):
                for lane in range(lanes):
                    at, first_rows, second_rows = row * lanes + lane, (-1, -1), (-1, -1)
                    if starts[row] < starts[row + 1]:
                        first_rows = second_rows = _first_cell(
                            highs, plan, size, lanes, lane, top_runs[at], top[at]
                        )
                        if highs[at] < 0:
                            second_rows = _first_cell(
                                highs, plan, size, lanes, lane, bottom_runs[at], bottom[at]
                            )
                    top_runs[at], top_rows[at] = first_rows
                    bottom_runs[at], bottom_rows[at] = second_rows
            for which, rows in enumerate((top_runs, top_rows, bottom_runs, bottom_rows)):
                _write(out, out_shape, which, rows, size, task, lanes)

    return kernel(extreme_pairs, lanes, numbered, real, *arrays)


@cache
def _register_bytes() -> int:
    return 64 if "+avx512f" in cpu_features() else 32


def _lanes(frame: Tensor, registers: int) -> int:
    """As many columns as fill that many registers, unless there are only a few."""
    few = frame.shape[0] * frame.shape[2] <= 16
    return 8 if few else min(64, registers * _register_bytes() // frame.itemsize)


def _run(
    function: Any, plan: Plan, lanes: int, scratch: list[tuple[int, Any]], *arguments: Any
) -> None:
    """`scratch` lists each thread's arrays, as (size in tiles of the frame, type)."""
    *walk, groups = plan.derived(visits_of)
    tiles = -(-arguments[1][4] // lanes)
    count = threads.threads_for(len(walk[3]) * tiles * lanes)
    # Split each tile's rows just enough to give every thread the same work.
    parts = 1 if tiles >= 8 * count else count // gcd(tiles, count)
    cuts = [
        *np.searchsorted(groups, np.arange(parts) * groups[-1] // parts).tolist(),
        len(groups) - 1,
    ]
    rows, visits = [min(cut * ROWS, plan.size) for cut in cuts], groups[cuts].tolist()
    tasks = ((t, *rows[p : p + 2], *visits[p : p + 2]) for t in range(tiles) for p in range(parts))
    queue = iter(list(tasks))

    def work(_: int) -> None:
        own = [aligned(copies * plan.size * lanes, kind) for copies, kind in scratch]
        arrays = *own, np.empty(plan.size + 1, np.int32)
        for task in queue:
            function(task, arrays, tuple(walk), *arguments)

    threads.run(work, range(count))


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        words = pair(plan, torch.from_numpy(bits.packed(frame)[None]), None)
        return bits.unpacked(words[0].numpy(), frame)
    out, *outputs = fresh((frame.shape[0], plan.size, frame.shape[2]), frame.dtype)
    kind, both = NUMPY[frame.dtype], other is not None
    lanes = _lanes(frame, 4 if both else 8)
    function = _summer(lanes, both, kind, plan.derived(visits_of).pairs.dtype)
    scratch = [(LONGEST, kind), (LONGEST * both, kind), (1, kind)]
    _run(function, plan, lanes, scratch, *outputs, *flat(frame), *flat(other if both else frame))
    return out


def pair_extremes(plan: Plan, frame: Tensor, winners: bool) -> Tensor:
    frames, dtype = (4, torch.int32) if winners else (2, frame.dtype)
    out, *outputs = fresh((frame.shape[0], frames * plan.size, frame.shape[2]), dtype)
    real, lanes = NUMPY[frame.dtype], _lanes(frame, 4)
    function = _maximiser(lanes, winners, real, plan.derived(visits_of).pairs.dtype)
    scratch = [(LONGEST, real)] * 2 + [(1, real)] * 2 + [(1, np.int32)] * 4
    _run(function, plan, lanes, scratch, *outputs, *flat(frame))
    return out
