"""The passes of a softmax and of its gradients. The peak is found in the same pass as the sums."""

from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda.mapping import mapped
from wirelap.projection.backends.cuda.reducing import SUM, Rule, reduced
from wirelap.projection.backends.cuda.scattering import value_source
from wirelap.projection.backends.cuda.tiles import (
    Block,
    Tuple,
    index_of,
    joined,
    load,
    masked,
    rows_of,
)
from wirelap.projection.plan import Plan


@triton.jit
def _merge(old: Tuple, new: Tuple, _: tl.constexpr) -> Tuple:
    """A state is a peak, the sum of e^z and perhaps of z e^z. The lower one is scaled down."""
    rises, z = new[0] > old[0], -tl.abs(new[0] - old[0])
    e = tl.exp(z)
    high, low = tl.where(rises, new[1], old[1]), tl.where(rises, old[1], new[1])
    state = joined(old[0], new[0], "amax"), high + e * low  # type: Tuple
    if len(old) == 3:
        shifted = tl.where(e == 0, 0.0, e * (tl.where(rises, old[2], new[2]) + z * low))
        state += (tl.where(rises, new[2], old[2]) + shifted,)
    return state


@triton.jit
def _take(old: Tuple, new: Tuple, _: tl.constexpr) -> Tuple:
    return _merge(old, (new[0], 1.0, 0.0), _)


def moments(plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    start = torch.finfo(accumulator(logits.dtype)).min, 0.0, 0.0
    rule = Rule("", start[: 2 + both], _take, _merge)
    found = reduced(plan, rule, value_source, -inf, logits, None, mask)
    found[1].add_(found[0], alpha=0)  # An infinite peak leaves NaN, as it would less itself.
    return found


@triton.jit
def _exponential(
    tile: Tuple,
    logits: Tuple,
    mask: Tuple,
    index: Tuple,
    peak: Tuple,
    scale: Tuple,
    slope: Tuple,
    _: tl.constexpr,
) -> Block:
    rows = rows_of(index, 0, tile)
    z = load(logits, tile) - load(peak, rows)
    e, factor = masked(tl.exp(z), mask, tile, 0.0), load(scale, rows)
    if slope is not None:
        factor += z * load(slope, rows)
    return tl.where(e == 0, 0.0, e * factor)


def exponentials(plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None) -> Tensor:
    return scaled_exponentials(plan, logits, frames, mask, frames.dtype)


def scaled_exponentials(
    plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`exponentials` in any type. A third frame in the stack adds that times z to the scale."""
    stack = [*frames.contiguous().split(plan.size, 1), None][:3]
    out = logits.new_empty(logits.shape, dtype=dtype)
    return mapped(out, _exponential, None, logits, mask, index_of(plan), *stack)


@triton.jit
def _expectation(
    tile: Tuple, _planes: Block, softmax: Tuple, grad: Tuple, _: tl.constexpr
) -> Tuple:
    p = load(softmax, tile)
    return tl.where(p == 0, 0.0, p * load(grad, tile)), tile[2][:, None]


@triton.jit
def _deviation(
    tile: Tuple, softmax: Tuple, grad: Tuple, means: Tuple, index: Tuple, _: tl.constexpr
) -> Block:
    p, mean = load(softmax, tile), load(means, rows_of(index, 0, tile))
    return tl.where(p == 0, 0.0, p * (load(grad, tile) - mean))


def softmax_gradient(plan: Plan, p: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`p * (grad - each row's sum of p * grad)`, leaving out the cells where p is 0."""
    (means,) = reduced(plan, SUM, _expectation, None, p, grad)
    out = p.new_empty(p.shape, dtype=dtype)
    return mapped(out, _deviation, None, p, grad, means, index_of(plan))
