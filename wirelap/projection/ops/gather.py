"""A gather that combines each cell's planes in one pass, for `PersistentIndex.gather`.

A sum or mean is linear. A product, amin or amax needs the derivative that is written here.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wirelap.projection import operators
from wirelap.projection.ops import linear
from wirelap.projection.plan import Entries, entries_of

COMBINES = ("sum", "mean", "prod", "amin", "amax")
# The most planes for a GPU's `combine_gradient`, which reads a cell's K entries K times.
FEW = 8


def planes_of(weights: Tensor | None, start: int, stop: int) -> Tensor | None:
    return None if weights is None else weights[start:stop]


def _product_rule(
    entries: Entries, frame: Tensor, weights: Tensor | None, grad: Tensor
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each plane, the gradient of its entries: `grad` times all the others."""
    for k in range(entries.planes):
        share = grad
        for start, stop in ((0, k), (k + 1, entries.planes)):
            if start < stop:
                others, their = entries.of_planes(start, stop), planes_of(weights, start, stop)
                share = share * combined(others, frame, their, "prod", frame.dtype)
        yield share, None


def _winner_rule(
    entries: Entries, frame: Tensor, weights: Tensor | None, grad: Tensor, combine: str
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each plane, `grad` and the mask of the cells that it is the first to win."""
    frame, weights = frame.detach(), None if weights is None else weights.detach()
    best = operators.gather(entries, frame, weights, None, combine, frame.dtype)
    unclaimed = torch.ones_like(best, dtype=torch.bool)
    for k in range(entries.planes):
        entry = linear.gather(entries.of_plane(k), frame, planes_of(weights, k, k + 1))
        wins = ((entry == best) | entry.isnan()) & unclaimed
        unclaimed = unclaimed ^ wins
        yield grad, wins


class _Combine(linear.Function):
    """Saves only the frame: backward gathers again whatever it needs."""

    @staticmethod
    def forward(
        index: Tensor,
        span: linear.Span,
        frame: Tensor,
        weights: Tensor | None,
        combine: str,
        dtype: torch.dtype,
    ) -> Tensor:
        return operators.gather(entries_of(index, span), frame, weights, None, combine, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, frame, weights, ctx.combine, _ = inputs
        ctx.save_for_backward(index, frame, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> linear.Gradients:
        index, frame, weights = ctx.saved_tensors
        entries = entries_of(index, ctx.span)
        kernel = operators.shortcuts(entries, grad, frame).combine_gradient
        if kernel is not None and weights is None and (frame.is_cpu or entries.planes <= FEW):
            return None, None, kernel(entries.plan, frame, grad, ctx.combine), None, None, None
        if ctx.combine == "prod":
            shares = _product_rule(entries, frame, weights, grad)
        else:
            shares = _winner_rule(entries, frame, weights, grad, ctx.combine)
        to_frame, to_weights = torch.zeros_like(frame), []
        for k, (share, mask) in enumerate(shares):
            plane = entries.of_plane(k)
            to_frame = to_frame + linear.scatter(plane, share, planes_of(weights, k, k + 1), mask)
            if ctx.needs_input_grad[3]:
                to_weights.append(linear.dot(plane, frame, share, mask))
        return None, None, to_frame, torch.cat(to_weights) if to_weights else None, None, None


def combined(
    entries: Entries, frame: Tensor, weights: Tensor | None, combine: str, dtype: torch.dtype
) -> Tensor:
    """Combine each cell's weighted entries: (before, size, after) to (before, N, after)."""
    if combine in ("sum", "mean") or entries.planes == 1:
        scaled = frame / entries.planes if combine == "mean" and entries.planes > 1 else frame
        return linear.gather(entries, scaled, weights, None, dtype)
    if linear.differentiated(entries, frame, weights):
        return linear.apply(_Combine, entries, frame, weights, combine, dtype)
    return operators.gather(entries, frame, weights, None, combine, dtype)
