"""The loop of every primitive that writes cells: each tile is a function of what it reads.

A program takes consecutive cells, whose rows mostly repeat and so stay in L1.
"""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.tiles import (
    Axes,
    Scalar,
    Tuple,
    axes_of,
    blocks,
    columns_from,
    fitted,
    launch,
    store,
    tile_of,
)

SECTOR = 32  # bytes; to write part of one costs as much as to read it too
BAND = 16  # groups of cells that run before the next columns, where cells lie side by side


@triton.jit(do_not_specialize=["groups"])
def map_kernel(
    out: Tuple,
    inputs: Tuple,
    count: Scalar,
    groups: Scalar,
    inner: Scalar,
    FUNCTION: tl.constexpr,
    PERIOD: tl.constexpr,
    BAND: tl.constexpr,
    UNIT: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Columns vary fastest, so that the programs running at one time touch neighbouring memory.

    Where cells lie side by side, every PERIOD-th column starts at the same place in a sector of
    UNIT elements. A tile takes such columns, and moves its cells back to the sector's start.
    """
    program = tl.program_id(0)
    tiles = (inner + PERIOD * COLUMNS - 1) // (PERIOD * COLUMNS) * PERIOD
    place, rest = program // BAND % tiles, program // BAND // tiles * BAND + program % BAND
    first = (place // PERIOD).to(tl.int64) * (PERIOD * COLUMNS) + place % PERIOD
    cells = rest % groups * ROWS + tl.arange(0, ROWS)
    if UNIT > 1:
        cells -= (first * count % UNIT).to(tl.int32)
    columns = columns_from(first, PERIOD * tl.arange(0, COLUMNS), inner, EVEN)
    tile = tile_of(rest // groups, cells, cells.to(tl.uint32) < count, columns)
    store(out, tile, FUNCTION(tile, *inputs))


def tile_for(axes: Axes, dtype: torch.dtype, period: int = 1) -> dict[str, int]:
    rows, columns, warps = tuning.GATHER[axes.layout]
    narrowed = fitted(columns, blocks(axes.inner, period))
    # Across few columns a thread takes more cells, but each needs registers for its rows.
    rows *= columns // narrowed if axes.layout == "wide" else min(4, columns // narrowed)
    rows = rows * 4 // accumulator(dtype).itemsize
    return {"ROWS": rows, "COLUMNS": narrowed, "EVEN": axes.even, "num_warps": warps}


def mapped(out: Tensor, function: Any, option: Any, *inputs: Any, spaced: bool = True) -> Tensor:
    """Fill contiguous cells with `function(tile, *inputs, option)`.

    Unless `spaced`, a tile's columns are always consecutive.
    """
    axes, count = axes_of(out), out.shape[1]
    unit = SECTOR // out.itemsize
    period = unit // gcd(unit, count)
    if not (axes.swapped and spaced) or period == 1 or axes.inner < 2 * period:
        unit = period = 1
    shape = tile_for(axes, out.dtype, period)
    tiles = blocks(axes.inner, period * shape["COLUMNS"]) * period
    groups = blocks(count + unit - 1, shape["ROWS"])
    band = BAND if axes.swapped and groups >= 4 * BAND else 1
    groups = blocks(groups, band) * band
    launch(
        map_kernel,
        axes.outer * groups * tiles,
        out,
        axes.view(out),
        axes.arguments(inputs, option),
        count,
        groups,
        axes.inner,
        FUNCTION=function,
        PERIOD=period,
        BAND=band,
        UNIT=unit,
        **shape,
    )
    return out
