"""Gather, and the two gradients of it that are not plain scatters.

Each goes through the cells in order, and looks their rows up in a tile of the frame, which is small
enough to stay in the cache.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.cells import blocks, rowwise
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, Block, Operands, look_up, row_of
from wirelap.projection.backends.cpu.cells.sweep import sweep, to_cells
from wirelap.projection.backends.cpu.cells.tasks import split_cells
from wirelap.projection.backends.cpu.cells.totals import add, opened, release, to_rows
from wirelap.projection.backends.cpu.loads import load, on_stack, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, View, flat, zeros
from wirelap.projection.backends.cpu.simd import Lanes, filled, masked, where, zeros_of
from wirelap.projection.plan import Plan

# Planes combined in registers at a time. More would outrun the prefetcher where K is large.
PLANES = 4

SUM, PROD, AMAX, AMIN = range(4)
COMBINES = {"sum": SUM, "prod": PROD, "amax": AMAX, "amin": AMIN}
NEUTRAL = -0.0, 1.0, -np.inf, np.inf


def unrolled(plan: Plan) -> int:
    """The number of planes, if it is small enough to compile in as a body's `fixed`; else 0."""
    return plan.planes if plan.planes <= PLANES else 0


@helper
def _combined(combine: int, total: Lanes, x: Lanes) -> Lanes:
    if combine == SUM:
        return total + x
    if combine == PROD:
        return total * x
    # A NaN wins. One select on both conditions would become a branch in a tile of one lane.
    best = where(x > total, x, total) if combine == AMAX else where(x < total, x, total)
    return where(x != x, x, simd.opaque(best))


def _gather(lanes: int, fixed: int, combine: int, real: Any) -> Any:
    def body(block: Block, io: Operands, weights: View) -> None:
        planes, zero = fixed or block.planes, zeros_of(real, lanes)
        so_far = on_stack(real, BUFFER)  # from one group of PLANES planes to the next
        for first in range(0, planes, PLANES):
            for i in range(block.length):
                total = load(so_far, i * lanes, lanes) if first else filled(zero, NEUTRAL[combine])
                for ahead in range(fixed or PLANES):
                    k = first + ahead
                    if k < planes:
                        x = look_up(io.frame, row_of(block, k, i), zero)
                        total = _combined(combine, total, blocks.weighted(weights, block, k, i, x))
                if first + PLANES < planes:
                    store(so_far, i * lanes, total)
                else:
                    blocks.write(io.out, i, masked(blocks.wanted(io.mask, i, zero), total))

    return body


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    if rowwise.suits(plan, frame, mask, "gather"):
        return rowwise.gather(plan, frame, weights, dtype)
    frame = frame.float() if frame.itemsize == 2 else frame
    options = unrolled(plan), COMBINES[combine], NUMPY[frame.dtype]
    factors = None if weights is None else flat(weights[..., None])
    return to_cells(_gather, options, plan, dtype, Operands(frame, mask=mask), factors)


def _combine_gradient(lanes: int, fixed: int, combine: int, real: Any) -> Any:
    def body(block: Block, io: Operands, totals: Array) -> None:
        planes, zero = fixed or block.planes, zeros_of(real, lanes)
        held = opened(totals, block, zero)
        for i in range(block.length):
            unclaimed, best = blocks.read(io.x, i, zero), filled(zero, NEUTRAL[combine])
            for k in range(0 if combine == PROD else planes):
                best = _combined(combine, best, look_up(io.frame, row_of(block, k, i), zero))
            for k in range(planes):
                row, share = row_of(block, k, i), unclaimed
                if combine == PROD:
                    for other in range(planes):
                        if other != k:
                            share = share * look_up(io.frame, row_of(block, other, i), zero)
                else:  # The first plane that has the extreme, or a NaN, takes all.
                    x = look_up(io.frame, row, zero)
                    share = masked((x == best) | (x != x), unclaimed)
                    unclaimed = masked((x != best) & (x == x), unclaimed)
                held = add(totals, block, held, k, row, share)
        release(totals, block, held)

    return body


def combine_gradient(plan: Plan, frame: Tensor, grad: Tensor, combine: str) -> Tensor:
    """The frame's gradient for a prod, amax or amin without weights, from that of the cells."""
    options = unrolled(plan), COMBINES[combine], NUMPY[frame.dtype]
    return to_rows(_combine_gradient, options, plan, Operands(frame, grad))[0]


def _dot(lanes: int, real: Any) -> Any:
    def body(block: Block, io: Operands, sums: Array) -> None:
        zero, (first, new, stop) = zeros_of(real, lanes), block.columns
        # Leave out the lanes that an earlier tile has too, and those past the last column.
        lane = simd.lane_numbers(zero)
        own = (lane > filled(zero, new - first - 1)) & (lane < filled(zero, stop - first))
        for k in range(block.planes):
            for i in range(block.length):
                x = look_up(io.frame, row_of(block, k, i), zero) * blocks.read(io.x, i, zero)
                x = masked(own & blocks.wanted(io.mask, i, zero), x)
                sums[k * block.cells + block.start + i] += simd.summed(x)

    return body


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The gradient of the weights: for each entry, its row times its cell, over all columns."""
    out, io = zeros((plan.planes, plan.cells), frame.dtype), Operands(frame, values, mask=mask)
    split = split_cells(plan, values, by_cells=True)
    sweep(_dot, (NUMPY[frame.dtype],), plan, split, io, None, out.numpy().ravel())
    return out
