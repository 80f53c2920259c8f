"""`route`: adds each value to the row that its target names, as the gradient of an amax needs.

Atomic additions would come in any order. So each column's targets are sorted, and the thread that
holds the first of several equal targets adds up the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import tiles
from wirelap.projection.backends.cuda.launch import Pointer, Scalar, blocks, launch
from wirelap.projection.backends.cuda.replay import replayed

BLOCK = 128


@triton.jit
def route_kernel(
    out: Pointer,
    values: Pointer,
    targets: Pointer,
    count: Scalar,
    rows: Scalar,
    size: Scalar,
    after: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """`values` and `targets` are (columns, rows), each column sorted by target."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = at // rows
    end = (column + 1) * rows
    target = tl.load(targets + at, at < count, other=-1)
    previous = tl.load(targets + at - 1, (at < count) & (at > column * rows), other=-1)
    first = (target != previous) & (target >= 0)
    total = tiles.widened(tl.load(values + at, first, other=0))
    done, unfinished = 0, tl.max(first.to(tl.int32))
    while unfinished > 0:
        for ahead in tl.static_range(1, 9):
            later = at + done + ahead
            more = first & (later < end)
            same = more & (tl.load(targets + later, more, other=-1) == target)
            total += tl.where(same, tiles.widened(tl.load(values + later, more, other=0)), 0.0)
        done, unfinished = done + 8, tl.max(same.to(tl.int32))
    tl.store(out + (column // after * size + target) * after + column % after, total, first)


@replayed
def route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    before, rows, after = values.shape
    out = values.new_zeros(before, size, after)
    targets, order = targets.transpose(1, 2).contiguous().sort(dim=2, stable=True)
    values, count = values.transpose(1, 2).gather(2, order).contiguous(), values.numel()
    arguments = out, values, targets, count, rows, size, after
    launch(route_kernel, blocks(count, BLOCK), out, *arguments, BLOCK=BLOCK)
    return out
