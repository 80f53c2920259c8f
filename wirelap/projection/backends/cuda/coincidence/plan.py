"""Each row's runs on the GPU: how `sums` and `extremes` read them, and how those are launched.

A program takes a few neighbouring rows and a tile of columns, and goes along the rows' runs side by
side. Those rows cross the same wires at about the same time, so most loads hit the L1 cache. Its
blocks have three axes: ROWS, RUNS taken at once (more than one where columns are few), and COLUMNS.

If a row has far more runs than most, its program would be left working alone. Every row is then cut
into *stretches* of bounded length. A first launch goes along those in place of the rows, and stores
their *states*. A second, with MERGE, joins each row's states in order and writes the result.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection import backends
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.coincidence.tables import tables_of
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, fitted, launch
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan

# A stretch has as many runs as an average row; but there are FEWEST stretches if they can have
# SHORTEST runs each. Rows are cut if one would make over SKEW stretches. No preset's makes over 4.
SHORTEST, FEWEST, SKEW = 128, 1024, 8


@triton.jit
def begin(starts: Pointer, size: Scalar, ROWS: tl.constexpr) -> Any:
    """This program's tile and rows, and the range of each row's runs."""
    groups = (size + ROWS - 1) // ROWS
    rows = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    start = tl.load(starts + rows, rows < size, other=0)
    stop = tl.load(starts + rows + 1, rows < size, other=0)
    return (tl.program_id(0) // groups).to(tl.int64), rows, start, stop


@triton.jit
def run_rows(pairs: Pointer, run: Block) -> Any:
    """A run's kept row and its window, as rows of a table. They are the halves of one word."""
    word = tl.load(pairs + run)
    HALF: tl.constexpr = word.dtype.primitive_bitwidth // 2
    kept = (word & ((1 << HALF) - 1)).to(tl.int32)
    return kept, ((word >> HALF) & ((1 << HALF) - 1)).to(tl.int32)


@triton.jit
def read(table: Pointer, rows: Block, COLUMNS: tl.constexpr) -> Block:
    return tl.load(table + rows.to(tl.int64)[:, :, None] * COLUMNS + tl.arange(0, COLUMNS))


@triton.jit
def state_of(state: Pointer, tile: Scalar, stretches: Scalar, COLUMNS: tl.constexpr) -> Pointer:
    """A tile's part of a state, (tiles, stretches, COLUMNS), which `read` takes as a table."""
    return state + tile * stretches * COLUMNS


@triton.jit
def store_states(
    states: tl.tuple, found: tl.tuple, tile: Scalar, rows: Block, stretches: Scalar
) -> None:
    """Keep what has been found along the stretches numbered `rows`."""
    COLUMNS: tl.constexpr = found[0].shape[1]
    at = rows.to(tl.int64)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for i in tl.static_range(len(states)):
        state = state_of(states[i], tile, stretches, COLUMNS)
        tl.store(state + at, found[i], (rows < stretches)[:, None])


def _stretched(starts: Tensor) -> list[Tensor]:
    """`starts` alone; or each stretch's first run, and then each row's first stretch."""
    lengths = starts.diff()
    longest = max(SHORTEST, int(starts[-1]) // max(len(lengths), FEWEST))
    if lengths.max() <= SKEW * longest:
        return [starts]
    counts = -(-lengths // longest)
    row, rank = backends.spread(counts)
    return [torch.cat([starts[row] + rank * longest, starts[-1:]]), backends.starts(counts)]


def _device_runs(plan: Plan) -> tuple[list[Tensor], list[Tensor]]:
    """The starts for each launch, and the runs."""
    starts, pairs, descending = runs_of(plan)
    words = pairs.view(np.int32 if pairs.dtype == np.uint16 else np.int64)
    device = plan.index.device
    levels = [x.int().to(device) for x in _stretched(torch.from_numpy(starts))]
    return levels, [torch.from_numpy(array).to(device) for array in (words, descending)]


def launch_walk(
    kernel: Any,
    walk: tuning.Pair,
    plan: Plan,
    out: Tensor,
    sources: list[tuple[Tensor, str]],
    state: list[torch.dtype],
    **constants: Any,
) -> Tensor:
    """Fill `out` by `kernel`. Each source is a frame, and how its table joins its rows.

    `state` has the types of what the kernel finds along a stretch.
    """
    like, _ = sources[0]
    before, size, after = like.shape
    widest = walk.columns * 4 // like.itemsize
    columns = fitted(widest, before * after)
    kinds, tables = tables_of(columns, *sources)
    tiles, (levels, runs) = blocks(before * after, columns), plan.derived(_device_runs)
    states = stretches = None
    if len(levels) > 1:
        stretches = len(levels[0]) - 1
        states = tuple(like.new_empty(tiles, stretches, columns, dtype=dtype) for dtype in state)
    for starts in levels:
        launch(
            kernel,
            tiles * blocks(len(starts) - 1, walk.rows),
            out,
            out,
            out.stride(),
            *[*tables, None][:2],
            kinds,
            starts,
            *runs,
            size,
            after,
            before * after,
            states,
            stretches,
            MERGE=starts is not levels[0],
            ROWS=walk.rows,
            RUNS=min(widest // columns, 32),
            COLUMNS=columns,
            UNROLL=walk.unroll,
            num_warps=walk.warps,
            maxnreg=128,  # Unasked, the assembler saves registers by spilling them to memory.
            **constants,
        )
    return out
