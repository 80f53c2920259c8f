"""The passes of a softmax over each row's cells in one plane, of entropy, and of their gradients.

Each is one sweep. z is a cell's logit less the peak, the greatest logit of its row, so that e^z
cannot overflow. A cell whose e^z is 0 adds exactly 0, even where its z or its gradient is infinite.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends import peaks
from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.cells import blocks
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, Block, Operands, look_up, row_of
from wirelap.projection.backends.cpu.cells.scatter import scatter
from wirelap.projection.backends.cpu.cells.sweep import to_cells
from wirelap.projection.backends.cpu.cells.totals import add, opened, release, to_rows
from wirelap.projection.backends.cpu.loads import load, on_stack, store
from wirelap.projection.backends.cpu.memory import NUMPY, Array
from wirelap.projection.backends.cpu.simd import Lanes, exp, lanes_of, masked, zeros_of
from wirelap.projection.plan import Plan


@helper
def _z(block: Block, io: Operands, i: int, zero: Lanes) -> Lanes:
    return blocks.read(io.x, i, zero) - look_up(io.frame, row_of(block, 0, i), zero)


@helper
def _exponentiate_ahead(ready: Array, block: Block, io: Operands, zero: Lanes) -> None:
    """A few columns do not fill a register, so take the exponentials of many cells at once."""
    for i in range(block.length):
        store(ready, i * lanes_of(zero), _z(block, io, i, zero))
    for i in range(0, block.length * lanes_of(zero), 16):
        store(ready, i, exp(load(ready, i, 16)))


def _moments(lanes: int, both: bool, real: Any) -> Any:
    """Sum e^z and, with `both`, z e^z."""

    def body(block: Block, io: Operands, *totals: Array) -> None:
        zero, ready = zeros_of(real, lanes), on_stack(real, BUFFER)
        if lanes < 8:
            _exponentiate_ahead(ready, block, io, zero)
        sums, weighted = totals[0], totals[-1]
        held, held_weighted = opened(sums, block, zero), opened(weighted, block, zero)
        for i in range(block.length):
            row, z = row_of(block, 0, i), _z(block, io, i, zero)
            e = load(ready, i * lanes, lanes) if lanes < 8 else exp(z)
            e = masked(blocks.wanted(io.mask, i, zero), e)
            held = add(sums, block, held, 0, row, e)
            if both:
                term = masked(e != zero, e * z)
                held_weighted = add(weighted, block, held_weighted, 0, row, term)
        release(sums, block, held)
        release(weighted, block, held_weighted)

    return body


def moments(plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    peak = peaks(scatter, plan, logits, mask)
    io = Operands(peak, logits, mask=mask)
    return [peak, *to_rows(_moments, (both, NUMPY[peak.dtype]), plan, io, 1 + both)]


def _exponentials(lanes: int, sloped: bool, real: Any) -> Any:
    """Write e^z (scale + slope z). The frame stacks the peak, the scale and perhaps the slope."""

    def body(block: Block, io: Operands) -> None:
        zero, ready = zeros_of(real, lanes), on_stack(real, BUFFER)
        if lanes < 8:
            _exponentiate_ahead(ready, block, io, zero)
        for i in range(block.length):
            row, z = row_of(block, 0, i), _z(block, io, i, zero)
            e = load(ready, i * lanes, lanes) if lanes < 8 else exp(z)
            e = masked(blocks.wanted(io.mask, i, zero), e)
            scale = look_up(io.frame, block.size + row, zero)
            if sloped:
                scale = scale + z * look_up(io.frame, 2 * block.size + row, zero)
            blocks.write(io.out, i, masked(e != zero, e * scale))

    return body


def exponentials(
    plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None, dtype: Any = None
) -> Tensor:
    options = frames.shape[1] == 3 * plan.size, NUMPY[frames.dtype]
    io = Operands(frames, logits, mask=mask)
    return to_cells(_exponentials, options, plan, dtype or frames.dtype, io)


def _expectation(lanes: int, real: Any) -> Any:
    """Sum p * grad, which are `x` and `y`."""

    def body(block: Block, io: Operands, totals: Array) -> None:
        zero = zeros_of(real, lanes)
        held = opened(totals, block, zero)
        for i in range(block.length):
            p = blocks.read(io.x, i, zero)
            term = masked(p != zero, p * blocks.read(io.y, i, zero))
            held = add(totals, block, held, 0, row_of(block, 0, i), term)
        release(totals, block, held)

    return body


def _deviation(lanes: int, real: Any) -> Any:
    """Write p * (grad - that sum), which is the frame."""

    def body(block: Block, io: Operands) -> None:
        zero = zeros_of(real, lanes)
        for i in range(block.length):
            p, mean = blocks.read(io.x, i, zero), look_up(io.frame, row_of(block, 0, i), zero)
            blocks.write(io.out, i, masked(p != zero, p * (blocks.read(io.y, i, zero) - mean)))

    return body


def softmax_gradient(plan: Plan, p: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`p * (grad - each row's sum of p * grad)`, leaving out the cells where p is 0."""
    (means,) = to_rows(_expectation, (NUMPY[p.dtype],), plan, Operands(None, p, grad))
    return to_cells(_deviation, (NUMPY[p.dtype],), plan, dtype, Operands(means, p, grad))
