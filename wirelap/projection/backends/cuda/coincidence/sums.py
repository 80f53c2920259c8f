"""`pair`: each row's sum over its cells of the product of their other two rows.

A run's cells share one of those rows, so together they give that row times the sum of a window. For
bool frames the same kernel does "and" and "or" on words of 32 columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import bits, tuning
from wirelap.projection.backends.cuda.bits import either
from wirelap.projection.backends.cuda.coincidence.plan import (
    begin,
    launch_walk,
    read,
    run_rows,
    state_of,
    store_states,
)
from wirelap.projection.backends.cuda.coincidence.tables import LONGEST, NONFINITE, flat_offsets
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar
from wirelap.projection.backends.cuda.replay import replayed
from wirelap.projection.plan import Plan


@triton.jit
def _term(x: Pointer, y: Pointer, a: Block, b: Block, COLUMNS: tl.constexpr) -> Block:
    if x.dtype.element_ty.is_int():
        term = read(x, a, COLUMNS) & read(x, b, COLUMNS)
    elif y is None:
        term = read(x, a, COLUMNS) * read(x, b, COLUMNS)
    else:
        term = read(x, a, COLUMNS) * read(y, b, COLUMNS)
        term += read(y, a, COLUMNS) * read(x, b, COLUMNS)
    return term


@triton.jit
def sum_kernel(
    out: Pointer,
    strides: tl.tuple,
    x: Pointer,
    y: Pointer,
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
) -> None:
    """`x` and `y` are the tables of `frame` and `other`. `count` is the number of columns."""
    tile, rows, start, stop = begin(starts, size if MERGE or states is None else stretches, ROWS)
    x += tile * LONGEST * size * COLUMNS
    if y is not None:
        y += tile * LONGEST * size * COLUMNS
    BITS: tl.constexpr = x.dtype.element_ty.is_int()
    total = tl.zeros((ROWS, RUNS, COLUMNS), x.dtype.element_ty)
    first, end = start[:, None] + tl.arange(0, RUNS)[None, :], stop[:, None]
    done, longest = 0, tl.max(stop - start)
    if MERGE:
        sums = state_of(states[0], tile, stretches, COLUMNS)
        while done < longest:
            live = first + done < end
            term = read(sums, tl.where(live, first + done, 0), COLUMNS)
            term = tl.where(live[:, :, None], term, 0)
            total = total | term if BITS else total + term
            done += RUNS
    elif tl.load(kinds + tile) != NONFINITE:
        while done < longest:
            for ahead in tl.static_range(UNROLL):
                run = first + done + ahead * RUNS
                a, b = run_rows(pairs, tl.where(run < end, run, 0))
                term = tl.where((run < end)[:, :, None], _term(x, y, a, b, COLUMNS), 0)
                if BITS:
                    total |= term
                else:
                    total += term
            done += UNROLL * RUNS
    else:  # inf * (0 + 1) would hide the NaN of inf * 0, so take a run's cells one by one.
        while done < longest:
            a, b = run_rows(pairs, tl.where(first + done < end, first + done, 0))
            for cell in range(LONGEST):
                term = _term(x, y, a, b % size + tl.minimum(cell, b // size), COLUMNS)
                total += tl.where(((first + done < end) & (cell <= b // size))[:, :, None], term, 0)
            done += RUNS
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    result = tl.reduce(total, 1, either) if BITS else tl.sum(total, 1)
    if MERGE or states is None:
        writes = (rows < size)[:, None] & (columns < count)[None, :]
        tl.store(out + flat_offsets(strides, rows, columns, after), result, writes)
    else:
        store_states(states, (result,), tile, rows, stretches)


@replayed
def _pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    join = "sum" if frame.is_floating_point() else "or"
    sources = [(source, join) for source in (frame, other) if source is not None]
    out = frame.new_empty(frame.shape)
    return launch_walk(sum_kernel, tuning.PAIR["sum"], plan, out, sources, [frame.dtype])


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        return bits.unpacked(_pair(plan, bits.packed(frame), None), frame)
    return _pair(plan, frame, other)
