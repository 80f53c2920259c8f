"""Tensors as the flat arrays that kernels take, and fresh memory for results."""

from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wirelap.projection.plan import Plan

Array: TypeAlias = NDArray[Any]
# Strides of (before, rows, after), then the length of `after` and the number of columns. Column c
# is `before` c // after and `after` c % after.
Shape: TypeAlias = tuple[int, int, int, int, int]
Flat: TypeAlias = tuple[Array, Shape]

_STAND_INS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16, torch.bool: torch.uint8}
NUMPY: dict[torch.dtype, Any] = {
    dtype: torch.empty(0, dtype=_STAND_INS.get(dtype, dtype), device="cpu").numpy().dtype.type
    for dtype in (*_STAND_INS, torch.float32, torch.float64, torch.int32, torch.int64)
}


def flat(tensor: Tensor) -> Flat:
    """The memory from a tensor's first element to its last, and how its three axes lie in it."""
    (before, rows, after), (outer, row, inner) = tensor.shape, tensor.stride()
    if tensor.dtype in _STAND_INS:
        tensor = tensor.view(_STAND_INS[tensor.dtype])
    if not tensor.is_contiguous():
        last = (before - 1) * outer + (rows - 1) * row + (after - 1) * inner
        tensor = tensor.as_strided((last + 1,), (1,))
    array = (tensor.detach() if tensor.requires_grad else tensor).numpy().ravel()
    return array, (outer, row, inner, after, before * after)


def flat_weights(weights: Tensor | None) -> Flat | None:
    return None if weights is None else flat(weights[..., None])


def flat_index(plan: Plan) -> tuple[Array, tuple[int, int, int]]:
    return plan.index.numpy().ravel(), (plan.planes, plan.cells, plan.size)


def aligned(count: int, kind: Any) -> Array:
    """Uninitialised memory, which starts on a cache line unless it is too small to care."""
    if count < 4096:
        return np.empty(count, kind)
    array = np.empty(count + 64, kind)
    start = -array.ctypes.data % 64 // array.itemsize
    return array[start : start + count]


def _tensor(array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array.reshape(shape))
    return tensor.view(dtype) if dtype in _STAND_INS else tensor


def fresh(shape: tuple[int, int, int], dtype: torch.dtype) -> tuple[Tensor, Array, Shape]:
    """A result and its flat form. NumPy asks for huge pages, which fill several times faster."""
    before, rows, after = shape
    array = aligned(before * rows * after, NUMPY[dtype])
    return _tensor(array, shape, dtype), array, (rows * after, after, 1, after, before * after)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _tensor(np.zeros(prod(shape), NUMPY[dtype]), shape, dtype)
