"""The passes of a softmax and of its gradients, each one stream over the cells of one plane."""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends import peaks
from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import load, on_stack, store
from wirelap.projection.backends.cpu.cells.blocks import (
    BUFFER,
    Block,
    Rows,
    Stream,
    look_up,
    read,
    row_of,
    wanted,
    write,
)
from wirelap.projection.backends.cpu.cells.scatter import scatter
from wirelap.projection.backends.cpu.cells.sweep import sweep
from wirelap.projection.backends.cpu.cells.tasks import shared_out
from wirelap.projection.backends.cpu.cells.totals import (
    accumulate,
    hold,
    in_runs,
    merged,
    opened,
)
from wirelap.projection.backends.cpu.memory import NUMPY, Array, aligned, fresh
from wirelap.projection.backends.cpu.simd import Lanes, exp, masked, width, zeros_of
from wirelap.projection.plan import Plan


@helper
def _exponentiate_ahead(ready: Array, block: Block, peak: Rows, logits: Stream, few: Lanes) -> None:
    """A few columns do not fill a register, so take the exponentials of many cells at once."""
    for i in range(block.length):
        store(ready, i * width(few), read(logits, i, few) - look_up(peak, row_of(block, 0, i), few))
    for i in range(0, block.length * width(few), 16):
        store(ready, i, exp(load(ready, i, 16)))


def _exponentiate(lanes: int, sums: bool, terms: int, real: Any) -> Any:
    """Either sum e^z and perhaps z e^z, or write e^z times a scale and perhaps a slope in z."""

    def body(
        block: Block,
        rows: Rows,
        logits: Stream,
        _y: None,
        mask: Stream,
        out: Stream,
        totals: Array,
        second: Array,
        runs: bool,
    ) -> None:
        zero, ready = zeros_of(real, lanes), on_stack(real, BUFFER)
        if lanes < 8:
            _exponentiate_ahead(ready, block, rows, logits, zero)
        if sums:
            held = opened(totals, block, zero)
            if terms == 2:
                held_second = opened(second, block, zero)
        for i in range(block.length):
            row = row_of(block, 0, i)
            z = read(logits, i, zero) - look_up(rows, row, zero)
            e = masked(
                wanted(mask, i, zero), load(ready, i * lanes, lanes) if lanes < 8 else exp(z)
            )
            if sums:
                held = hold(totals, block, runs, held, row, e)
                if terms == 2:
                    term = masked(e != zero, e * z)
                    held_second = hold(second, block, runs, held_second, row, term)
            else:
                scale = look_up(rows, block.size + row, zero)
                if terms == 2:
                    scale = scale + z * look_up(rows, 2 * block.size + row, zero)
                write(out, i, masked(e != zero, e * scale))
        if sums:
            accumulate(totals, block, held[0], held[1])
            if terms == 2:
                accumulate(second, block, held_second[0], held_second[1])

    return body


def moments(plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    peak = peaks(scatter, plan, logits, mask)
    shares, real = shared_out(plan, logits), NUMPY[peak.dtype]
    totals = [aligned(shares.totals, real) for _ in range(1 + both)]
    options, rest = (True, len(totals), real), (totals[0], totals[-1], plan.derived(in_runs))
    sweep(_exponentiate, options, plan, shares, rest, frame=peak, x=logits, mask=mask)
    return [peak, *(merged(logits, plan.size, shares, total)[0] for total in totals)]


def exponentials(
    plan: Plan,
    logits: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or frames.dtype
    out, array, shape = fresh((logits.shape[0], plan.cells, logits.shape[2]), dtype)
    options = False, frames.shape[1] // plan.size - 1, NUMPY[frames.dtype]
    operands: dict[str, Any] = {"frame": frames, "x": logits, "mask": mask, "out": (array, shape)}
    sweep(_exponentiate, options, plan, shared_out(plan, logits), (None, None, None), **operands)
    return out


def _expectation(lanes: int, real: Any) -> Any:
    def body(
        block: Block,
        _rows: None,
        softmax: Stream,
        grad: Stream,
        _mask: None,
        _out: None,
        totals: Array,
        runs: bool,
    ) -> None:
        zero = zeros_of(real, lanes)
        held = opened(totals, block, zero)
        for i in range(block.length):
            p = read(softmax, i, zero)
            term = masked(p != zero, p * read(grad, i, zero))
            held = hold(totals, block, runs, held, row_of(block, 0, i), term)
        accumulate(totals, block, held[0], held[1])

    return body


def _deviation(lanes: int, real: Any) -> Any:
    def body(
        block: Block, means: Rows, softmax: Stream, grad: Stream, _mask: None, out: Stream
    ) -> None:
        zero = zeros_of(real, lanes)
        for i in range(block.length):
            p, mean = read(softmax, i, zero), look_up(means, row_of(block, 0, i), zero)
            write(out, i, masked(p != zero, p * (read(grad, i, zero) - mean)))

    return body


def softmax_gradient(plan: Plan, p: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`p * (grad - each row's sum of p * grad)`, leaving out the cells where p is 0."""
    shares, real = shared_out(plan, p), NUMPY[p.dtype]
    totals = aligned(shares.totals, real)
    sweep(_expectation, (real,), plan, shares, (totals, plan.derived(in_runs)), x=p, y=grad)
    means = merged(p, plan.size, shares, totals)[0]
    out, array, shape = fresh((p.shape[0], plan.cells, p.shape[2]), dtype)
    sweep(_deviation, (real,), plan, shares, frame=means, x=p, y=grad, out=(array, shape))
    return out
