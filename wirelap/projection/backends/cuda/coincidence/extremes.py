"""`pair_extremes`: each row's greatest and least product of its cells' other two rows.

A run's greatest product is its kept row times the greatest or the least row of its window, which
two tables hold. The kernel remembers which run won. For a gradient, it then looks at that run's
cells one by one, to find the two rows that made the product.

With PLUS, sums take the place of products. Signs then do not matter, so one table will do.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.coincidence.plan import (
    begin,
    launch_walk,
    read,
    run_rows,
    state_of,
    store_states,
)
from wirelap.projection.backends.cuda.coincidence.tables import (
    LONGEST,
    NONFINITE,
    NONNEGATIVE,
    SIGNED,
    flat_offsets,
)
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar
from wirelap.projection.backends.cuda.replay import replayed
from wirelap.projection.plan import Plan

NO_RUN = tl.constexpr(2**31 - 1)


@triton.jit
def _paired(a: Block, b: Block, PLUS: tl.constexpr) -> Block:
    return a + b if PLUS else a * b


@triton.jit
def _keep(best: Block, won: Block, new: Block, run: Block, KIND: tl.constexpr) -> Any:
    """The greater of `best` and `new`, and its run."""
    better = new > best
    if KIND == NONFINITE:
        better |= (new != new) & (best == best)
        best = tl.where(better, new, best)
    else:
        best = tl.maximum(best, new)
    return best, tl.where(better, run[:, :, None], won)


@triton.jit
def _settle(best: Block, won: Block) -> Any:
    """Reduce over the runs taken at once: NaN wins, and a tie goes to the earliest run."""
    if best.shape[1] == 1:
        return tl.sum(best, 1), tl.sum(won, 1)
    else:
        nan = tl.max((best != best).to(tl.int32), 1) > 0
        top = tl.where(nan, float("nan"), tl.max(tl.where(best != best, 0.0, best), 1))
        return top, tl.min(tl.where((best == top[:, None, :]) | (best != best), won, NO_RUN), 1)


@triton.jit
def _walk(
    highs: Pointer,
    lows: Pointer,
    pairs: Pointer,
    start: Block,
    stop: Block,
    size: Scalar,
    KIND: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    PLUS: tl.constexpr,
) -> Any:
    """The greatest product and its run, then the greatest negated product and its run."""
    # Past its end a row repeats its last run, which changes no extreme.
    last = tl.maximum(stop - 1, 0)[:, None]
    first = tl.minimum(start[:, None] + tl.arange(0, RUNS)[None, :], last)
    high = tl.full((start.shape[0], RUNS, COLUMNS), float("-inf"), highs.dtype.element_ty)
    high_run = tl.broadcast_to(first[:, :, None], high.shape)
    low, low_run = high, high_run
    done, longest = 0, tl.max(stop - start)
    while done < longest:
        for ahead in tl.static_range(UNROLL):
            run = tl.minimum(first + done + ahead * RUNS, last)
            a, b = run_rows(pairs, run)
            kept = read(highs, a, COLUMNS)
            if KIND == NONNEGATIVE:
                p = _paired(kept, read(highs, b, COLUMNS), PLUS)
                high, high_run = _keep(high, high_run, p, run, KIND)
            elif KIND == SIGNED:
                p, q = kept * read(highs, b, COLUMNS), kept * read(lows, b, COLUMNS)
                high, high_run = _keep(high, high_run, tl.maximum(p, q), run, KIND)
                low, low_run = _keep(low, low_run, -tl.minimum(p, q), run, KIND)
            else:
                for cell in range(LONGEST):
                    row = b % size + tl.minimum(cell, b // size)
                    p = _paired(kept, read(highs, row, COLUMNS), PLUS)
                    high, high_run = _keep(high, high_run, p, run, KIND)
                    low, low_run = _keep(low, low_run, -p, run, KIND)
        done += UNROLL * RUNS
    top, top_run = _settle(high, high_run)
    bottom, bottom_run = _settle(low, low_run)
    return top, top_run, bottom, bottom_run


@triton.jit
def _merged(
    values: Pointer,
    runs: Pointer,
    tile: Scalar,
    start: Block,
    stop: Block,
    stretches: Scalar,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Any:
    """The greatest value of each row's stretches, and its run. A tie goes to the earliest."""
    last = tl.maximum(stop - 1, 0)[:, None]
    first = tl.minimum(start[:, None] + tl.arange(0, RUNS)[None, :], last)
    best = tl.full((start.shape[0], RUNS, COLUMNS), float("-inf"), values.dtype.element_ty)
    won = tl.broadcast_to(first[:, :, None], best.shape)
    done, longest = 0, tl.max(stop - start)
    while done < longest:
        stretch = tl.minimum(first + done, last)
        new = read(state_of(values, tile, stretches, COLUMNS), stretch, COLUMNS)
        best, won = _keep(best, won, new, stretch, NONFINITE)
        done += RUNS
    top, chosen = _settle(best, won)
    at = chosen.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return top, tl.load(state_of(runs, tile, stretches, COLUMNS) + at)


@triton.jit
def _winner(
    table: Pointer,
    pairs: Pointer,
    descending: Pointer,
    size: Scalar,
    best: Block,
    run: Block,
    PLUS: tl.constexpr,
) -> Any:
    """The two rows of the first cell of a run whose product is `best`."""
    a, b = run_rows(pairs, run)
    COLUMNS: tl.constexpr = best.shape[1]
    column = table + tl.arange(0, COLUMNS)[None, :]
    kept, backwards = tl.load(column + a.to(tl.int64) * COLUMNS), tl.load(descending + run) != 0
    lowest, extra = b % size, b // size
    found = lowest
    for later in tl.static_range(LONGEST):
        cell = tl.maximum(extra - later, 0)
        row = lowest + tl.where(backwards, extra - cell, cell)
        p = _paired(kept, tl.load(column + row.to(tl.int64) * COLUMNS), PLUS)
        found = tl.where((p == best) | (p != p), row, found)
    return a, found


@triton.jit
def extremes_kernel(
    out: Pointer,
    strides: tl.tuple,
    highs: Pointer,
    lows: Pointer,
    kinds: Pointer,
    starts: Pointer,
    pairs: Pointer,
    descending: Pointer,
    size: Scalar,
    after: Scalar,
    count: Scalar,
    states: tl.tuple,
    stretches: Scalar,
    MERGE: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    PLUS: tl.constexpr,
) -> None:
    """A floating `out` gets the products, and an integer one the winners' rows."""
    tile, rows, start, stop = begin(starts, size if MERGE or states is None else stretches, ROWS)
    highs += tile * LONGEST * size * COLUMNS
    lows = highs if PLUS else lows + tile * LONGEST * size * COLUMNS
    kind = tl.load(kinds + tile)
    if PLUS:
        kind = tl.where(kind == SIGNED, NONNEGATIVE, kind)
    if MERGE:
        found = _merged(states[0], states[1], tile, start, stop, stretches, RUNS, COLUMNS)
        found += _merged(states[2], states[3], tile, start, stop, stretches, RUNS, COLUMNS)
    elif kind == NONNEGATIVE:
        found = _walk(
            highs, lows, pairs, start, stop, size, NONNEGATIVE, RUNS, COLUMNS, UNROLL, PLUS
        )
    elif kind == SIGNED:
        found = _walk(highs, lows, pairs, start, stop, size, SIGNED, RUNS, COLUMNS, UNROLL, PLUS)
    else:
        found = _walk(highs, lows, pairs, start, stop, size, NONFINITE, RUNS, COLUMNS, 1, PLUS)
    if not MERGE and states is not None:
        store_states(states, found, tile, rows, stretches)
        return
    high, high_run, low, low_run = found

    across = tl.arange(0, COLUMNS)
    columns = tile * COLUMNS + across
    writes = (rows < size)[:, None] & (columns < count)[None, :]
    own = tl.load(highs + rows.to(tl.int64)[:, None] * COLUMNS + across[None, :], writes, other=0)
    chosen, chosen_run = tl.where(own < 0, -low, high), tl.where(own < 0, low_run, high_run)
    out += flat_offsets(strides, rows, columns, after)
    frame, has_cells = tl.cast(size, tl.int64) * strides[1], (stop > start)[:, None]
    if out.dtype.element_ty.is_floating():
        tl.store(out, tl.where(has_cells, high, 0.0), writes)
        if not PLUS:
            tl.store(out + frame, tl.where(has_cells, chosen, 0.0), writes)
    else:
        for which in tl.static_range(1 if PLUS else 2):
            best, run = (chosen, chosen_run) if which else (high, high_run)
            a, b = _winner(highs, pairs, descending, size, best, run, PLUS)
            tl.store(out + 2 * which * frame, tl.where(has_cells, a, -1), writes)
            tl.store(out + (2 * which + 1) * frame, tl.where(has_cells, b, -1), writes)


@replayed
def pair_extremes(plan: Plan, frame: Tensor, winners: bool, combine: str = "prod") -> Tensor:
    before, size, after = frame.shape
    sources = [(frame, "amax"), (frame, "amin")][: 1 if combine == "sum" else 2]
    each, dtype = (2, torch.int32) if winners else (1, frame.dtype)
    out = frame.new_empty((before, len(sources) * each * size, after), dtype=dtype)
    walk, state = tuning.PAIR["extremes"], 2 * [frame.dtype, torch.int32]
    return launch_walk(extremes_kernel, walk, plan, out, sources, state, PLUS=combine == "sum")
