"""Softmax and entropy over the cells of each row of one plane."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wirelap.projection import operators
from wirelap.projection.arguments import cast
from wirelap.projection.backends import accumulator
from wirelap.projection.ops import linear
from wirelap.projection.plan import Entries


def _moments(entries: Entries, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    """Each row's greatest logit and then its moments, of which the first is at least 1."""
    peak, total, *weighted = operators.moments(entries, logits, mask, both)
    return [peak, total.clamp_min(1), *weighted]


def _softmax(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    peak, total = _moments(entries, logits, mask, both=False)
    frames = torch.cat([peak, total.reciprocal()], 1)
    kernel = operators.shortcut("scaled_exponentials", entries, logits, mask)
    if kernel is not None:
        return kernel(logits, frames, mask, dtype)
    # Compiled by torch 2.11, a Function that ends in a needless `to` loses its gradient.
    return cast(operators.exponentials(entries, logits, frames, mask), dtype)


def _entropy(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    _, total, weighted = _moments(entries, logits, mask, both=True)
    return total.log() - weighted / total


class _Softmax(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(index: Tensor, span: Sequence[int], logits: Tensor, mask: Tensor | None) -> Tensor:
        return _softmax(linear.rebuilt(index, span), logits, mask, accumulator(logits.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, logits, _ = inputs
        ctx.dtype = logits.dtype
        ctx.save_for_backward(index, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> linear.Gradients:
        index, p = ctx.saved_tensors
        entries = linear.rebuilt(index, ctx.span)
        kernel = operators.shortcut("softmax_gradient", entries, p, grad)
        if kernel is not None:
            return None, None, kernel(p, grad, ctx.dtype), None
        live = p != 0
        # An entry left out must not spread the infinite gradient that log(0) sends back to it.
        weighted = torch.where(live, grad, 0) * p
        mean = linear.gather(entries, linear.scatter(entries, weighted), None, live)
        return None, None, torch.addcmul(weighted, p, mean, value=-1), None


class _Entropy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(index: Tensor, span: Sequence[int], logits: Tensor, mask: Tensor | None) -> Tensor:
        return _entropy(linear.rebuilt(index, span), logits, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, logits, mask = inputs
        ctx.save_for_backward(index, logits, mask, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> linear.Gradients:
        index, logits, mask, nats = ctx.saved_tensors
        entries = linear.rebuilt(index, ctx.span)
        kernel = operators.shortcut("scaled_exponentials", entries, logits, mask, grad)
        if kernel is not None:
            # The gradient is -grad p (log p + nats), with log p = z - log total.
            peak, total = _moments(entries, logits, mask, both=False)
            slope = -grad / total
            frames = torch.cat([peak, slope * (nats - total.log()), slope], 1)
            return None, None, kernel(logits, frames, mask, logits.dtype), None
        p = softmax(entries, logits, mask, nats.dtype)
        live = p != 0
        excess = torch.where(live, p, 1).log() + linear.gather(entries, nats, None, live)
        return None, None, p * excess * linear.gather(entries, -grad, None, live), None


def softmax(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(before, N, after)."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Softmax, entries, logits, mask).to(dtype)
    return _softmax(entries, logits, mask, dtype)


def entropy(entries: Entries, logits: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(before, size, after), in nats."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Entropy, entries, logits, mask).to(dtype)
    return _entropy(entries, logits, mask).to(dtype)
