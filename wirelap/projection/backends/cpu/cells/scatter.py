"""Scatter: the sum, greatest or least of each row's cells.

Each thread streams its cells once, and adds each into the totals of its rows in every plane. A
least value is found as the greatest of the negated values.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.cells import blocks, rowwise
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, Block, Operands, read, wanted
from wirelap.projection.backends.cpu.cells.gather import unrolled
from wirelap.projection.backends.cpu.cells.sweep import sweep
from wirelap.projection.backends.cpu.cells.tasks import MANY, split_cells
from wirelap.projection.backends.cpu.cells.totals import KEYS, add, key, merged, opened, release
from wirelap.projection.backends.cpu.loads import load, on_stack, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array, aligned, flat
from wirelap.projection.backends.cpu.simd import Lanes, filled, masked, zeros_of
from wirelap.projection.plan import Plan, planned

_SIGNS = {"sum": 0.0, "amax": 1.0, "amin": -1.0}
COPIES = 4


@helper
def _term(x: Lanes, keep: Lanes, sign: float, blank: Lanes) -> Lanes:
    return masked(keep, x)


@helper
def _key(x: Lanes, keep: Lanes, sign: float, blank: Lanes) -> Lanes:
    """The key of `sign * x`, or `blank` where it is masked."""
    return simd.opaque(masked(keep, key(x, sign) ^ blank) ^ blank)


def _scatter(lanes: int, fixed: int, adds: bool, numbered: bool, real: Any, bare: bool) -> Any:
    """`numbered` also records each row's winning entry. `bare` means without weights; a single
    column is then masked and converted ahead, eight cells at a time."""
    convert, ahead = _term if adds else _key, bare and lanes == 1
    kind, nothing = (real, 0) if adds else (KEYS[real], int(np.iinfo(KEYS[real]).min))
    # A single column seldom beats its total. To store only then saves a third of the time.
    seldom = lanes == 1 and not adds

    def body(
        block: Block, io: Operands, weights: Any, totals: Array, winners: Any, sign: float
    ) -> None:
        blank = filled(zeros_of(kind, lanes), nothing)
        held = opened(totals, block, blank)
        if numbered:
            opened(winners, block, filled(zeros_of(np.int32, lanes), -1))
        if ahead:
            ready, eight = on_stack(kind, BUFFER), filled(zeros_of(kind, 8), nothing)
            for i in range(0, block.length, 8):
                values, kept = read(io.x, i, eight), wanted(io.mask, i, eight)
                store(ready, i, convert(values, kept, sign, eight))
        for i in range(block.length):
            value, keep = read(io.x, i, blank), wanted(io.mask, i, blank)
            for k in range(fixed or block.planes):
                x, row = blocks.weighted(weights, block, k, i, value), blocks.row_of(block, k, i)
                new = load(ready, i, lanes) if ahead else convert(x, keep, sign, blank)
                at, entry = block.totals + row * lanes, (block.start + i) * block.planes + k
                if seldom and not simd.anywhere(new > load(totals, at, lanes)):
                    continue
                if numbered:
                    old, won = load(totals, at, lanes), load(winners, at, lanes)
                    store(totals, at, simd.merge(old, new))
                    store(winners, at, simd.where(new > old, filled(won, entry), won))
                elif seldom:
                    store(totals, at, new)
                else:
                    held = add(totals, block, held, k, row, new)
        release(totals, block, held)

    return body


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    wide, sign = accumulator(values.dtype), _SIGNS[reduce]
    if rowwise.suits(plan, values, mask, "scatter"):
        dtypes = [dtype or wide, torch.int32][: 1 + winners]
        return rowwise.scatter(plan, values, weights, dtypes, sign, empty)
    if not sign and values.numel() <= 4 * plan.cells and (spread := plan.derived(_spread)):
        (copies,) = _swept(spread, values, weights, mask, sign, empty, False)
        return [copies.unflatten(1, (COPIES, -1)).sum(1).to(dtype or wide)]
    out, *won = _swept(plan, values, weights, mask, sign, empty, winners)
    return [out.to(dtype) if dtype else out, *won]


def _spread(plan: Plan) -> Plan | None:
    """If many cells share one row, a plan in which cells take turns among copies of the frame.

    With few columns, each addition to that row would wait for the last, and take twice as long.
    """
    index = plan.index.numpy()
    sample = index[:, :: plan.cells // 4096 | 1]
    if (
        plan.cells < max(MANY, 64 * plan.size)
        or 8 * np.bincount(sample.ravel()).max() < sample.size
    ):
        return None
    turns = plan.size * (np.arange(plan.cells, dtype=np.int32) % COPIES)
    return planned(torch.from_numpy(index + turns), COPIES * plan.size)


def _swept(
    plan: Plan, values: Tensor, weights: Any, mask: Any, sign: float, empty: float, winners: bool
) -> list[Tensor]:
    real, split = NUMPY[accumulator(values.dtype)], split_cells(plan, values)
    totals = aligned(split.totals, KEYS[real] if sign else real)
    entries = aligned(split.totals, np.int32) if winners else None
    options = unrolled(plan), sign == 0, winners, real, weights is None
    factors = None if weights is None else flat(weights[..., None])
    io = Operands(x=values, mask=mask)
    sweep(_scatter, options, plan, split, io, None, factors, totals, entries, sign)
    return merged(values, plan.size, split, totals, entries, sign, empty)
