"""Each row's runs on the GPU: how `sums` and `extremes` read them, and how those are launched.

A program takes a few neighbouring rows and a tile of columns, and goes along the rows' runs side by
side. Those rows cross the same wires at about the same time, so most loads hit the L1 cache. Its
blocks have three axes: ROWS, RUNS taken at once (more than one where columns are few), and COLUMNS.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.coincidence.tables import tables_of
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, fitted, launch
from wirelap.projection.backends.runs import runs_of
from wirelap.projection.plan import Plan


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


def _device_runs(plan: Plan) -> list[Tensor]:
    starts, pairs, descending = runs_of(plan)
    words = pairs.view(np.int32 if pairs.dtype == np.uint16 else np.int64)
    arrays = starts.astype(np.int32), words, descending
    return [torch.from_numpy(array).to(plan.index.device) for array in arrays]


def launch_walk(
    kernel: Any, walk: tuning.Pair, plan: Plan, out: Tensor, *sources: Any, **constants: Any
) -> Tensor:
    """Fill `out` by `kernel`. Each source is a frame, and how its table joins its rows."""
    like, _ = sources[0]
    before, size, after = like.shape
    widest = walk.columns * 4 // like.itemsize
    columns = fitted(widest, before * after)
    kinds, tables = tables_of(columns, *sources)
    launch(
        kernel,
        blocks(before * after, columns) * blocks(size, walk.rows),
        out,
        out,
        out.stride(),
        *[*tables, None][:2],
        kinds,
        *plan.derived(_device_runs),
        size,
        after,
        before * after,
        ROWS=walk.rows,
        RUNS=min(widest // columns, 32),
        COLUMNS=columns,
        UNROLL=walk.unroll,
        num_warps=walk.warps,
        maxnreg=128,  # Unasked, the assembler saves registers by spilling them to memory.
        **constants,
    )
    return out
