"""What the kernels share: how a (rows, columns) tile finds its elements, and the launch."""

from collections.abc import Iterable
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import unexpanded
from wirelap.projection.plan import Plan

# For the reader: Triton gives these annotations no meaning.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Strides: TypeAlias = tl.tuple
Tuple: TypeAlias = tl.tuple

WIDE = 16  # the fewest columns for which a warp is laid along them
_CONSTANTS = [tl.constexpr(n) for n in range(9)]


class View(NamedTuple):
    """A tensor and its strides. A kernel must not assign one, which would unfix its constants."""

    data: Any
    outer: Any
    row: Any
    inner: Any
    # How many elements a thread may load at once, since Triton itself sees only multiples of 16.
    # 0 says that all the columns are the same memory.
    align: Any


class Axes(NamedTuple):
    """Of `before` and `after`, the one along which tiles extend (inner), and the other (outer)."""

    swapped: bool
    outer: int
    inner: int
    layout: str

    @property
    def even(self) -> int:
        """A power of two that divides `inner`."""
        return gcd(8, self.inner)

    def views(self, items: Iterable[Any]) -> tuple[Any, ...]:
        """The items, with each tensor as a view."""
        return tuple([self.view(x) if isinstance(x, Tensor) else x for x in items])

    def arguments(self, items: Iterable[Any], option: Any) -> tuple[Any, ...]:
        """Views and then a constant, without which Triton 3.6 mistypes the views after a None."""
        return *self.views(items), tl.constexpr(option)

    def view(self, tensor: Tensor) -> View:
        before, row, after = tensor.stride()
        outer, inner = (after, before) if self.swapped else (before, after)
        # An axis of length 1 gets a stride that spares Triton a specialisation.
        outer, inner = outer * (self.outer > 1), inner if self.inner > 1 else 16
        align = gcd(8, self.inner, outer, row) if inner == 1 else min(inner, 1)
        data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        return View(data, outer, row, inner, _CONSTANTS[align])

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


def turned(cells: Tensor) -> Tensor:
    """Swap `before` and `after`, in memory too. An axis of stride 0 stays one."""
    return unexpanded(cells).transpose(0, 2).contiguous().expand(cells.shape[::-1])


def fitted(columns: int, inner: int) -> int:
    """Narrow a tile to the least power of two that covers `inner`."""
    return min(columns, 1 << (inner - 1).bit_length())


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def launch(kernel: Any, programs: int, like: Tensor, *args: Any, **constants: Any) -> None:
    """Run on `like`'s device, in its current stream."""
    with torch.cuda.device(like.get_device()):
        kernel[(programs,)](*args, **constants, enable_fp_fusion=True)


@triton.jit
def columns_from(first: Scalar, steps: Block, inner: Scalar, EVEN: tl.constexpr) -> Tuple:
    """Columns, and which of them exist. EVEN divides `inner`."""
    left = tl.minimum(inner // EVEN * EVEN - first, 1 << 30).to(tl.int32)
    return first + steps, steps < left


@triton.jit
def tile_of(outer: Scalar, rows: Block, real: Block, columns: Tuple) -> Tuple:
    """Some rows, of which not all need be real, and some columns."""
    return outer, rows, real, columns[0], columns[1]


def index_of(plan: Plan) -> tuple[Any, ...]:
    return plan.index, plan.cells, tl.constexpr(plan.planes)


@triton.jit
def rows_of(index: Tuple, plane: Block, tile: Tuple) -> Tuple:
    """From a tile of cells to their rows in a frame. Padding reads row 0."""
    outer, cells, real, columns, exists = tile
    rows = tl.load(index[0] + plane * index[1] + cells, real, other=0)
    return outer, rows, real | True, columns, exists


@triton.jit
def _located(view: Tuple, tile: Tuple) -> Tuple:
    """A tile's 64-bit addresses, and which of them exist.

    Where it sees no contiguous axis, Triton spreads a warp along the first: so rows come first.
    """
    outer, rows, real, columns, exists = tile
    ALIGN: tl.constexpr = view.align + (view.align == 0)
    at = view.data + outer.to(tl.int64) * (view.outer // ALIGN * ALIGN)
    live = real[:, None]
    if view.align != 0:
        at, live = at + columns.to(tl.int64)[None, :] * view.inner, live & exists[None, :]
    return at + (rows.to(tl.int64) * (view.row // ALIGN * ALIGN))[:, None], live


@triton.jit
def load(view: Tuple, tile: Tuple, OTHER: tl.constexpr = 0) -> Block:
    at, live = _located(view, tile)
    return widened(tl.load(at, live, other=OTHER))


@triton.jit
def store(view: Tuple, tile: Tuple, x: Block) -> None:
    at, live = _located(view, tile)
    tl.store(at, x, live)


@triton.jit
def masked(x: Block, mask: Tuple, tile: Tuple, OTHER: tl.constexpr) -> Block:
    if mask is not None:
        x = tl.where(load(mask, tile) != 0, x, OTHER)
    return x


@triton.jit
def weighted(x: Block, weights: Tuple, plane: Block, tile: Tuple) -> Block:
    """`weights` is a (K, N) tensor and its strides, or None. `tile` holds cells."""
    if weights is not None:
        at = tl.cast(plane, tl.int64) * weights[1] + tile[1].to(tl.int64) * weights[2]
        x *= tl.load(weights[0] + at, tile[2], other=1)[:, None]
    return x


def with_strides(weights: Tensor | None) -> tuple[Any, ...] | None:
    return None if weights is None else (weights, *weights.stride())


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
