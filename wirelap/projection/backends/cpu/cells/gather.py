"""Gather and dot: go through the cells in order, and look their rows up in a tile of the frame."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import load, on_stack, store
from wirelap.projection.backends.cpu.cells.blocks import (
    BUFFER,
    Block,
    Rows,
    Stream,
    look_up,
    read,
    row_of,
    wanted,
    weighted,
    write,
)
from wirelap.projection.backends.cpu.cells.columns import columns_of
from wirelap.projection.backends.cpu.cells.sweep import sweep
from wirelap.projection.backends.cpu.cells.tasks import shared_out
from wirelap.projection.backends.cpu.cells.totals import accumulate, hold, in_runs, merged, opened
from wirelap.projection.backends.cpu.memory import (
    NUMPY,
    Array,
    Flat,
    aligned,
    flat_weights,
    fresh,
    zeros,
)
from wirelap.projection.backends.cpu.simd import (
    Lanes,
    filled,
    lane_numbers,
    masked,
    opaque,
    summed,
    where,
    zeros_of,
)
from wirelap.projection.plan import Plan

# Planes combined in registers at a time. More would outrun the prefetcher where K is large.
PLANES = 4

SUM, PROD, AMAX, AMIN = range(4)
COMBINES = {"sum": SUM, "prod": PROD, "amax": AMAX, "amin": AMIN}
NEUTRAL = -0.0, 1.0, -np.inf, np.inf


def unrolled(plan: Plan) -> int:
    """The number of planes, if it is small enough to compile in; otherwise 0."""
    return plan.planes if plan.planes <= PLANES else 0


@helper
def combined(combine: int, total: Lanes, x: Lanes) -> Lanes:
    if combine == SUM:
        return total + x
    if combine == PROD:
        return total * x
    # One select on both conditions would become a branch in a single lane.
    best = where(x > total, x, total) if combine == AMAX else where(x < total, x, total)
    return where(x != x, x, opaque(best))


def _gather(lanes: int, fixed: int, combine: int, real: Any, *_: Any) -> Any:
    def body(
        block: Block, rows: Rows, _x: None, _y: None, mask: Stream, out: Stream, weights: Flat
    ) -> None:
        planes, zero, so_far = fixed or block.planes, zeros_of(real, lanes), on_stack(real, BUFFER)
        for first in range(0, planes, PLANES):
            for i in range(block.length):
                total = load(so_far, i * lanes, lanes) if first else filled(zero, NEUTRAL[combine])
                for ahead in range(fixed or PLANES):
                    k = first + ahead
                    if k < planes:
                        x = weighted(weights, block, k, i, look_up(rows, row_of(block, k, i), zero))
                        total = combined(combine, total, x)
                if first + PLANES < planes:
                    store(so_far, i * lanes, total)
                else:
                    write(out, i, masked(wanted(mask, i, zero), total))

    return body


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    out, array, shape = fresh((frame.shape[0], plan.cells, frame.shape[2]), dtype)
    options = unrolled(plan), COMBINES[combine], NUMPY[frame.dtype], weights is None
    shares, rest = shared_out(plan, out), (flat_weights(weights),)
    sweep(_gather, options, plan, shares, rest, frame=frame, mask=mask, out=(array, shape))
    return out


def _combine_gradient(lanes: int, fixed: int, combine: int, real: Any) -> Any:
    def body(
        block: Block,
        rows: Rows,
        grad: Stream,
        _y: None,
        _mask: None,
        _out: None,
        totals: Array,
        runs: bool,
    ) -> None:
        planes, zero = fixed or block.planes, zeros_of(real, lanes)
        held = opened(totals, block, zero)
        for i in range(block.length):
            unclaimed, best = read(grad, i, zero), filled(zero, NEUTRAL[combine])
            for k in range(0 if combine == PROD else planes):
                best = combined(combine, best, look_up(rows, row_of(block, k, i), zero))
            for k in range(planes):
                row, share = row_of(block, k, i), unclaimed
                if combine == PROD:
                    for other in range(planes):
                        if other != k:
                            share = share * look_up(rows, row_of(block, other, i), zero)
                else:
                    x = look_up(rows, row, zero)
                    share = masked((x == best) | (x != x), unclaimed)
                    unclaimed = masked((x != best) & (x == x), unclaimed)
                if k == 0:
                    held = hold(totals, block, runs, held, row, share)
                else:
                    accumulate(totals, block, row, share)
        accumulate(totals, block, held[0], held[1])

    return body


def combine_gradient(plan: Plan, frame: Tensor, grad: Tensor, combine: str) -> Tensor:
    """The frame's gradient for a prod, amax or amin without weights."""
    shares, real = shared_out(plan, grad), NUMPY[frame.dtype]
    totals, options = aligned(shares.totals, real), (unrolled(plan), COMBINES[combine], real)
    rest = totals, plan.derived(in_runs)
    sweep(_combine_gradient, options, plan, shares, rest, frame=frame, x=grad)
    return merged(frame, plan.size, shares, totals)[0]


def _dot(lanes: int, real: Any) -> Any:
    def body(
        block: Block, rows: Rows, values: Stream, _y: None, mask: Stream, _out: None, sums: Array
    ) -> None:
        zero, (tile, columns, after) = zeros_of(real, lanes), block.tile
        # Leave out the lanes that an earlier tile has too, and those past the last column.
        lane, (first, new, stop) = lane_numbers(zero), columns_of(tile, columns, after, lanes)
        own = (lane > filled(zero, new - first - 1)) & (lane < filled(zero, stop - first))
        for k in range(block.planes):
            for i in range(block.length):
                x = look_up(rows, row_of(block, k, i), zero) * read(values, i, zero)
                x = masked(own & wanted(mask, i, zero), x)
                sums[k * block.cells + block.start + i] += summed(x)

    return body


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out = zeros((plan.planes, plan.cells), frame.dtype)
    shares, sums = shared_out(plan, values, by_cells=True), out.numpy().ravel()
    sweep(_dot, (NUMPY[frame.dtype],), plan, shares, (sums,), frame=frame, x=values, mask=mask)
    return out
