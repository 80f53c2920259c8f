"""The draws of a fused dropout, as `Backend.random_bits` defines them."""

import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import steps
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, launch

COLUMNS = 1024  # of one program
STRIDE, FIRST, SECOND = map(tl.constexpr, (steps.STRIDE, steps.FIRST, steps.SECOND))


@triton.jit
def _split(key: Block, counter: Block) -> Block:
    z = key + counter.to(tl.uint64) * STRIDE
    z = (z ^ (z >> 30)) * FIRST
    return (z ^ (z >> 27)) * SECOND


@triton.jit(do_not_specialize=["width", "start", "first", "count", "below"])
def random_bits_kernel(
    out: Pointer,
    seed: Pointer,
    width: Scalar,
    start: Scalar,
    first: Scalar,
    count: Scalar,
    below: Scalar,
    COLUMNS: tl.constexpr,
) -> None:
    program, each = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    row, at = program // each, program % each * COLUMNS + tl.arange(0, COLUMNS)
    key, word = _split(tl.load(seed).to(tl.uint64), row), tl.zeros((COLUMNS,), tl.int32)
    while count > 0:
        count -= 1
        value = _split(_split(key, first + count), start + at)
        word = 2 * word + ((value >> 32).to(tl.int64) < below).to(tl.int32)
    tl.store(out + row * width + at, word.to(out.dtype.element_ty), at < width)


def random_bits(out: Tensor, seed: Tensor, start: int, first: int, count: int, below: int) -> None:
    rows, width = out.shape
    programs = rows * blocks(width, COLUMNS)
    launch(random_bits_kernel, programs, out, out, seed, width, start, first, count, below, COLUMNS)
