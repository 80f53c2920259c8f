"""Builds the tables that the runs of a coincidence are read from.

A table holds every *window* of the frame: 1 to `LONGEST` consecutive rows, joined by sum, amax,
amin or "or". It is (tiles, LONGEST * size, columns of a tile), and the window of n rows from row r
is its row (n - 1) * size + r. The same pass notes whether a tile has negative or non-finite values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import runs
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, launch

LONGEST = tl.constexpr(runs.LONGEST)

# What a tile holds, and so how much care its products need.
NONNEGATIVE, SIGNED, NONFINITE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def flat_offsets(strides: tl.tuple, rows: Block, columns: Block, after: Scalar) -> Block:
    """Offsets of a (rows, columns) tile. Column c is `before` c // after, `after` c % after."""
    across = columns // after * strides[0] + columns % after * strides[2]
    return rows.to(tl.int64)[:, None] * strides[1] + across[None, :]


@triton.jit
def table_kernel(
    table: Pointer,
    kinds: Pointer,
    frame: Pointer,
    strides: tl.tuple,
    size: Scalar,
    after: Scalar,
    count: Scalar,
    JOIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups = (size + ROWS - 1) // ROWS
    tile = (tl.program_id(0) // groups).to(tl.int64)
    rows = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    across = tl.arange(0, COLUMNS)
    columns = tile * COLUMNS + across
    for extra in tl.static_range(LONGEST):
        live = (rows + extra < size)[:, None] & (columns < count)[None, :]
        x = tl.load(frame + flat_offsets(strides, rows + extra, columns, after), live, other=0)
        if extra == 0:
            joined = x
            if JOIN != "or":
                kind = tl.where(tl.abs(x) < float("inf"), (x < 0).to(tl.int32), NONFINITE)
                tl.atomic_max(kinds + tile, tl.max(kind))
        elif JOIN == "sum":
            joined += x
        elif JOIN == "amax":
            joined = tl.maximum(joined, x)
        elif JOIN == "amin":
            joined = tl.minimum(joined, x)
        else:
            joined |= x
        at = ((tile * LONGEST + extra) * size + rows)[:, None] * COLUMNS + across[None, :]
        tl.store(table + at, joined, (rows < size)[:, None])


def tables_of(columns: int, *sources: tuple[Tensor, str]) -> tuple[Tensor, list[Tensor]]:
    """Each tile's kind, and a table for each (frame, how its consecutive rows are joined)."""
    like, _ = sources[0]
    before, size, after = like.shape
    tiles, rows = blocks(before * after, columns), max(1, 1024 // columns)
    kinds = like.new_zeros(tiles, dtype=torch.int32)
    tables = []
    for frame, join in sources:
        tables.append(frame.new_empty(tiles, runs.LONGEST * size, columns))
        arguments = (tables[-1], kinds, frame, frame.stride(), size, after, before * after)
        shape = {"ROWS": rows, "COLUMNS": columns, "num_warps": 8}
        launch(table_kernel, tiles * blocks(size, rows), frame, *arguments, JOIN=join, **shape)
    return kinds, tables
