"""How the kernels of `cells/` find their numbers in memory, whatever a tensor's strides.

A program works on a *tile*: some cells (or rows of a frame) times some columns. Of a folded
tensor's `before` and `after`, a tile's columns run along one, the *inner* axis, and the other is
the *outer*. On the host, `axes_of` chooses which, and turns tensors into `View`s. In a kernel,
`load` and `store` take a view and a `Tile`.
"""

from collections.abc import Iterable
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import unexpanded
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar
from wirelap.projection.backends.cuda.replay import stands_in
from wirelap.projection.plan import Plan

WIDE = 16  # the fewest columns for which neighbouring threads take neighbouring columns


class Tile(NamedTuple):
    """Tiles have a fixed size, so those at a tensor's edge have rows and columns to spare."""

    outer: Scalar
    rows: Block  # of a frame, or cells
    real: Block  # which of them exist
    columns: Block
    real_columns: Block


class View(NamedTuple):
    """A tensor and its strides. A kernel must not assign one to a name: Triton would then turn its
    compile-time constants into variables."""

    data: Pointer
    outer: Any
    row: Any
    inner: Any
    # How many elements a thread may load at once, since Triton itself sees only multiples of 16.
    # 0 says that all the columns are the same memory.
    align: Any


class Index(NamedTuple):
    rows: Pointer  # (planes, cells)
    cells: Any
    planes: tl.constexpr


class Weights(NamedTuple):
    """A (K, N) tensor and its strides."""

    data: Pointer
    plane: Any
    cell: Any


class Axes(NamedTuple):
    """The lengths of a call's outer and inner axes, which all its tensors share."""

    swapped: bool  # whether `before` is the inner axis
    outer: int
    inner: int
    layout: str  # "wide" where many columns lie side by side in memory, else "narrow"

    @property
    def even(self) -> int:
        """A power of two that divides `inner`."""
        return gcd(8, self.inner)

    def views(self, items: Iterable[Any]) -> tuple[Any, ...]:
        """The items, with each tensor as a view."""
        return tuple(self.view(x) if isinstance(x, Tensor) or stands_in(x) else x for x in items)

    def arguments(self, items: Iterable[Any], option: Any) -> tuple[Any, ...]:
        """Views, and then a constant. Without one, Triton 3.6 mistypes the views after a None."""
        return *self.views(items), tl.constexpr(option)

    def view(self, tensor: Tensor) -> View:
        before, row, after = tensor.stride()
        outer, inner = (after, before) if self.swapped else (before, after)
        # The stride of an axis of length 1 is never used. A fixed one saves compiling for each.
        outer, inner = outer * (self.outer > 1), inner if self.inner > 1 else 16
        align = gcd(8, self.inner, outer, row) if inner == 1 else min(inner, 1)
        data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        return View(data, outer, row, inner, tl.constexpr(align))

    def new(self, like: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        """Room for (before, rows, after), with the inner axis contiguous."""
        out = like.new_empty((self.outer, rows, self.inner), dtype=dtype)
        return out.transpose(0, 2) if self.swapped else out


def axes_of(cells: Tensor) -> Axes:
    before, _, after = cells.shape
    if after == 1:
        return Axes(True, 1, before, "narrow")
    wide = after >= WIDE and cells.stride(2) <= 1
    return Axes(False, before, after, "wide" if wide else "narrow")


def transposed(cells: Tensor) -> Tensor:
    """Swap `before` and `after`, in memory too. An axis of stride 0 stays one."""
    return unexpanded(cells).transpose(0, 2).contiguous().expand(cells.shape[::-1])


def index_of(plan: Plan) -> Index:
    return Index(plan.index, plan.cells, tl.constexpr(plan.planes))


def weights_of(weights: Tensor | None) -> Weights | None:
    return None if weights is None else Weights(weights, *weights.stride())


@triton.jit
def columns_from(first: Scalar, steps: Block, inner: Scalar, EVEN: tl.constexpr) -> Any:
    """Columns, and which of them exist. EVEN divides `inner`."""
    left = tl.minimum(inner // EVEN * EVEN - first, 1 << 30).to(tl.int32)
    return first + steps, steps < left


@triton.jit
def rows_of(index: Index, plane: Block, tile: Tile) -> Tile:
    """From a tile of cells to their rows in a frame. A cell that does not exist gets row 0."""
    rows = tl.load(index.rows + plane * index.cells + tile.rows, tile.real, other=0)
    return Tile(tile.outer, rows, tile.real | True, tile.columns, tile.real_columns)


@triton.jit
def _located(view: View, tile: Tile) -> Any:
    """A tile's 64-bit addresses, and which of them exist.

    Rows are the first axis, since Triton spreads threads along that where none is contiguous.
    Strides are divided and multiplied by ALIGN to show the compiler that it divides them.
    """
    outer, rows, real, columns, real_columns = tile
    ALIGN: tl.constexpr = view.align + (view.align == 0)
    at = view.data + outer.to(tl.int64) * (view.outer // ALIGN * ALIGN)
    live = real[:, None]
    if view.align != 0:
        at, live = at + columns.to(tl.int64)[None, :] * view.inner, live & real_columns[None, :]
    return at + (rows.to(tl.int64) * (view.row // ALIGN * ALIGN))[:, None], live


@triton.jit
def load(view: View, tile: Tile, OTHER: tl.constexpr = 0) -> Block:
    """A tile's values, in at least 32 bits; OTHER where it has none."""
    at, live = _located(view, tile)
    return widened(tl.load(at, live, other=OTHER))


@triton.jit
def store(view: View, tile: Tile, x: Block) -> None:
    at, live = _located(view, tile)
    tl.store(at, x, live)


@triton.jit
def masked(x: Block, mask: View, tile: Tile, OTHER: tl.constexpr) -> Block:
    """`x`, with OTHER where a mask is False."""
    if mask is not None:
        x = tl.where(load(mask, tile) != 0, x, OTHER)
    return x


@triton.jit
def weighted(x: Block, weights: Weights, plane: Block, tile: Tile) -> Block:
    """`x` times the weights, if any, of a tile of cells."""
    if weights is not None:
        at = tl.cast(plane, tl.int64) * weights.plane + tile.rows.to(tl.int64) * weights.cell
        x *= tl.load(weights.data + at, tile.real, other=1)[:, None]
    return x


@triton.jit
def beats(new: Block, old: Block, REDUCE: tl.constexpr) -> Block:
    """Where `new` takes over from `old`: it is strictly better, or is the first NaN."""
    return (old == old) & ~(new <= old if REDUCE == "amax" else new >= old)


@triton.jit
def joined(old: Block, new: Block, HOW: tl.constexpr) -> Block:
    if HOW == "sum":
        out = old + new
    elif HOW == "prod":
        out = old * new
    elif HOW == "amax":
        out = tl.maximum(old, new, tl.PropagateNan.ALL)
    else:
        out = tl.minimum(old, new, tl.PropagateNan.ALL)
    return out


@triton.jit
def widened(x: Block) -> Block:
    if x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
    return x
