"""Scatter: sums, extremes, and the entries that won."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import NEUTRAL
from wirelap.projection.backends.cuda.reducing import Rule, plainly, reduced
from wirelap.projection.backends.cuda.schedule import jumbled
from wirelap.projection.backends.cuda.staging import stage_for, staged
from wirelap.projection.backends.cuda.tiles import (
    WIDE,
    Block,
    Tuple,
    beats,
    load,
    turned,
    weighted,
    with_strides,
)
from wirelap.projection.plan import Plan

TURNED = 2**27  # the elements that are copied at once, where they must be


@triton.jit
def value_source(
    tile: Tuple, planes: Block, values: Tuple, weights: Tuple, mask: Tuple, OTHER: tl.constexpr
) -> Tuple:
    """The weighted values, or OTHER; and which of them count."""
    x, live = weighted(load(values, tile, OTHER), weights, planes, tile), tile[2][:, None]
    if mask is not None:
        live = load(mask, tile) != 0
        x = tl.where(live, x, OTHER)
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
    before, cells, after = values.shape
    if after == 1 and before >= WIDE and values.stride(1) == 1 and plan.derived(jumbled):
        # Each entry would take a sector of its own, so turn the values round, a part at a time.
        parts, length = [], WIDE * max(1, TURNED // cells // WIDE)
        for first in range(0, before, length):
            part = slice(first, first + length)
            keep = None if mask is None else turned(mask[part])
            parts.append(scatter(plan, turned(values[part]), weights, keep, reduce, empty, winners))
        return [
            torch.cat(each, 2).transpose(0, 2).contiguous() for each in zip(*parts, strict=True)
        ]
    inputs = values, with_strides(weights), mask
    worst = NEUTRAL[reduce]
    if reduce == "sum" or (not winners and mask is None):
        if weights is None and (stage := stage_for(plan, values, mask)) is not None:
            totals = staged(stage, values, mask, reduce, worst)
            (out,) = scatter(stage.rest, totals, None, None, reduce, empty, False)
            return [out.transpose(0, 2).contiguous()]
        rule = Rule(reduce, (worst,), plainly, plainly)
        return reduced(plan, rule, value_source, worst, *inputs, empty=empty)
    # Only the winner tells a row that is all masked from one that holds the worst value.
    rule = Rule(reduce, (worst, -1), _later_entry, _any_entry)
    found = reduced(plan, rule, value_source, worst, *inputs, empty=empty)
    if mask is not None and empty != worst:
        found[0].masked_fill_(found[1] < 0, empty)
    return found[: 1 + winners]
