"""Going through the blocks of cells with no autograd graph, and through them again in backward.

Forward merges each block's result into one frame, and keeps nothing of the block. The whole call
is then one node of the caller's graph. Its backward gathers each block again, and differentiates
a `StandIn` for `fn`: its recorded operators, or its fused kernel. `fn` itself is not called.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from wirelap.projection.arguments import Values
from wirelap.projection.backends import NEUTRAL, beats
from wirelap.projection.cellwise.blocks import compact_blocks, pieces_of
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.ops.scatter import Partial
from wirelap.projection.plan import plan_of

# The elements of one plane after which the heap is trimmed: if torch runs `fn`, and if it is fused.
TRIM, FUSED_TRIM = 2**22, 2**28

# From a job, the tally of its amax or amin, and its result's gradient: to the gradients of the
# frame, the features, the weights and each parameter.
Backward = Callable[[Job, Tensor | None, Tensor], list[Any]]


class StandIn(Protocol):
    """A function of the cells that can repeat, on any block, what it did there in forward."""

    # Each tensor that needs a gradient, besides the arguments, with a leaf that collects it.
    parameters: dict[Tensor, Tensor]

    def __call__(self, *arguments: Tensor) -> Values:
        """The results for the next block, with no graph."""

    def settle(self) -> None:
        """Told after each such call, when its arguments and results are gone."""

    def again(self, number: int, hollow: bool, *arguments: Tensor) -> Values:
        """That block's results with their graph. If `hollow`, their values are not needed."""


@cache
def _trimmer() -> Callable[[int], object]:
    """What hands the heap's free memory back to the system; only glibc has it, or needs it.

    Small objects that outlive a block lie between its large, freed tensors. glibc cannot fit the
    next block's aligned tensors into those holes, and the heap would grow by megabytes a block.
    """
    with suppress(OSError, AttributeError):
        return ctypes.CDLL("libc.so.6").malloc_trim
    return int


def _add_rows(frame: Tensor, rows: Tensor, part: Tensor) -> None:
    # The rows are distinct, so no atomic addition is needed.
    frame.index_copy_(1, rows, frame.index_select(1, rows) + part)


def _merge(total: Partial, rows: Tensor, part: Partial, number: int, reduce: str) -> None:
    """Take in block `number`. For amax and amin, the total's tally names the block that won."""
    if total.tally is None or part.tally is None:
        _add_rows(total.value, rows, part.value)
    elif reduce == "mean":
        _add_rows(total.value, rows, part.value)
        _add_rows(total.tally, rows, part.tally)
    else:
        old, owner = total.value.index_select(1, rows), total.tally.index_select(1, rows)
        wins = beats(part.value, old, reduce) | ((owner < 0) & (part.tally >= 0))
        total.value.index_copy_(1, rows, torch.where(wins, part.value, old))
        total.tally.index_copy_(1, rows, owner.masked_fill(wins, number))


def _blocks(job: Job, trim: int) -> Iterator[tuple[int, Tensor, Callable[..., Any]]]:
    """Each block's number, its rows, and `job.run` for it, which lacks only the tensors."""
    assert job.block is not None
    plans = plan_of(job.entries.rows, job.entries.span).derived(compact_blocks, job.block)
    period = max(1, trim // (job.block * job.per_cell))
    for number, (rows, plan) in enumerate(plans):
        if job.frame.is_cpu and number % period == period - 1:
            _trimmer()(0)
        yield number, rows, partial(job.run, entries=plan.entries, start=number * job.block)


def _forward(job: Job, fn: StandIn, trim: int) -> Outcome:
    assert job.block is not None
    pieces = pieces_of(job.features, job.weights, job.block)
    for number, rows, run in _blocks(job, trim):
        features, weights = next(pieces)
        frame = job.frame.index_select(1, rows)
        value, tally, example = run(fn, frame=frame, features=features, weights=weights)
        fn.settle()
        if number == 0:
            shape = value.shape[0], job.entries.size, value.shape[2]
            nobody = 0 if job.reduce == "mean" else -1
            total = Partial(
                value.new_full(shape, NEUTRAL[job.reduce]),
                None
                if tally is None
                else tally.new_full((len(tally), shape[1], tally.shape[2]), nobody),
            )
        _merge(total, rows, Partial(value, tally), number, job.reduce)
    return total, example


def _backward(fn: StandIn, trim: int, job: Job, owners: Tensor | None, grad: Tensor) -> list[Any]:
    assert job.block is not None
    inputs = job.frame, job.features, job.weights
    # A sum of many blocks would stall in 16 bits. Autograd rounds the total to the tensor's type.
    totals: list[Any] = [
        torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        if x is not None and x.requires_grad
        else None
        for x in (*inputs, *fn.parameters.values())
    ]
    wanted, sparse = [i for i, total in enumerate(totals) if total is not None], {}
    pieces, targets = (pieces_of(x[1], x[2], job.block) for x in (inputs, totals))
    for number, rows, run in _blocks(job, trim):
        own: list[Any] = [
            None if x is None else x.detach().requires_grad_(total is not None)
            for x, total in zip(
                [job.frame.index_select(1, rows), *next(pieces)], totals, strict=False
            )
        ]
        with torch.enable_grad():
            hollow = job.linear
            again = partial(fn.again, number, hollow)
            value, *_ = run(again, frame=own[0], features=own[1], weights=own[2], hollow=hollow)
        sums: list[Any] = [None, *next(targets), *totals[3:]]
        leaves = [*own, *fn.parameters.values()]
        if not value.requires_grad:
            continue
        share = grad.index_select(1, rows)
        if owners is not None:
            share.masked_fill_(owners.index_select(1, rows) != number, 0)
        found = torch.autograd.grad(value, [leaves[i] for i in wanted], share, allow_unused=True)
        for i, part in zip(wanted, found, strict=True):
            if part is not None and i == 0:
                _add_rows(totals[0], rows, part)
            elif part is not None:
                sums[i].add_(part)
                sparse[i] = part.sparse_dim()  # as an embedding may ask for
    return [x.to_sparse(sparse[i]) if sparse.get(i) else x for i, x in enumerate(totals)]


class _Attach(torch.autograd.Function):
    """Gives a finished result its place in the graph."""

    @staticmethod
    def forward(ctx: Any, job: Job, backward: Backward, total: Partial, *inputs: Any) -> Tensor:
        # Only autograd holds the tensors: it sees a change in place, and a checkpoint frees them.
        owners = total.tally if job.reduce in ("amax", "amin") else None
        saved = *inputs[:3], job.mask, owners
        ctx.save_for_backward(
            *(x if x is None or not x.is_inference() else x.clone() for x in saved)
        )
        ctx.backward_of, ctx.job = backward, _holding(job, [None] * 4)
        return total.value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("for second derivatives of cellwise, use torch.func")
        *tensors, owners = ctx.saved_tensors
        return None, None, None, *ctx.backward_of(_holding(ctx.job, tensors), owners, grad)


def _holding(job: Job, tensors: list[Any]) -> Job:
    frame, features, weights, mask = tensors
    return replace(job, frame=frame, features=features, weights=weights, mask=mask)


def attached(job: Job, fn: StandIn, total: Partial, backward: Backward) -> Partial:
    """A result that was made without gradients, as one node of the caller's graph."""
    if not torch.is_grad_enabled():
        return total
    inputs = job.frame, job.features, job.weights, *fn.parameters
    return Partial(_Attach.apply(replace(job, fn=fn), backward, total, *inputs), total.tally)


def run(job: Job, fn: StandIn, trim: int) -> Outcome:
    """Reduce all the cells, in blocks of `job.block`, with `fn` in place of `job.fn`."""
    with torch.no_grad():
        total, example = _forward(job, fn, trim)
    return attached(job, fn, total, partial(_backward, fn, trim)), example
