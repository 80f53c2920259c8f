"""The loop of every kernel that writes a cell tensor: gather, and the results of softmax.

The caller gives a Triton function from a tile of cells to their values. A program takes consecutive
cells, whose rows of the frame mostly repeat and so stay in the L1 cache.
"""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tiles, tuning
from wirelap.projection.backends.cuda.launch import Scalar, blocks, fitted, launch
from wirelap.projection.backends.cuda.tiles import Axes, Tile, View

SECTOR = 32  # bytes that memory moves at once; writing only part of them costs a read too
ALONG = 16  # Where cells lie side by side, this many tiles go along them before the next columns.


@triton.jit(do_not_specialize=["groups"])
def to_cells_kernel(
    out: View,
    inputs: tl.tuple,
    count: Scalar,
    groups: Scalar,
    inner: Scalar,
    FUNCTION: tl.constexpr,
    PERIOD: tl.constexpr,
    ALONG: tl.constexpr,
    UNIT: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`groups` tiles cover the `count` cells. Consecutive programs take neighbouring memory.

    Where cells lie side by side, a column seldom starts at the start of a sector of UNIT elements,
    but every PERIOD-th column starts at the same place in one. So a tile takes every PERIOD-th
    column, and shifts its cells back until it writes whole sectors.
    """
    program = tl.program_id(0)
    across = (inner + PERIOD * COLUMNS - 1) // (PERIOD * COLUMNS) * PERIOD
    place, rest = program // ALONG % across, program // ALONG // across * ALONG + program % ALONG
    first = (place // PERIOD).to(tl.int64) * (PERIOD * COLUMNS) + place % PERIOD
    cells = rest % groups * ROWS + tl.arange(0, ROWS)
    if UNIT > 1:
        cells -= (first * count % UNIT).to(tl.int32)
    columns, real_columns = tiles.columns_from(first, PERIOD * tl.arange(0, COLUMNS), inner, EVEN)
    tile = Tile(rest // groups, cells, cells.to(tl.uint32) < count, columns, real_columns)
    tiles.store(out, tile, FUNCTION(tile, *inputs))


def tile_for(axes: Axes, dtype: torch.dtype, period: int = 1) -> dict[str, int]:
    """The size of a tile, as the options of a launch."""
    rows, columns, warps = tuning.GATHER[axes.layout]
    narrowed = fitted(columns, blocks(axes.inner, period))
    # Across few columns a thread takes more cells, but each needs registers for its rows.
    rows *= columns // narrowed if axes.layout == "wide" else min(4, columns // narrowed)
    rows = rows * 4 // accumulator(dtype).itemsize
    return {"ROWS": rows, "COLUMNS": narrowed, "EVEN": axes.even, "num_warps": warps}


def to_cells(out: Tensor, function: Any, option: Any, *inputs: Any, spaced: bool = True) -> Tensor:
    """Fill `out`, a contiguous cell tensor, with `function(tile, *inputs, option)`.

    Unless `spaced`, a tile's columns are always consecutive.
    """
    axes, count = tiles.axes_of(out), out.shape[1]
    unit = SECTOR // out.itemsize
    period = unit // gcd(unit, count)
    if not (axes.swapped and spaced) or period == 1 or axes.inner < 2 * period:
        unit = period = 1
    shape = tile_for(axes, out.dtype, period)
    across = blocks(axes.inner, period * shape["COLUMNS"]) * period
    groups = blocks(count + unit - 1, shape["ROWS"])
    along = ALONG if axes.swapped and groups >= 4 * ALONG else 1
    groups = blocks(groups, along) * along
    arguments = axes.view(out), axes.arguments(inputs, option), count, groups, axes.inner
    shape |= {"FUNCTION": function, "PERIOD": period, "ALONG": along, "UNIT": unit}
    launch(to_cells_kernel, axes.outer * groups * across, out, *arguments, **shape)
    return out
