"""The pair primitives. A program walks the runs of a few neighbouring rows in step, for one tile
of columns. Those rows cross the same wires at about the same time, so most loads hit in L1.

Blocks have three axes: rows, runs taken at once (more than one where columns are few), columns.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import bits, tuning
from wirelap.projection.backends.cuda.tables import (
    LONGEST,
    NONFINITE,
    NONNEGATIVE,
    SIGNED,
    flat_offsets,
    tables_of,
)
from wirelap.projection.backends.cuda.tiles import (
    Block,
    Pointer,
    Scalar,
    Strides,
    blocks,
    fitted,
    launch,
)
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan

NO_RUN = tl.constexpr(2**31 - 1)


@triton.jit
def _begin(starts: Pointer, size: Scalar, ROWS: tl.constexpr) -> Any:
    """This program's tile and rows, and the range of each row's runs."""
    groups = (size + ROWS - 1) // ROWS
    rows = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    start = tl.load(starts + rows, rows < size, other=0)
    stop = tl.load(starts + rows + 1, rows < size, other=0)
    return (tl.program_id(0) // groups).to(tl.int64), rows, start, stop


@triton.jit
def _run(pairs: Pointer, run: Block) -> Any:
    """A run's kept row and table row, which are stored as the halves of one word."""
    word = tl.load(pairs + run)
    HALF: tl.constexpr = word.dtype.primitive_bitwidth // 2
    return (word & ((1 << HALF) - 1)).to(tl.int32), ((word >> HALF) & ((1 << HALF) - 1)).to(
        tl.int32
    )


@triton.jit
def _read(table: Pointer, rows: Block, COLUMNS: tl.constexpr) -> Block:
    return tl.load(table + rows.to(tl.int64)[:, :, None] * COLUMNS + tl.arange(0, COLUMNS))


@triton.jit
def _term(x: Pointer, y: Pointer, a: Block, b: Block, COLUMNS: tl.constexpr) -> Block:
    if x.dtype.element_ty.is_int():
        term = _read(x, a, COLUMNS) & _read(x, b, COLUMNS)
    elif y is None:
        term = _read(x, a, COLUMNS) * _read(x, b, COLUMNS)
    else:
        term = _read(x, a, COLUMNS) * _read(y, b, COLUMNS)
        term += _read(y, a, COLUMNS) * _read(x, b, COLUMNS)
    return term


@triton.jit
def _either(a: Block, b: Block) -> Block:
    return a | b


@triton.jit
def sum_kernel(
    out: Pointer,
    strides: Strides,
    x: Pointer,
    y: Pointer,
    kinds: Pointer,
    starts: Pointer,
    pairs: Pointer,
    descending: Pointer,
    size: Scalar,
    after: Scalar,
    count: Scalar,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    tile, rows, start, stop = _begin(starts, size, ROWS)
    x += tile * LONGEST * size * COLUMNS
    if y is not None:
        y += tile * LONGEST * size * COLUMNS
    BITS: tl.constexpr = x.dtype.element_ty.is_int()
    total = tl.zeros((ROWS, STEPS, COLUMNS), x.dtype.element_ty)
    first, end = start[:, None] + tl.arange(0, STEPS)[None, :], stop[:, None]
    done, longest = 0, tl.max(stop - start)
    if tl.load(kinds + tile) != NONFINITE:
        while done < longest:
            for ahead in tl.static_range(UNROLL):
                run = first + done + ahead * STEPS
                a, b = _run(pairs, tl.where(run < end, run, 0))
                term = tl.where((run < end)[:, :, None], _term(x, y, a, b, COLUMNS), 0)
                if BITS:
                    total |= term
                else:
                    total += term
            done += UNROLL * STEPS
    else:  # inf * (0 + 1) would hide a NaN, so take the cells one by one.
        while done < longest:
            a, b = _run(pairs, tl.where(first + done < end, first + done, 0))
            for cell in range(LONGEST):
                term = _term(x, y, a, b % size + tl.minimum(cell, b // size), COLUMNS)
                total += tl.where(((first + done < end) & (cell <= b // size))[:, :, None], term, 0)
            done += STEPS
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    result = tl.reduce(total, 1, _either) if BITS else tl.sum(total, 1)
    writes = (rows < size)[:, None] & (columns < count)[None, :]
    tl.store(out + flat_offsets(strides, rows, columns, after), result, writes)


@triton.jit
def _keep(best: Block, won: Block, new: Block, run: Block, KIND: tl.constexpr) -> Any:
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
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Any:
    """The greatest product and its run, then the greatest negated product and its run."""
    # Past its end a row repeats its last run, which changes no extreme.
    last = tl.maximum(stop - 1, 0)[:, None]
    first = tl.minimum(start[:, None] + tl.arange(0, STEPS)[None, :], last)
    high = tl.full((start.shape[0], STEPS, COLUMNS), float("-inf"), highs.dtype.element_ty)
    high_run = tl.broadcast_to(first[:, :, None], high.shape)
    low, low_run = high, high_run
    done, longest = 0, tl.max(stop - start)
    while done < longest:
        for ahead in tl.static_range(UNROLL):
            run = tl.minimum(first + done + ahead * STEPS, last)
            a, b = _run(pairs, run)
            kept = _read(highs, a, COLUMNS)
            if KIND == NONNEGATIVE:
                high, high_run = _keep(high, high_run, kept * _read(highs, b, COLUMNS), run, KIND)
            elif KIND == SIGNED:
                p, q = kept * _read(highs, b, COLUMNS), kept * _read(lows, b, COLUMNS)
                high, high_run = _keep(high, high_run, tl.maximum(p, q), run, KIND)
                low, low_run = _keep(low, low_run, -tl.minimum(p, q), run, KIND)
            else:
                for cell in range(LONGEST):
                    p = kept * _read(highs, b % size + tl.minimum(cell, b // size), COLUMNS)
                    high, high_run = _keep(high, high_run, p, run, KIND)
                    low, low_run = _keep(low, low_run, -p, run, KIND)
        done += UNROLL * STEPS
    top, top_run = _settle(high, high_run)
    bottom, bottom_run = _settle(low, low_run)
    return top, top_run, bottom, bottom_run


@triton.jit
def _winner(
    table: Pointer, pairs: Pointer, descending: Pointer, size: Scalar, best: Block, run: Block
) -> Any:
    """The two rows of the first cell of a run whose product is `best`."""
    a, b = _run(pairs, run)
    COLUMNS: tl.constexpr = best.shape[1]
    column = table + tl.arange(0, COLUMNS)[None, :]
    kept, backwards = tl.load(column + a.to(tl.int64) * COLUMNS), tl.load(descending + run) != 0
    lowest, extra = b % size, b // size
    found = lowest
    for later in tl.static_range(LONGEST):
        cell = tl.maximum(extra - later, 0)
        row = lowest + tl.where(backwards, extra - cell, cell)
        p = kept * tl.load(column + row.to(tl.int64) * COLUMNS)
        found = tl.where((p == best) | (p != p), row, found)
    return a, found


@triton.jit
def extremes_kernel(
    out: Pointer,
    strides: Strides,
    highs: Pointer,
    lows: Pointer,
    kinds: Pointer,
    starts: Pointer,
    pairs: Pointer,
    descending: Pointer,
    size: Scalar,
    after: Scalar,
    count: Scalar,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """An integer `out` gets the winners."""
    tile, rows, start, stop = _begin(starts, size, ROWS)
    highs += tile * LONGEST * size * COLUMNS
    lows += tile * LONGEST * size * COLUMNS
    kind = tl.load(kinds + tile)
    if kind == NONNEGATIVE:
        high, high_run, low, low_run = _walk(
            highs, lows, pairs, start, stop, size, NONNEGATIVE, STEPS, COLUMNS, UNROLL
        )
    elif kind == SIGNED:
        high, high_run, low, low_run = _walk(
            highs, lows, pairs, start, stop, size, SIGNED, STEPS, COLUMNS, UNROLL
        )
    else:
        high, high_run, low, low_run = _walk(
            highs, lows, pairs, start, stop, size, NONFINITE, STEPS, COLUMNS, 1
        )

    across = tl.arange(0, COLUMNS)
    columns = tile * COLUMNS + across
    writes = (rows < size)[:, None] & (columns < count)[None, :]
    own = tl.load(highs + rows.to(tl.int64)[:, None] * COLUMNS + across[None, :], writes, other=0)
    chosen, chosen_run = tl.where(own < 0, -low, high), tl.where(own < 0, low_run, high_run)
    out += flat_offsets(strides, rows, columns, after)
    frame, has_cells = tl.cast(size, tl.int64) * strides[1], (stop > start)[:, None]
    if out.dtype.element_ty.is_floating():
        tl.store(out, tl.where(has_cells, high, 0.0), writes)
        tl.store(out + frame, tl.where(has_cells, chosen, 0.0), writes)
    else:
        for which in tl.static_range(2):
            best, run = (chosen, chosen_run) if which else (high, high_run)
            a, b = _winner(highs, pairs, descending, size, best, run)
            tl.store(out + 2 * which * frame, tl.where(has_cells, a, -1), writes)
            tl.store(out + (2 * which + 1) * frame, tl.where(has_cells, b, -1), writes)


def _device_runs(plan: Plan) -> list[Tensor]:
    starts, pairs, descending = runs_of(plan)
    words = pairs.view(np.int32 if pairs.dtype == np.uint16 else np.int64)
    arrays = starts.astype(np.int32), words, descending
    return [torch.from_numpy(array).to(plan.index.device) for array in arrays]


def _launch(kernel: Any, walk: tuning.Walk, plan: Plan, out: Tensor, *sources: Any) -> Tensor:
    before, size, after = sources[0][0].shape
    widest = walk.columns * 4 // sources[0][0].itemsize
    columns = fitted(widest, before * after)
    kinds, tables = tables_of(columns, *sources)
    launch(
        kernel,
        blocks(before * after, columns) * blocks(size, walk.rows),
        out,
        out.stride(),
        *[*tables, None][:2],
        kinds,
        *plan.derived(_device_runs),
        size,
        after,
        before * after,
        ROWS=walk.rows,
        STEPS=min(widest // columns, 32),
        COLUMNS=columns,
        UNROLL=walk.unroll,
        num_warps=walk.warps,
    )
    return out


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        return bits.unpacked(pair(plan, bits.packed(frame), None), frame)
    join = "sum" if frame.is_floating_point() else "or"
    sources = [(source, join) for source in (frame, other) if source is not None]
    return _launch(sum_kernel, tuning.PAIR["sum"], plan, frame.new_empty(frame.shape), *sources)


def pair_extremes(plan: Plan, frame: Tensor, winners: bool) -> Tensor:
    before, size, after = frame.shape
    frames, dtype = (4, torch.int32) if winners else (2, frame.dtype)
    out = frame.new_empty((before, frames * size, after), dtype=dtype)
    walk = tuning.PAIR["extremes"]
    return _launch(extremes_kernel, walk, plan, out, (frame, "amax"), (frame, "amin"))
