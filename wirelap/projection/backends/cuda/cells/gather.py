"""Gather, and two derivatives that also read a frame for each cell.

`combine_gradient` is the frame's gradient of a product, amax or amin over the planes, and `dot` is
the gradient of the weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import tiles
from wirelap.projection.backends.cuda.cells.plan import jumbled
from wirelap.projection.backends.cuda.cells.to_cells import tile_for, to_cells
from wirelap.projection.backends.cuda.cells.to_rows import SUM, to_rows
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, launch
from wirelap.projection.backends.cuda.replay import replayed
from wirelap.projection.backends.cuda.tiles import Index, Tile, View, Weights
from wirelap.projection.plan import Plan


@triton.jit
def _gathered(
    tile: Tile, frame: View, index: Index, weights: Weights, mask: View, COMBINE: tl.constexpr
) -> Block:
    total = tiles.weighted(tiles.load(frame, tiles.rows_of(index, 0, tile)), weights, 0, tile)
    for k in tl.range(1, index.planes, loop_unroll_factor=2):
        entry = tiles.weighted(tiles.load(frame, tiles.rows_of(index, k, tile)), weights, k, tile)
        total = tiles.joined(total, entry, COMBINE)
    return tiles.masked(total, mask, tile, 0.0)


@replayed
def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    out = frame.new_empty((frame.shape[0], plan.cells, frame.shape[2]), dtype=dtype)
    # Where neighbouring cells have distant rows, lay each row's columns side by side.
    turn = frame.shape[2] == 1 and frame.shape[0] >= tiles.WIDE and plan.derived(jumbled)
    frame = tiles.transposed(frame).transpose(0, 2) if turn else frame.contiguous()
    inputs = frame, tiles.index_of(plan), tiles.weights_of(weights), mask
    return to_cells(out, _gathered, combine, *inputs, spaced=not turn)


@triton.jit
def _share(
    tile: Tile, own: Block, grad: View, frame: View, index: Index, COMBINE: tl.constexpr
) -> Any:
    """What the entry in plane `own` gets of its cell's gradient."""
    share = tiles.load(grad, tile)
    if COMBINE == "prod":
        for k in tl.static_range(index.planes - 1):
            share *= tiles.load(frame, tiles.rows_of(index, tl.where(k < own, k, k + 1), tile))
        share = tl.where(tile.real[:, None], share, 0.0)
    else:
        best, winner = tiles.load(frame, tiles.rows_of(index, 0, tile)), 0
        for k in tl.static_range(1, index.planes):
            entry = tiles.load(frame, tiles.rows_of(index, k, tile))
            better = tiles.beats(entry, best, COMBINE)
            best, winner = tl.where(better, entry, best), tl.where(better, k, winner)
        share = tl.where(winner == own[:, None], share, 0.0)
    return share, tile.real[:, None]


@replayed
def combine_gradient(plan: Plan, frame: Tensor, grad: Tensor, combine: str) -> Tensor:
    inputs = grad, frame.contiguous(), tiles.index_of(plan)
    return to_rows(plan, SUM, _share, combine, *inputs)[0]


@triton.jit
def dot_kernel(
    out: Pointer,
    frame: View,
    values: View,
    index: Index,
    mask: View,
    count: Scalar,
    outers: Scalar,
    inner: Scalar,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # The planes of one block of cells run side by side, so its values are read from memory once.
    program = tl.program_id(0).to(tl.int64)
    plane, cells = program % index.planes, program // index.planes * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    across = (inner + COLUMNS - 1) // COLUMNS
    done = program * 0
    while done < outers * across:
        first = done % across * COLUMNS
        columns, real_columns = tiles.columns_from(first, tl.arange(0, COLUMNS), inner, EVEN)
        tile = Tile(done // across, cells, cells < count, columns, real_columns)
        term = tiles.load(frame, tiles.rows_of(index, plane, tile)) * tiles.load(values, tile)
        total += tl.where(tile.real_columns[None, :], tiles.masked(term, mask, tile, 0.0), 0.0)
        done += 1
    tl.store(out + plane * count + cells, tl.sum(total, 1), cells < count)


@replayed
def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out, axes = frame.new_empty(plan.planes, plan.cells), tiles.axes_of(values)
    shape = tile_for(axes, frame.dtype)
    inputs = axes.views((frame.contiguous(), values, tiles.index_of(plan), mask))
    programs = plan.planes * blocks(plan.cells, shape["ROWS"])
    sizes = plan.cells, axes.outer, axes.inner
    launch(dot_kernel, programs, out, out, *inputs, *sizes, **shape)
    return out
