"""Scatter: each row's sum, amax or amin of its entries, and which entry won.

It gives `to_rows` a source and a rule. Where cells lie side by side in memory, the values may first
be transposed, or reduced in part by `staged_scatter`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import NEUTRAL, accumulator
from wirelap.projection.backends.cuda import tiles
from wirelap.projection.backends.cuda.cells.plan import jumbled
from wirelap.projection.backends.cuda.cells.staged_scatter import stage_for, staged
from wirelap.projection.backends.cuda.cells.to_rows import Rule, plainly, to_rows
from wirelap.projection.backends.cuda.launch import Block
from wirelap.projection.backends.cuda.replay import replayed
from wirelap.projection.backends.cuda.tiles import Tile, View, Weights
from wirelap.projection.plan import Plan

TRANSPOSED = 2**27  # the most elements that are transposed at once


@triton.jit
def value_source(
    tile: Tile, planes: Block, values: View, weights: Weights, mask: View, OTHER: tl.constexpr
) -> Any:
    """The weighted values, or OTHER; and which of them count."""
    x, live = (
        tiles.weighted(tiles.load(values, tile, OTHER), weights, planes, tile),
        tile.real[:, None],
    )
    if mask is not None:
        live = tiles.load(mask, tile) != 0
        x = tl.where(live, x, OTHER)
    return x, live


# The state of an amax or amin with winners is the best value so far, and its entry's number or -1.


@triton.jit
def _later_entry(state: tl.tuple, new: tl.tuple, HOW: tl.constexpr) -> Any:
    best, winner = state
    value, entry = new
    wins = tiles.beats(value, best, HOW) | (winner < 0)
    return tl.where(wins, value, best), tl.where(wins, entry, winner)


@triton.jit
def _any_entry(state: tl.tuple, new: tl.tuple, HOW: tl.constexpr) -> Any:
    best, winner = state
    value, entry = new
    earlier = entry.to(tl.uint32) < winner.to(tl.uint32)  # so that -1 comes last
    tied = ~tiles.beats(best, value, HOW)
    wins = tiles.beats(value, best, HOW) | (tied & earlier)
    return tl.where(wins, value, best), tl.where(wins, entry, winner)


@replayed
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
    if after == 1 and before >= tiles.WIDE and values.stride(1) == 1 and plan.derived(jumbled):
        # Each entry would be a separate trip to memory, so transpose the values, a part at a time.
        length = tiles.WIDE * max(1, TRANSPOSED // cells // tiles.WIDE)
        types = [accumulator(values.dtype), torch.int32][: 1 + winners]
        outs = [values.new_empty((before, plan.size, 1), dtype=dtype) for dtype in types]
        for first in range(0, before, length):
            part = slice(first, first + length)
            keep = None if mask is None else tiles.transposed(mask[part])
            options = weights, keep, reduce, empty, winners
            found = scatter(plan, tiles.transposed(values[part]), *options)
            for out, result in zip(outs, found, strict=True):
                out[part].copy_(result.transpose(0, 2))
        return outs
    inputs = values, tiles.weights_of(weights), mask
    worst = NEUTRAL[reduce]
    if reduce == "sum" or (not winners and mask is None):
        if weights is None and (stage := stage_for(plan, values, mask)) is not None:
            totals = staged(stage, values, mask, reduce, worst)
            (out,) = scatter(stage.rest, totals, None, None, reduce, empty, False)
            return [out.transpose(0, 2).contiguous()]
        rule = Rule(reduce, (worst,), plainly, plainly)
        return to_rows(plan, rule, value_source, worst, *inputs, empty=empty)
    # Only the winner tells a row that is all masked from one that holds the worst value.
    rule = Rule(reduce, (worst, -1), _later_entry, _any_entry)
    found = to_rows(plan, rule, value_source, worst, *inputs, empty=empty)
    if mask is not None and empty != worst:
        found[0].masked_fill_(found[1].lt(0), empty)
    return found[: 1 + winners]
