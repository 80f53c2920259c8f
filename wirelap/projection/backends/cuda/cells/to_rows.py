"""The loop of every kernel that reduces a cell tensor to a frame: scatter, and softmax's sums.

It runs once for each level of the plan (`plan.py`). The caller gives a *source*, a Triton function
that reads a tile of entries, and a `Rule` for reducing them. What a lane has reduced so far is its
*state*: a sum; a maximum and its winner; or a softmax's peak and sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tiles, tuning
from wirelap.projection.backends.cuda.cells.plan import Level, schedule
from wirelap.projection.backends.cuda.launch import Scalar, blocks, fitted, launch
from wirelap.projection.backends.cuda.tiles import Axes, Tile
from wirelap.projection.plan import Plan


class Rule(NamedTuple):
    """`take` and `merge` are Triton functions of (state, new, how) that give the next state."""

    how: str
    start: tuple[float, ...]  # the state of no entries; an int marks a part that is int32
    take: Any  # `new` is values and their entries' numbers, which ascend, or are -1 for none
    merge: Any  # `new` is another state


@triton.jit
def plainly(state: tl.tuple, new: tl.tuple, HOW: tl.constexpr) -> Any:
    return (tiles.joined(state[0], new[0], HOW),)


SUM = Rule("sum", (0.0,), plainly, plainly)


@triton.jit
def to_rows_kernel(
    outs: tl.tuple,
    inputs: tl.tuple,
    level: tl.tuple,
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
    """A program reduces its slabs for one tile of columns. Without a SOURCE, the inputs are the
    states of the level before."""
    firsts, turns, table, targets = level
    across, lanes = (inner + COLUMNS - 1) // COLUMNS, tl.arange(0, LANES)
    first = (tl.program_id(0) % across).to(tl.int64) * COLUMNS
    columns, real_columns = tiles.columns_from(first, tl.arange(0, COLUMNS), inner, EVEN)
    outer, program = tl.program_id(0) // across // programs, tl.program_id(0) // across % programs
    slab, last_slab = tl.load(firsts + program), tl.load(firsts + program + 1)
    turn = tl.load(turns + slab)
    while slab < last_slab:
        last_turn = tl.load(turns + slab + 1)
        rows = tl.load(targets + slab.to(tl.int64) * LANES + lanes)
        state = ()  # type: tl.tuple
        for part in tl.static_range(len(outs)):
            state += (tl.full((LANES, COLUMNS), START[part], outs[part].data.dtype.element_ty),)
        while turn < last_turn:
            for ahead in tl.static_range(UNROLL):
                entries = tl.load(table + turn.to(tl.int64) * LANES + ahead * LANES + lanes)
                unsigned = entries.to(tl.uint32)  # which is divided in fewer instructions
                tile = Tile(outer, unsigned // PLANES, entries >= 0, columns, real_columns)
                if SOURCE is None:
                    new = ()  # type: tl.tuple
                    for part in tl.static_range(len(outs)):
                        new += (tiles.load(inputs[part], tile, START[part]),)
                else:
                    x, live = SOURCE(tile, (unsigned % PLANES).to(tl.int32), *inputs)
                    new = x, tl.where(live, entries[:, None], -1)
                state = JOIN(state, new, HOW)
            turn += UNROLL
        tile = Tile(outer, rows, rows >= 0, columns, real_columns)
        for part in tl.static_range(len(outs)):
            tiles.store(outs[part], tile, state[part])
        slab += 1


def _run(
    level: Level,
    sizes: tuning.Scatter,
    axes: Axes,
    outs: list[Tensor],
    inputs: tuple[Any, ...],
    **constants: Any,
) -> None:
    # A float64 column needs twice the registers, so there are half as many.
    columns = fitted(max(1, sizes.columns * 4 // outs[0].itemsize), axes.inner)
    per_warp = 32 if sizes.columns < 16 else 512 // outs[0].itemsize
    programs, lanes = len(level.firsts) - 1, sizes.slabs.lanes
    launch(
        to_rows_kernel,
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
        UNROLL=sizes.unroll,
        num_warps=min(sizes.warps, blocks(lanes * columns, per_warp)),
        maxnreg=sizes.registers,
        **constants,
    )


def to_rows(
    plan: Plan, rule: Rule, source: Any, option: Any, *inputs: Any, empty: float | None = None
) -> list[Tensor]:
    """Each row's state, from `source(tile, planes, *inputs, option)`.

    The first input is a cell tensor. In a row with no cells, `empty` is the state's first part.
    """
    cells: Tensor = inputs[0]
    axes, real = tiles.axes_of(cells), accumulator(cells.dtype)
    types = [torch.int32 if isinstance(start, int) else real for start in rule.start]
    sizes = tuning.SCATTER[axes.layout, plan.planes > 1]
    later = tuning.SCATTER["wide" if axes.inner >= tiles.WIDE else "narrow", False]
    options = {"SOURCE": source, "JOIN": rule.take, "PLANES": plan.planes}
    if len(types) + sum(x is not None for x in inputs) > tuning.LIGHT:
        sizes = sizes._replace(unroll=min(sizes.unroll, 4))
    inputs = axes.arguments(inputs, option)
    levels = plan.derived(schedule, sizes.slabs, later.slabs)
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
        _run(level, sizes, axes, outs, inputs, HOW=rule.how, START=rule.start, **options)
        options = {"SOURCE": None, "JOIN": rule.merge, "PLANES": 1}
        inputs, sizes = axes.views(outs), later
    return outs
