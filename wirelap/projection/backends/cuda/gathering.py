"""Gather and dot: a program takes consecutive cells, whose rows mostly repeat and so stay in L1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.tiles import (
    Axes,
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
def _combined(old: Block, new: Block, COMBINE: tl.constexpr) -> Block:
    if COMBINE == "sum":
        out = old + new
    elif COMBINE == "prod":
        out = old * new
    elif COMBINE == "amax":
        out = tl.where((new > old) | (new != new), new, old)
    else:
        out = tl.where((new < old) | (new != new), new, old)
    return out


@triton.jit
def gather_kernel(
    out: Pointer,
    out_strides: Strides,
    frame: Pointer,
    frame_strides: Strides,
    index: Pointer,
    weights: Pointer,
    weight_strides: Strides,
    mask: Pointer,
    mask_strides: Strides,
    count: Scalar,
    inner: Scalar,
    PLANES: tl.constexpr,
    COMBINE: tl.constexpr,
    NEUTRAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
) -> None:
    outer, group, columns, exists = locate(inner, (count + ROWS - 1) // ROWS, COLUMNS, ALIGN)
    cells = group * ROWS + tl.arange(0, ROWS)
    real = cells < count
    live = exists & real[:, None]
    total = tl.full((ROWS, COLUMNS), NEUTRAL, frame.dtype.element_ty)
    for k in tl.range(PLANES, loop_unroll_factor=4):
        rows = tl.load(index + k * count + cells, real, other=0)
        entry = tl.load(frame + offsets(frame_strides, outer, rows, columns, ALIGN), exists)
        if weights is not None:
            at = tl.cast(k, tl.int64) * weight_strides[0] + cells * weight_strides[1]
            entry *= tl.load(weights + at, real)[:, None]
        total = _combined(total, entry, COMBINE)
    if mask is not None:
        keep = tl.load(mask + offsets(mask_strides, outer, cells, columns, MASK_ALIGN), live)
        total = tl.where(keep != 0, total, 0.0)
    tl.store(out + offsets(out_strides, outer, cells, columns, ALIGN), total, live)


@triton.jit
def dot_kernel(
    out: Pointer,
    frame: Pointer,
    frame_strides: Strides,
    values: Pointer,
    value_strides: Strides,
    index: Pointer,
    mask: Pointer,
    mask_strides: Strides,
    count: Scalar,
    outers: Scalar,
    inner: Scalar,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
) -> None:
    # The planes of one block of cells run side by side, so its values leave memory once.
    program = tl.program_id(0).to(tl.int64)
    cells = program // PLANES * ROWS + tl.arange(0, ROWS)
    real = cells < count
    entries = program % PLANES * count + cells
    rows = tl.load(index + entries, real, other=0)
    total = tl.zeros((ROWS, COLUMNS), frame.dtype.element_ty)
    tiles = (inner + COLUMNS - 1) // COLUMNS
    step = program * 0
    while step < outers * tiles:
        outer, columns = step // tiles, step % tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = (columns < inner // ALIGN * ALIGN)[None, :] & real[:, None]
        value = tl.load(values + offsets(value_strides, outer, cells, columns, ALIGN), live)
        entry = tl.load(frame + offsets(frame_strides, outer, rows, columns, ALIGN), live)
        if mask is not None:
            live &= (
                tl.load(mask + offsets(mask_strides, outer, cells, columns, MASK_ALIGN), live) != 0
            )
        total += tl.where(live, entry * widened(value), 0.0)
        step += 1
    tl.store(out + entries, tl.sum(total, 1), real)


def tile_for(axes: Axes, dtype: torch.dtype, mask: Tensor | None) -> dict[str, int]:
    rows, columns, warps = tuning.GATHER[axes.layout]
    narrowed = fitted(columns, axes.inner)
    if axes.layout == "wide":
        rows *= columns // narrowed
    else:  # Few columns leave few programs, and a mask needs registers of its own.
        rows = max(32 * warps, rows * narrowed // columns // (1 if mask is None else 2))
    return {"ROWS": rows * 4 // dtype.itemsize, "COLUMNS": narrowed, "num_warps": warps}


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    out = frame.new_empty((frame.shape[0], plan.cells, frame.shape[2]), dtype=dtype)
    axes, frame = axes_of(out), frame.contiguous()
    shape = tile_for(axes, frame.dtype, mask)
    launch(
        gather_kernel,
        axes.outer * blocks(plan.cells, shape["ROWS"]) * blocks(axes.inner, shape["COLUMNS"]),
        out,
        axes.strides(out),
        frame,
        axes.strides(frame),
        plan.index,
        weights,
        (0, 0) if weights is None else weights.stride(),
        as_bytes(mask),
        axes.strides(mask),
        plan.cells,
        axes.inner,
        PLANES=plan.planes,
        COMBINE=combine,
        NEUTRAL={"sum": 0.0, "prod": 1.0, "amax": -torch.inf, "amin": torch.inf}[combine],
        ALIGN=axes.alignment(out, frame),
        MASK_ALIGN=axes.alignment(mask),
        **shape,
    )
    return out


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out = frame.new_empty(plan.planes, plan.cells)
    axes, frame = axes_of(values), frame.contiguous()
    shape = tile_for(axes, frame.dtype, mask)
    launch(
        dot_kernel,
        plan.planes * blocks(plan.cells, shape["ROWS"]),
        out,
        frame,
        axes.strides(frame),
        values,
        axes.strides(values),
        plan.index,
        as_bytes(mask),
        axes.strides(mask),
        plan.cells,
        axes.outer,
        axes.inner,
        PLANES=plan.planes,
        ALIGN=axes.alignment(values, frame),
        MASK_ALIGN=axes.alignment(mask),
        **shape,
    )
    return out
