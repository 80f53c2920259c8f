"""Scatter: sums, extremes, and the entries that won."""

from math import inf

import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda.reducing import Rule, plainly, reduced
from wirelap.projection.backends.cuda.staging import stage_for, staged
from wirelap.projection.backends.cuda.tiles import (
    Block,
    Tuple,
    beats,
    load,
    weighted,
    with_strides,
)
from wirelap.projection.plan import Plan


@triton.jit
def value_source(
    tile: Tuple, planes: Block, values: Tuple, weights: Tuple, mask: Tuple, NEUTRAL: tl.constexpr
) -> Tuple:
    """The weighted values, or NEUTRAL; and which of them count."""
    x, live = weighted(load(values, tile, NEUTRAL), weights, planes, tile), tile[2][:, None]
    if mask is not None:
        live = load(mask, tile) != 0
        x = tl.where(live, x, NEUTRAL)
    return x, live


@triton.jit
def _chosen(state: Tuple, new: Tuple, wins: Block) -> Tuple:
    return tl.where(wins, new[0], state[0]), tl.where(wins, new[1], state[1])


@triton.jit
def _later_entry(state: Tuple, new: Tuple, HOW: tl.constexpr) -> Tuple:
    return _chosen(state, new, beats(new[0], state[0], HOW) | (state[1] < 0))


@triton.jit
def _any_entry(state: Tuple, new: Tuple, HOW: tl.constexpr) -> Tuple:
    earlier = new[1].to(tl.uint32) < state[1].to(tl.uint32)  # so that -1 comes last
    tied = ~beats(state[0], new[0], HOW)
    return _chosen(state, new, beats(new[0], state[0], HOW) | (tied & earlier))


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
) -> list[Tensor]:
    inputs = values, with_strides(weights), mask
    worst = {"sum": 0.0, "amax": -inf, "amin": inf}[reduce]
    if reduce == "sum" or (not winners and mask is None):
        if weights is None and (stage := stage_for(plan, values)) is not None:
            parts = staged(stage, values, mask, reduce, worst)
            (out,) = scatter(stage.rest, parts, None, None, reduce, empty, False)
            return [out.transpose(0, 2).contiguous()]
        rule = Rule(reduce, (worst,), plainly, plainly)
        return reduced(plan, rule, value_source, worst, *inputs, empty=empty)
    # Only the winner tells a row that is all masked from one that holds the worst value.
    rule = Rule(reduce, (worst, -1), _later_entry, _any_entry)
    found = reduced(plan, rule, value_source, worst, *inputs, empty=empty)
    if mask is not None and empty != worst:
        found[0].masked_fill_(found[1] < 0, empty)
    return found[: 1 + winners]
