"""`wl.step`: a hard threshold with a sigmoid's gradient, so that hits can be trained through."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection import torch_private
from wirelap.projection.inputs import Array, tensors


class _Step(torch.autograd.Function):
    """Gives `x >= threshold`, and passes its gradient to `soft`, the sigmoid."""

    @staticmethod
    def forward(ctx: Any, soft: Tensor, x: Tensor, threshold: float | Tensor) -> Tensor:
        return torch.ge(x, threshold, out=torch.empty_like(soft))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def step(x: Array, threshold: float | Array = 0.0, slope: float = 4.0) -> Tensor:
    """`x >= threshold` as 0 or 1, with the gradient of `sigmoid(slope * (x - threshold))`."""
    if isinstance(x, ndarray) or isinstance(threshold, ndarray):
        return step(*tensors(x if isinstance(x, Tensor) else threshold, x, threshold, slope))
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InputError(f"x must be a floating-point tensor, not {getattr(x, 'dtype', type(x))}")
    if torch_private.plain((x, threshold)) and not (
        torch_private.transformed() or isinstance(slope, Tensor)
    ):
        soft = x - threshold  # Nothing is tracing, so the rest can work in place on this.
        if soft.requires_grad:
            soft = soft.mul_(slope).sigmoid_()
            hard: Tensor = _Step.apply(soft, x, threshold)
            return hard
        return torch.ge(x, threshold, out=soft)
    soft = torch.sigmoid(slope * (x - threshold))
    # The second term is exactly 0 and carries the gradient; NaN is below every threshold.
    return (x >= threshold).to(soft.dtype) + (soft - soft.detach()).nan_to_num(0.0)
