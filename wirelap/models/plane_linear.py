"""A linear layer along the features of a frame, with weights of its own for each plane's rows.

`CellConv` is made of three. The frame is (batch, features, rows, ticks), and is never permuted.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection import pages


def _planes(x: Tensor, sizes: list[int]) -> list[Tensor]:
    # Not `flatten`, which `autograd.grad(..., is_grads_batched=True)` lacks.
    return [y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) for y in x.split(sizes, 2)]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    weight = weight.expand(x.shape[0], -1, -1)
    if bias is None:
        return torch.bmm(weight, x, out=out)
    return torch.baddbmm(bias[:, None], weight, x, out=out)


class _InPlace(torch.autograd.Function):
    """Writes the planes into one result in huge pages, where torch would make each and join them.

    A `CellConv` of 600 ticks takes a quarter less time for it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int], weights: Tensor, biases: Any) -> Tensor:
        ctx.sizes = sizes
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weights)
        out = pages.empty(x, (len(x), weights.shape[1], *x.shape[2:]), x.dtype)
        for k, (plane, own) in enumerate(zip(_planes(x, sizes), _planes(out, sizes), strict=True)):
            _product(plane, weights[k], None if biases is None else biases[k], own)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), sizes, wanted = ctx.saved_tensors, ctx.sizes, ctx.needs_input_grad
        grads = _planes(grad, sizes)
        pairs = zip(grads, _planes(x, sizes), strict=True) if wanted[2] else ()
        return (
            plane_linear(grad, sizes, weights.mT, None) if wanted[0] else None,
            None,
            torch.stack([g.bmm(plane.mT).sum(0) for g, plane in pairs]) if wanted[2] else None,
            torch.stack([g.sum((0, 2)) for g in grads]) if wanted[3] else None,
        )


def plane_linear(x: Tensor, sizes: list[int], weights: Tensor, biases: Tensor | None) -> Tensor:
    """`sizes` counts each plane's rows. `weights` is (planes, out, in), `biases` (planes, out)."""
    shape = x.shape[0], weights.shape[1], x.shape[2], x.shape[3]
    if pages.large(x, shape) and not torch.is_autocast_enabled("cpu"):
        out: Tensor = _InPlace.apply(x, sizes, weights, biases)
        return out
    planes = [
        _product(plane, weights[k], None if biases is None else biases[k])
        for k, plane in enumerate(_planes(x, sizes))
    ]
    return (torch.cat(planes, 2) if len(planes) > 1 else planes[0]).view(shape)
