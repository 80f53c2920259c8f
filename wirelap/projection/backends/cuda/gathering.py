"""Gather, and the derivatives that read a frame for each cell."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda.mapping import mapped, tile_for
from wirelap.projection.backends.cuda.reducing import SUM, reduced
from wirelap.projection.backends.cuda.schedule import jumbled
from wirelap.projection.backends.cuda.tiles import (
    WIDE,
    Block,
    Pointer,
    Scalar,
    Tuple,
    axes_of,
    beats,
    blocks,
    columns_from,
    index_of,
    joined,
    launch,
    load,
    masked,
    rows_of,
    tile_of,
    turned,
    weighted,
    with_strides,
)
from wirelap.projection.plan import Plan


@triton.jit
def _gathered(
    tile: Tuple, frame: Tuple, index: Tuple, weights: Tuple, mask: Tuple, COMBINE: tl.constexpr
) -> Block:
    total = weighted(load(frame, rows_of(index, 0, tile)), weights, 0, tile)
    for k in tl.range(1, index[2], loop_unroll_factor=2):
        entry = weighted(load(frame, rows_of(index, k, tile)), weights, k, tile)
        total = joined(total, entry, COMBINE)
    return masked(total, mask, tile, 0.0)


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    out = frame.new_empty((frame.shape[0], plan.cells, frame.shape[2]), dtype=dtype)
    # Cells whose rows lie far apart had better each read several columns at once.
    turn = frame.shape[2] == 1 and len(frame) >= WIDE and plan.derived(jumbled)
    frame = turned(frame).transpose(0, 2) if turn else frame.contiguous()
    inputs = frame, index_of(plan), with_strides(weights), mask
    return mapped(out, _gathered, combine, *inputs, spaced=not turn)


@triton.jit
def _share(
    tile: Tuple, own: Block, grad: Tuple, frame: Tuple, index: Tuple, COMBINE: tl.constexpr
) -> Tuple:
    """What the entry in plane `own` gets of its cell's gradient."""
    share = load(grad, tile)
    if COMBINE == "prod":
        for k in tl.static_range(index[2] - 1):
            share *= load(frame, rows_of(index, tl.where(k < own, k, k + 1), tile))
        share = tl.where(tile[2][:, None], share, 0.0)
    else:
        best, winner = load(frame, rows_of(index, 0, tile)), 0
        for k in tl.static_range(1, index[2]):
            entry = load(frame, rows_of(index, k, tile))
            better = beats(entry, best, COMBINE)
            best, winner = tl.where(better, entry, best), tl.where(better, k, winner)
        share = tl.where(winner == own[:, None], share, 0.0)
    return share, tile[2][:, None]


def combine_gradient(plan: Plan, frame: Tensor, grad: Tensor, combine: str) -> Tensor:
    """The frame's gradient for a prod, amax or amin without weights."""
    inputs = grad, frame.contiguous(), index_of(plan)
    return reduced(plan, SUM, _share, combine, *inputs)[0]


@triton.jit
def dot_kernel(
    out: Pointer,
    frame: Tuple,
    values: Tuple,
    index: Tuple,
    mask: Tuple,
    count: Scalar,
    outers: Scalar,
    inner: Scalar,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # The planes of one block of cells run side by side, so its values leave memory once.
    program = tl.program_id(0).to(tl.int64)
    plane, cells = program % index[2], program // index[2] * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    tiles = (inner + COLUMNS - 1) // COLUMNS
    step = program * 0
    while step < outers * tiles:
        columns = columns_from(step % tiles * COLUMNS, tl.arange(0, COLUMNS), inner, EVEN)
        tile = tile_of(step // tiles, cells, cells < count, columns)
        term = load(frame, rows_of(index, plane, tile)) * load(values, tile)
        total += tl.where(tile[4][None, :], masked(term, mask, tile, 0.0), 0.0)
        step += 1
    tl.store(out + plane * count + cells, tl.sum(total, 1), cells < count)


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out, axes = frame.new_empty(plan.planes, plan.cells), axes_of(values)
    shape = tile_for(axes, frame.dtype)
    inputs = axes.views((frame.contiguous(), values, index_of(plan), mask))
    programs = plan.planes * blocks(plan.cells, shape["ROWS"])
    sizes = plan.cells, axes.outer, axes.inner
    launch(dot_kernel, programs, out, out, *inputs, *sizes, **shape)
    return out
