"""Memory for large results on a CPU, for `ops` and the layers.

The system hands out fresh memory a page at a time, which takes longer than simple arithmetic on it.
NumPy asks for huge pages, and torch does not. They make an exclusive or mean coincidence of a real
ProtoDUNE frame 1.6 to 2.2 times faster.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from wirelap.projection import torch_private

LARGE = 2**20  # elements; from about here, a new tensor often takes fresh pages from the system


def large(like: Tensor, shape: Sequence[int]) -> bool:
    """Whether huge pages can serve, and would gain, for a result of this shape."""
    return torch_private.plain([like]) and like.is_cpu and prod(shape) >= LARGE


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised, contiguous tensor on the device of `like`."""
    if not large(like, shape):
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def copied(x: Tensor) -> Tensor:
    return empty(x, x.shape, x.dtype).copy_(x) if large(x, x.shape) else x.clone()


def room(like: Tensor) -> Tensor | None:
    """Memory for a result like this, as the `out` of a torch operation; or None for torch's own."""
    wanted = large(like, like.shape) and not torch_private.tracked(like)
    return empty(like, like.shape, like.dtype) if wanted else None
