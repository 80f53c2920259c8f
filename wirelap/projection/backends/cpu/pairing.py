"""Sums of pairs, for floats and for words of bits."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import bits
from wirelap.projection.backends.cpu.access import load, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.sharing import Task, lanes_for, run_tiles
from wirelap.projection.backends.cpu.simd import filled
from wirelap.projection.backends.cpu.tables import (
    NONFINITE,
    SUM,
    count_lit,
    fill_windows,
    kind_of,
    read_rows,
    write_rows,
)
from wirelap.projection.backends.cpu.visits import Order, quickest
from wirelap.projection.backends.cpu.walking import walk, walk_cells
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan


@cache
def _summer(lanes: int, width: int, kind: Any, *arrays: Any) -> Any:
    floats, span = kind is not np.int64, lanes * width

    def sum_pairs(
        task: Task,
        scratch: tuple[Array, ...],
        order: Order,
        out: Array,
        out_shape: Shape,
        frames: tuple[tuple[Array, Shape], tuple[Array, Shape]],
        count: int,
    ) -> None:
        """With a `count` of two frames, each in turn gives the kept rows to the other's windows."""
        tables, totals, lit = (scratch[0], scratch[1]), scratch[2], scratch[3]
        size, zero = len(order[2]), filled(load(totals, 0, lanes), 0)
        form, exact = (lanes, width, zero, filled(load(totals, 0, span), 0)), False
        for i in range(count):
            read_rows(tables[i], frames[i][0], frames[i][1], task[0], size, lanes)
            count_lit(lit[i], tables[i], zero, lanes)
            fill_windows(tables[i], tables[i], SUM, size, zero, lanes)
            if floats:
                exact |= kind_of(tables[i], size, zero, lanes) == NONFINITE
        for row in range(task[1], task[2], width):
            store(totals, row * lanes, form[3])
        for i in range(count):
            j = count - 1 - i
            if not exact:
                counts = lit[i], lit[j]
                walk(totals, None, SUM, (tables[i], tables[j]), counts, order, task, form)
            elif floats:
                walk_cells(totals, None, SUM, (tables[i], tables[j]), order, task, form)
        write_rows(out, out_shape, 0, totals, size, task, lanes)

    return kernel(sum_pairs, lanes, width, kind, *arrays)


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        words = pair(plan, torch.from_numpy(bits.packed(frame)[None]), None)
        return bits.unpacked(words[0].numpy(), frame)
    out, *outputs = fresh((frame.shape[0], plan.size, frame.shape[2]), frame.dtype)
    order, kind = plan.derived(quickest), NUMPY[frame.dtype]
    frames = [flat(x) for x in (frame, other) if x is not None]
    lanes = lanes_for(frame, order)
    function = _summer(lanes, order.width, kind, order.slots.dtype)
    scratch = [(LONGEST, kind), (LONGEST * (other is not None), kind), (1, kind)]
    run_tiles(function, order, lanes, scratch, *outputs, (frames[0], frames[-1]), len(frames))
    return out
