"""Scatter, level by level of a schedule.

For amax and amin, numbers become integer keys in the same order, with NaN above all and "no entry"
below all, so that one integer comparison gives the right answer in each of those cases.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.schedule import schedule
from wirelap.projection.backends.cuda.tiles import (
    Block,
    Pointer,
    Scalar,
    Strides,
    as_bytes,
    axes_of,
    blocks,
    fitted,
    launch,
    locate,
    offsets,
    widened,
)
from wirelap.projection.plan import Plan


@triton.jit
def _flipped(bits: Block, TOP: tl.constexpr) -> Block:
    """Turn a float's bits into its key, or back."""
    return bits ^ ((bits >> (bits.dtype.primitive_bitwidth - 1)) & TOP)


@triton.jit
def _key(x: Block, SIGN: tl.constexpr, KEY: tl.constexpr, TOP: tl.constexpr) -> Block:
    x = tl.where(x == 0, 0.0, x * SIGN)  # -0 must tie with 0
    return tl.where(x != x, TOP, _flipped(x.to(KEY, bitcast=True), TOP))


@triton.jit
def scatter_kernel(
    out: Pointer,
    out_winners: Pointer,
    out_strides: Strides,
    values: Pointer,
    winners: Pointer,
    value_strides: Strides,
    weights: Pointer,
    weight_strides: Strides,
    mask: Pointer,
    mask_strides: Strides,
    firsts: Pointer,
    steps: Pointer,
    table: Pointer,
    targets: Pointer,
    programs: Scalar,
    inner: Scalar,
    PLANES: tl.constexpr,
    SIGN: tl.constexpr,
    TOTAL: tl.constexpr,
    TOP: tl.constexpr,
    EMPTY: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
) -> None:
    """SIGN is 0 for a sum, 1 for amax and -1 for amin. Integer `values` or `out` hold keys."""
    outer, program, columns, exists = locate(inner, programs, COLUMNS, ALIGN)
    lanes = tl.arange(0, LANES)
    slab, last_slab = tl.load(firsts + program), tl.load(firsts + program + 1)
    while slab < last_slab:
        total = tl.full((LANES, COLUMNS), -TOP - 1 if SIGN else 0, TOTAL)
        best = tl.full((LANES, COLUMNS), -1, tl.int32)
        step, last_step = tl.load(steps + slab).to(tl.int64), tl.load(steps + slab + 1)
        while step < last_step:
            for ahead in tl.static_range(UNROLL):
                entries = tl.load(table + (step + ahead) * LANES + lanes)
                cells, real = entries // PLANES, entries >= 0
                live = exists & real[:, None]
                if mask is not None:
                    keep = tl.load(
                        mask + offsets(mask_strides, outer, cells, columns, MASK_ALIGN), live
                    )
                at = offsets(value_strides, outer, cells, columns, ALIGN)
                value = widened(tl.load(values + at, live, other=0))
                if weights is not None:
                    plane = (entries % PLANES).to(tl.int64) * weight_strides[0]
                    weight = weights + plane + cells.to(tl.int64) * weight_strides[1]
                    value *= tl.load(weight, real, other=0)[:, None]
                if mask is not None:
                    live &= keep != 0
                    value = tl.where(live, value, 0)
                if SIGN == 0:
                    total += value
                else:
                    if value.dtype.is_floating():
                        value = _key(value, SIGN, TOTAL, TOP)
                    better = value > total
                    if winners is not None:
                        number = tl.load(winners + at, live, other=0)
                        better |= (value == total) & (number < best)
                    else:
                        number = entries[:, None]
                    total = tl.where(better & live, value, total)
                    best = tl.where(better & live, number, best)
            step += UNROLL
        rows = tl.load(targets + slab.to(tl.int64) * LANES + lanes)
        at = offsets(out_strides, outer, rows, columns, ALIGN)
        writes = exists & (rows >= 0)[:, None]
        if SIGN != 0 and out.dtype.element_ty.is_floating():
            extreme = _flipped(total, TOP).to(out.dtype.element_ty, bitcast=True)
            extreme = tl.where(extreme == 0, 0.0, extreme * SIGN)
            tl.store(out + at, tl.where(total == -TOP - 1, EMPTY, extreme), writes)
        else:
            tl.store(out + at, total, writes)
        if out_winners is not None:
            tl.store(out_winners + at, best, writes)
        slab += 1


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
) -> list[Tensor]:
    axes, dtype = axes_of(values), accumulator(values.dtype)
    key = torch.int64 if dtype == torch.float64 else torch.int32
    carried = dtype if reduce == "sum" else key
    slabs, columns, unroll, warps = tuning.SCATTER[axes.layout, plan.planes > 1]
    # Whatever doubles the registers that a column needs halves the columns.
    columns = fitted(max(1, columns * 4 // dtype.itemsize // (1 + winners)), axes.inner)
    levels = plan.derived(schedule, slabs)
    before, _, after = values.shape
    planes, numbers = plan.planes, None
    for level in levels:
        shape = (before, level.results, after)
        out_numbers: Any = None
        if level is levels[-1]:
            out = values.new_full(shape, empty, dtype=dtype)
            out_numbers = values.new_full(shape, -1, dtype=torch.int32) if winners else None
        else:
            out = values.new_empty(shape, dtype=carried)
            out_numbers = values.new_empty(shape, dtype=torch.int32) if winners else None
        programs = len(level.firsts) - 1
        launch(
            scatter_kernel,
            axes.outer * programs * blocks(axes.inner, columns),
            out,
            out_numbers,
            axes.strides(out),
            values,
            numbers,
            axes.strides(values),
            weights,
            (0, 0) if weights is None else weights.stride(),
            as_bytes(mask),
            axes.strides(mask),
            *level[:4],
            programs,
            axes.inner,
            PLANES=planes,
            SIGN={"sum": 0, "amax": 1, "amin": -1}[reduce],
            TOTAL=getattr(tl, str(carried).removeprefix("torch.")),
            TOP=torch.iinfo(key).max,
            EMPTY=empty,
            LANES=slabs.lanes,
            COLUMNS=columns,
            UNROLL=unroll,
            ALIGN=axes.alignment(values, out),
            MASK_ALIGN=axes.alignment(mask),
            num_warps=warps,
        )
        values, numbers, planes, weights, mask = out, out_numbers, 1, None, None
    return [values] if numbers is None else [values, numbers]
