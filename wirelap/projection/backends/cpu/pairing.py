"""Sums of pairs: for each tile of columns, build the runs' table, then make the visits."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import bits
from wirelap.projection.backends.cpu.access import item, load, prefetch, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.simd import filled
from wirelap.projection.backends.cpu.tables import (
    NONFINITE,
    Task,
    count_lit,
    fill_table,
    kind_of,
    lanes_for,
    run_tiles,
    write_rows,
)
from wirelap.projection.backends.cpu.visits import RUNS, visit_at, visits_of
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan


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
            fill_table(table, source, layout, task[0], size, lanes)
            if not words:
                exact |= kind_of(table, size, zero, lanes) == NONFINITE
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
        count_lit(lit, x, y, zero, lanes)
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
        write_rows(out, out_shape, 0, totals, size, task, lanes)

    return kernel(sum_pairs, lanes, both, kind, *arrays)


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        words = pair(plan, torch.from_numpy(bits.packed(frame)[None]), None)
        return bits.unpacked(words[0].numpy(), frame)
    out, *outputs = fresh((frame.shape[0], plan.size, frame.shape[2]), frame.dtype)
    kind, both = NUMPY[frame.dtype], other is not None
    lanes = lanes_for(frame, 4 if both else 8)
    function = _summer(lanes, both, kind, plan.derived(visits_of).pairs.dtype)
    scratch = [(LONGEST, kind), (LONGEST * both, kind), (1, kind)]
    run_tiles(
        function, plan, lanes, scratch, *outputs, *flat(frame), *flat(other if both else frame)
    )
    return out
