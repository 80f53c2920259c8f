"""The loop of every primitive that reduces cells to rows, level by level of a schedule.

A `source` reads a tile of entries. A `Rule` takes them into a state, which is a tuple of blocks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.schedule import Level, schedule
from wirelap.projection.backends.cuda.tiles import (
    WIDE,
    Axes,
    Scalar,
    Tuple,
    axes_of,
    blocks,
    columns_from,
    fitted,
    joined,
    launch,
    load,
    store,
    tile_of,
)
from wirelap.projection.plan import Plan


class Rule(NamedTuple):
    how: str
    start: tuple[float, ...]  # the state of no entries; an int marks a part that is int32
    take: Any  # takes values and their entries' numbers, which ascend, or are -1 for none
    merge: Any  # takes another state


@triton.jit
def plainly(state: Tuple, new: Tuple, HOW: tl.constexpr) -> Tuple:
    return (joined(state[0], new[0], HOW),)


SUM = Rule("sum", (0.0,), plainly, plainly)


@triton.jit
def reduce_kernel(
    outs: Tuple,
    inputs: Tuple,
    level: Tuple,
    programs: Scalar,
    inner: Scalar,
    SOURCE: tl.constexpr,
    JOIN: tl.constexpr,
    HOW: tl.constexpr,
    START: tl.constexpr,
    PLANES: tl.constexpr,
    EVEN: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Without a SOURCE, the inputs are the states of the level before."""
    firsts, steps, table, targets = level
    tiles, lanes = (inner + COLUMNS - 1) // COLUMNS, tl.arange(0, LANES)
    first = (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS
    columns = columns_from(first, tl.arange(0, COLUMNS), inner, EVEN)
    outer, program = tl.program_id(0) // tiles // programs, tl.program_id(0) // tiles % programs
    slab, last_slab = tl.load(firsts + program), tl.load(firsts + program + 1)
    step = tl.load(steps + slab)
    while slab < last_slab:
        last_step = tl.load(steps + slab + 1)
        rows = tl.load(targets + slab.to(tl.int64) * LANES + lanes)
        state = ()  # type: Tuple
        for part in tl.static_range(len(outs)):
            state += (tl.full((LANES, COLUMNS), START[part], outs[part].data.dtype.element_ty),)
        while step < last_step:
            for ahead in tl.static_range(UNROLL):
                entries = tl.load(table + step.to(tl.int64) * LANES + ahead * LANES + lanes)
                unsigned = entries.to(tl.uint32)  # which is divided in fewer instructions
                tile = tile_of(outer, unsigned // PLANES, entries >= 0, columns)
                if SOURCE is None:
                    new = ()  # type: Tuple
                    for part in tl.static_range(len(outs)):
                        new += (load(inputs[part], tile, START[part]),)
                else:
                    x, live = SOURCE(tile, (unsigned % PLANES).to(tl.int32), *inputs)
                    new = x, tl.where(live, entries[:, None], -1)
                state = JOIN(state, new, HOW)
            step += UNROLL
        tile = tile_of(outer, rows, rows >= 0, columns)
        for part in tl.static_range(len(outs)):
            store(outs[part], tile, state[part])
        slab += 1


def _run(
    level: Level,
    sweep: tuning.Sweep,
    axes: Axes,
    outs: list[Tensor],
    inputs: tuple[Any, ...],
    **constants: Any,
) -> None:
    # Whatever doubles the registers that a column needs halves the columns.
    columns = fitted(max(1, sweep.columns * 4 // outs[0].itemsize), axes.inner)
    per_warp = 32 if sweep.columns < 16 else 512 // outs[0].itemsize
    programs, lanes = len(level.firsts) - 1, sweep.slabs.lanes
    launch(
        reduce_kernel,
        axes.outer * programs * blocks(axes.inner, columns),
        outs[0],
        axes.views(outs),
        inputs,
        tuple(level[:4]),
        programs,
        axes.inner,
        EVEN=axes.even,
        LANES=lanes,
        COLUMNS=columns,
        UNROLL=sweep.unroll,
        num_warps=min(sweep.warps, blocks(lanes * columns, per_warp)),
        maxnreg=sweep.registers,
        **constants,
    )


def reduced(
    plan: Plan, rule: Rule, source: Any, option: Any, *inputs: Any, empty: float | None = None
) -> list[Tensor]:
    """Each row's state, from `source(tile, planes, *inputs, option)`. The first input is of cells.

    `empty` replaces the state's first part in a row that the index never names.
    """
    cells: Tensor = inputs[0]
    axes, real = axes_of(cells), accumulator(cells.dtype)
    types = [torch.int32 if isinstance(start, int) else real for start in rule.start]
    sweep = tuning.SCATTER[axes.layout, plan.planes > 1]
    later = tuning.SCATTER["wide" if axes.inner >= WIDE else "narrow", False]
    options = {"SOURCE": source, "JOIN": rule.take, "PLANES": plan.planes}
    if len(types) + sum(x is not None for x in inputs) > tuning.LIGHT:
        sweep = sweep._replace(unroll=min(sweep.unroll, 4))
    inputs = axes.arguments(inputs, option)
    levels = plan.derived(schedule, sweep.slabs, later.slabs)
    for level in levels:
        if level is not levels[-1]:
            outs = [axes.new(cells, level.results, dtype) for dtype in types]
        else:
            shape = cells.shape[0], plan.size, cells.shape[2]
            outs = [cells.new_empty(shape, dtype=dtype) for dtype in types]
            if level.results < plan.size:
                fills = rule.start if empty is None else (empty, *rule.start[1:])
                for out, fill in zip(outs, fills, strict=True):
                    out.fill_(fill)
        _run(level, sweep, axes, outs, inputs, HOW=rule.how, START=rule.start, **options)
        options = {"SOURCE": None, "JOIN": rule.merge, "PLANES": 1}
        inputs, sweep = axes.views(outs), later
    return outs
