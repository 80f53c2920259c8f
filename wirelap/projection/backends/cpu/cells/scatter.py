"""Scatter: each thread streams its cells once into its own totals."""

from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import load, on_stack, store
from wirelap.projection.backends.cpu.cells.blocks import (
    BUFFER,
    Block,
    Stream,
    read,
    row_of,
    wanted,
    weighted,
)
from wirelap.projection.backends.cpu.cells.gather import unrolled
from wirelap.projection.backends.cpu.cells.sweep import sweep
from wirelap.projection.backends.cpu.cells.tasks import shared_out
from wirelap.projection.backends.cpu.cells.totals import (
    KEYS,
    accumulate,
    hold,
    in_runs,
    merged,
    opened,
)
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, aligned, flat_weights
from wirelap.projection.backends.cpu.simd import (
    Lanes,
    filled,
    key_of,
    masked,
    merge,
    opaque,
    where,
    zeros_of,
)
from wirelap.projection.plan import Plan

_SIGNS = {"sum": 0.0, "amax": 1.0, "amin": -1.0}


@helper
def _term(x: Lanes, keep: Lanes, sign: float, blank: Lanes) -> Lanes:
    return masked(keep, x)


@helper
def _key(x: Lanes, keep: Lanes, sign: float, blank: Lanes) -> Lanes:
    return opaque(masked(keep, key_of(x * filled(x, sign)) ^ blank) ^ blank)


def _scatter(lanes: int, fixed: int, adds: bool, numbered: bool, real: Any, bare: bool) -> Any:
    """`bare` is without weights. A single column is then converted eight cells at a time."""
    convert, ahead = _term if adds else _key, bare and lanes == 1
    kind, nothing = (real, 0) if adds else (KEYS[real], int(np.iinfo(KEYS[real]).min))

    def body(
        block: Block,
        _rows: None,
        values: Stream,
        _y: None,
        mask: Stream,
        _out: None,
        weights: Flat,
        totals: Array,
        winners: Array,
        sign: float,
        runs: bool,
    ) -> None:
        blank = filled(zeros_of(kind, lanes), nothing)
        held = opened(totals, block, blank)
        if numbered:
            opened(winners, block, filled(zeros_of(np.int32, lanes), -1))
        if ahead:
            ready, eight = on_stack(kind, BUFFER), filled(zeros_of(kind, 8), nothing)
            for i in range(0, block.length, 8):
                store(
                    ready, i, convert(read(values, i, eight), wanted(mask, i, eight), sign, eight)
                )
        for i in range(block.length):
            value, keep = read(values, i, blank), wanted(mask, i, blank)
            for k in range(fixed or block.planes):
                x, row = weighted(weights, block, k, i, value), row_of(block, k, i)
                new = load(ready, i, lanes) if ahead else convert(x, keep, sign, blank)
                if numbered:
                    at, entry = block.totals + row * lanes, (block.start + i) * block.planes + k
                    old, won = load(totals, at, lanes), load(winners, at, lanes)
                    store(totals, at, merge(old, new))
                    store(winners, at, where(new > old, filled(won, entry), won))
                elif k == 0:
                    held = hold(totals, block, runs, held, row, new)
                else:
                    accumulate(totals, block, row, new)
        accumulate(totals, block, held[0], held[1])

    return body


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
) -> list[Tensor]:
    real, sign, shares = NUMPY[accumulator(values.dtype)], _SIGNS[reduce], shared_out(plan, values)
    totals = aligned(shares.totals, KEYS[real] if sign else real)
    numbers = aligned(shares.totals, np.int32) if winners else None
    options = unrolled(plan), sign == 0, winners, real, weights is None
    rest = flat_weights(weights), totals, numbers, sign, plan.derived(in_runs)
    sweep(_scatter, options, plan, shares, rest, x=values, mask=mask)
    return merged(values, plan.size, shares, totals, numbers, sign, empty)
