"""A hard threshold that can be trained through."""

import torch
from torch import Tensor

from wirelap.errors import InputError


def step(x: Tensor, threshold: float | Tensor = 0.0, slope: float = 4.0) -> Tensor:
    """`x >= threshold` as 0 or 1, with the gradient of `sigmoid(slope * (x - threshold))`."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InputError(f"x must be a floating-point tensor, not {getattr(x, 'dtype', type(x))}")
    soft = torch.sigmoid(slope * (x - threshold))
    # The second term is exactly 0 and carries the gradient; NaN is below every threshold.
    return (x >= threshold).to(soft.dtype) + (soft - soft.detach()).nan_to_num(0.0)
