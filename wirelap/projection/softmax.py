"""Softmax and entropy over the cells of each row of one plane."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from wirelap.projection import linear, operators
from wirelap.projection.modes import plain
from wirelap.projection.plan import Entries


def _shifted(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    """A new tensor of the logits less their row's greatest; -inf where masked."""
    peak = operators.scatter(entries, logits.detach(), None, mask, "amax", 0.0, False)[0]
    shift = linear.gather(entries, -peak.masked_fill(peak == -inf, 0))
    # Fresh memory for a cell tensor costs more than the arithmetic, so work in place if we may.
    if plain([logits]):
        return shift.add_(logits) if mask is None else shift.add_(logits).masked_fill_(~mask, -inf)
    return shift + logits if mask is None else (shift + logits).masked_fill(~mask, -inf)


def _total(entries: Entries, exponentials: Tensor) -> Tensor:
    """Each row's sum, which its peak makes at least 1; or 1, for a row that is all masked."""
    total = linear.scatter(entries, exponentials)
    return total.masked_fill(total == 0, 1)


def _softmax(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    exponentials = _shifted(entries, logits, mask).exp_()
    return linear.gather(entries, 1 / _total(entries, exponentials), None, mask).mul_(exponentials)


def _entropy(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    shifted = _shifted(entries, logits, mask)
    exponentials = shifted.exp()
    total = _total(entries, exponentials)
    terms = shifted.clamp_min_(torch.finfo(shifted.dtype).min).mul_(exponentials)
    return total.log() - linear.scatter(entries, terms) / total


class _Softmax(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(index: Tensor, span: Sequence[int], logits: Tensor, mask: Tensor | None) -> Tensor:
        return _softmax(linear.rebuilt(index, span), logits, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, _, _ = inputs
        ctx.save_for_backward(index, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> linear.Gradients:
        index, p = ctx.saved_tensors
        entries, live = linear.rebuilt(index, ctx.span), p != 0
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
        p = softmax(entries, logits, mask)
        live = p != 0
        excess = torch.where(live, p, 1).log() + linear.gather(entries, nats, None, live)
        return None, None, p * excess * linear.gather(entries, -grad, None, live), None


def softmax(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    """(before, N, after), in float32 or float64."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Softmax, entries, logits, mask)
    return _softmax(entries, logits, mask)


def entropy(entries: Entries, logits: Tensor, mask: Tensor | None) -> Tensor:
    """(before, size, after), in nats."""
    if linear.differentiated(entries, logits):
        return linear.apply(_Entropy, entries, logits, mask)
    return _entropy(entries, logits, mask)
