"""Sums of pairs, for floats and for words of bits."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import bits
from wirelap.projection.backends.cpu.access import load, store
from wirelap.projection.backends.cpu.coincidence.plan import Order, quickest
from wirelap.projection.backends.cpu.coincidence.sharing import Scratch, Task, run_tiles, shared_out
from wirelap.projection.backends.cpu.coincidence.tables import (
    NONFINITE,
    SUM,
    count_lit,
    fill_windows,
    kind_of,
    read_rows,
    scale_rows,
    write_rows,
)
from wirelap.projection.backends.cpu.coincidence.walking import walk, walk_cells
from wirelap.projection.backends.cpu.memory import Array, Shape, flat, fresh
from wirelap.projection.backends.cpu.simd import filled
from wirelap.projection.plan import Plan


@cache
def _summer(lanes: int, width: int, kind: Any, *arrays: Any) -> Any:
    floats, span = kind.kind == "f", lanes * width

    def sum_pairs(
        task: Task,
        scratch: Scratch,
        order: Order,
        out_shape: Shape,
        out: Array,
        scaled: Array,
        frames: tuple[tuple[Array, Shape], tuple[Array, Shape]],
        count: int,
    ) -> None:
        """With a `count` of two frames, each in turn gives the kept rows to the other's windows."""
        tables, totals, lit = scratch[0], scratch[0][count], scratch[1]
        size, zero = len(order[2]), filled(load(totals, 0, lanes), 0)
        form, exact = (lanes, width, zero, filled(load(totals, 0, span), 0)), False
        for i in range(count):
            read_rows(tables[i], frames[i][0], frames[i][1], task[0], size, zero)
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
        write_rows(out, out_shape, totals, task, zero)
        if len(scaled):
            scale_rows(totals, tables[0], order[2], task, zero, lanes)
            write_rows(scaled, out_shape, totals, task, zero)

    return kernel(sum_pairs, lanes, width, kind, *arrays)


def fill_sums(plan: Plan, frames: list[Tensor], shape: Shape, out: Array, scaled: Array) -> None:
    """Write `pair` of one or two frames; and, unless `scaled` is empty, that times the first."""
    order, kind, count = plan.derived(quickest), out.dtype, len(frames)
    shares, first = shared_out(order, shape, out.itemsize), flat(frames[0])
    function = _summer(shares[1], order.width, kind, order.slots.dtype)
    both = first, flat(frames[1]) if count > 1 else first
    run_tiles(function, shares, 1 + count, kind, shape, out, scaled, both, count)


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        words = pair(plan, torch.from_numpy(bits.packed(frame)[None]), None)
        return bits.unpacked(words[0].numpy(), frame)
    out, array, shape = fresh((frame.shape[0], plan.size, frame.shape[2]), frame.dtype)
    fill_sums(plan, [frame] if other is None else [frame, other], shape, array, array[:0])
    return out
