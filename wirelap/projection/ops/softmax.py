"""Softmax and entropy over the cells of each row of one plane, for `Projector`.

With z a logit less its row's greatest, the primitive `moments` gives each row's S = sum of e^z and
W = sum of z e^z. Then p = e^z / S, and the entropy is log S - W / S, for which p is never stored.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection import operators
from wirelap.projection.backends import accumulator
from wirelap.projection.ops import linear
from wirelap.projection.plan import Entries, entries_of


def _moments(entries: Entries, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    """Each row's greatest logit, S and perhaps W. An empty row's S is 1, so that it may divide."""
    peak, total, *weighted = operators.moments(entries, logits, mask, both)
    # S is often exactly 1, and torch 2.14's own derivative of a clamp is 0 at the bound.
    total = total.masked_fill(total < 1, 1) if entries.portable else total.clamp_min(1)
    return [peak, total, *weighted]


def _softmax(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    peak, total = _moments(entries, logits, mask, both=False)
    frames = torch.cat([peak, total.reciprocal()], 1)
    return operators.exponentials(entries, logits, frames, mask, dtype)


def _entropy(entries: Entries, logits: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """The entropy; then each row's greatest logit and S, which save backward two passes."""
    peak, total, weighted = _moments(entries, logits, mask, both=True)
    return total.log() - weighted / total, peak, total


class _Softmax(linear.Function):
    @staticmethod
    def forward(index: Tensor, span: linear.Span, logits: Tensor, mask: Tensor | None) -> Tensor:
        return _softmax(entries_of(index, span), logits, mask, accumulator(logits.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, logits, _ = inputs
        ctx.dtype = logits.dtype
        ctx.save_for_backward(index, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> linear.Gradients:
        index, p = ctx.saved_tensors
        entries = entries_of(index, ctx.span)
        if kernel := operators.shortcuts(entries, p, grad).softmax_gradient:
            return None, None, kernel(entries.plan, p, grad, ctx.dtype), None
        live = p != 0
        # An entry left out must not spread the infinite gradient that log(0) sends back to it.
        weighted = torch.where(live, grad, 0) * p
        mean = linear.gather(entries, linear.scatter(entries, weighted), None, live)
        return None, None, torch.addcmul(weighted, p, mean, value=-1), None


class _Entropy(linear.Function):
    @staticmethod
    def forward(index: Tensor, span: linear.Span, logits: Tensor, mask: Tensor | None) -> Any:
        return _entropy(entries_of(index, span), logits, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        index, ctx.span, logits, mask = inputs
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(index, logits, mask, *output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> linear.Gradients:
        index, logits, mask, nats, peak, total = ctx.saved_tensors
        entries = entries_of(index, ctx.span)
        if not linear.differentiated(entries, logits, grad):
            # The gradient is -grad p (log p + nats), with log p = z - log total.
            slope = -grad / total
            frames = torch.cat([peak, slope * (nats - total.log()), slope], 1)
            to_logits = operators.exponentials(entries, logits, frames, mask, logits.dtype)
            return None, None, to_logits, None
        # The same from differentiable parts, for a second derivative or a transform.
        p = softmax(entries, logits, mask, nats.dtype)
        live = p != 0
        excess = torch.where(live, p, 1).log() + linear.gather(entries, nats, None, live)
        return None, None, p * excess * linear.gather(entries, -grad, None, live), None


def softmax(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each cell's share of its row, (before, N, after)."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Softmax, entries, logits, mask).to(dtype)
    return _softmax(entries, logits, mask, dtype)


def entropy(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each row's entropy in nats, (before, size, after)."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Entropy, entries, logits, mask)[0].to(dtype)
    return _entropy(entries, logits, mask)[0].to(dtype)
