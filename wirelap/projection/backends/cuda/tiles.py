"""What the kernels share: how a (rows, columns) tile finds its elements, and the launch."""

from math import gcd
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# For the reader: Triton gives these annotations no meaning.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Strides: TypeAlias = tl.tuple


class Axes(NamedTuple):
    """Of `before` and `after`, the one along which tiles extend (inner), and the other (outer)."""

    swapped: bool
    outer: int
    inner: int
    layout: str

    def strides(self, tensor: Tensor | None) -> tuple[int, ...]:
        """(outer, row, inner); 0 for an axis of length 1, to spare Triton a specialisation."""
        if tensor is None:
            return 0, 0, 0
        steps = [
            0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        return tuple(steps[::-1] if self.swapped else steps)

    def alignment(self, *tensors: Tensor | None) -> int:
        """How many elements a thread may load at once; Triton itself sees only multiples of 16."""
        return gcd(8, self.inner, *(step for t in tensors for step in self.strides(t)[:2]))


def axes_of(cells: Tensor) -> Axes:
    before, _, after = cells.shape
    if after == 1:
        return Axes(True, 1, before, "narrow")
    wide = after >= 16 and cells.stride(2) <= 1
    return Axes(False, before, after, "wide" if wide else "narrow")


def fitted(columns: int, inner: int) -> int:
    """Narrow a tile to the least power of two that covers `inner`."""
    return min(columns, 1 << (inner - 1).bit_length())


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run on the first argument's device, in its current stream."""
    with torch.cuda.device(args[0].get_device()):
        kernel[(programs,)](*args, **constants)


def as_bytes(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.view(torch.uint8)


@triton.jit
def locate(inner: Scalar, groups: Scalar, COLUMNS: tl.constexpr, ALIGN: tl.constexpr) -> Any:
    """This program's outer index, group of rows and columns, and which columns exist.

    Columns vary fastest, so that the programs running at one time read neighbouring memory.
    """
    program = tl.program_id(0)
    tiles = (inner + COLUMNS - 1) // COLUMNS
    columns = (program % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    rest = program // tiles
    exists = (columns < inner // ALIGN * ALIGN)[None, :]
    return (rest // groups).to(tl.int64), (rest % groups).to(tl.int64), columns, exists


@triton.jit
def offsets(
    strides: Strides, outer: Scalar, rows: Block, columns: Block, ALIGN: tl.constexpr
) -> Block:
    """The 64-bit offsets of a (rows, columns) tile.

    Where it sees no contiguous axis, Triton spreads a warp along the first: so rows come first.
    """
    base = outer * (strides[0] // ALIGN * ALIGN) + columns * strides[2]
    return base[None, :] + (rows.to(tl.int64) * (strides[1] // ALIGN * ALIGN))[:, None]


@triton.jit
def widened(x: Block) -> Block:
    if x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
    return x
