"""The passes of softmax and entropy, and of their gradients; `ops/softmax.py` has the formulas.

`moments` finds each row's peak in the same pass as its sums: when the peak rises, the sums so far
are scaled down to match.
"""

from math import inf
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tiles
from wirelap.projection.backends.cuda.cells.scatter import value_source
from wirelap.projection.backends.cuda.cells.to_cells import to_cells
from wirelap.projection.backends.cuda.cells.to_rows import SUM, Rule, to_rows
from wirelap.projection.backends.cuda.launch import Block
from wirelap.projection.backends.cuda.replay import replayed
from wirelap.projection.backends.cuda.tiles import Index, Tile, View
from wirelap.projection.plan import Plan


@triton.jit
def _merge(old: tl.tuple, new: tl.tuple, _: tl.constexpr) -> Any:
    """A state is (peak, sum of e^z, and perhaps sum of z e^z). The one with the lower peak is
    scaled down."""
    rises, z = new[0] > old[0], -tl.abs(new[0] - old[0])
    e = tl.exp(z)
    high, low = tl.where(rises, new[1], old[1]), tl.where(rises, old[1], new[1])
    state = tiles.joined(old[0], new[0], "amax"), high + e * low  # type: tl.tuple
    if len(old) == 3:
        shifted = tl.where(e == 0, 0.0, e * (tl.where(rises, old[2], new[2]) + z * low))
        state += (tl.where(rises, new[2], old[2]) + shifted,)
    return state


@triton.jit
def _take(old: tl.tuple, new: tl.tuple, _: tl.constexpr) -> Any:
    """One logit is a state too: it is its own peak, so z is 0."""
    return _merge(old, (new[0], 1.0, 0.0), _)


@replayed
def moments(plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    start = torch.finfo(accumulator(logits.dtype)).min, 0.0, 0.0
    rule = Rule("", start[: 2 + both], _take, _merge)
    found = to_rows(plan, rule, value_source, -inf, logits, None, mask)
    found[1].add_(found[0], alpha=0)  # A peak of +inf makes the sum NaN, as in torch.
    return found


@triton.jit
def _exponential(
    tile: Tile,
    logits: View,
    mask: View,
    index: Index,
    peak: View,
    scale: View,
    slope: View,
    _: tl.constexpr,
) -> Block:
    rows = tiles.rows_of(index, 0, tile)
    z = tiles.load(logits, tile) - tiles.load(peak, rows)
    e, factor = tiles.masked(tl.exp(z), mask, tile, 0.0), tiles.load(scale, rows)
    if slope is not None:
        factor += z * tiles.load(slope, rows)
    return tl.where(e == 0, 0.0, e * factor)


@replayed
def exponentials(
    plan: Plan,
    logits: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    stack = [*frames.contiguous().tensor_split(frames.shape[1] // plan.size, 1), None][:3]
    out = logits.new_empty(logits.shape, dtype=dtype or frames.dtype)
    return to_cells(out, _exponential, None, logits, mask, tiles.index_of(plan), *stack)


@triton.jit
def _expectation(tile: Tile, _planes: Block, softmax: View, grad: View, _: tl.constexpr) -> Any:
    p = tiles.load(softmax, tile)
    return tl.where(p == 0, 0.0, p * tiles.load(grad, tile)), tile.real[:, None]


@triton.jit
def _deviation(
    tile: Tile, softmax: View, grad: View, means: View, index: Index, _: tl.constexpr
) -> Block:
    p, mean = tiles.load(softmax, tile), tiles.load(means, tiles.rows_of(index, 0, tile))
    return tl.where(p == 0, 0.0, p * (tiles.load(grad, tile) - mean))


@replayed
def softmax_gradient(plan: Plan, p: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    (means,) = to_rows(plan, SUM, _expectation, None, p, grad)
    out = p.new_empty(p.shape, dtype=dtype)
    return to_cells(out, _deviation, None, p, grad, means, tiles.index_of(plan))
