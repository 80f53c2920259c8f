"""Tensors as the flat NumPy arrays that kernels take, and fresh memory for their results.

Every tensor here has the axes (before, rows or cells, after). A kernel treats `before` and `after`
as one axis of columns: column c is at `before` c // after and `after` c % after.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[Any]

# NumPy has no bfloat16 and Numba no float16, so integers carry their bits.
_STAND_INS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16, torch.bool: torch.uint8}
NUMPY: dict[torch.dtype, Any] = {
    dtype: torch.empty(0, dtype=_STAND_INS.get(dtype, dtype), device="cpu").numpy().dtype.type
    for dtype in (*_STAND_INS, torch.float32, torch.float64, torch.int32, torch.int64)
}


class Flat(NamedTuple):
    """The memory from a tensor's first element to its last, and how its axes lie in it."""

    array: Array
    before_stride: int
    stride: int  # from one row, or cell, to the next
    after_stride: int
    after: int
    columns: int  # before * after


# Python passes a `Flat` to a kernel as a plain tuple, and the kernel names it. Numba would take
# half a microsecond to recognise each named tuple, and a tiny call has only about ten.
type View = tuple[Array, int, int, int, int, int]


def flat(tensor: Tensor | None) -> Any:
    """The `View` of a tensor, without a copy. None stays None."""
    if tensor is None:
        return None
    (before, rows, after), (outer, stride, inner) = tensor.shape, tensor.stride()
    if tensor.dtype in _STAND_INS:
        tensor = tensor.view(_STAND_INS[tensor.dtype])
    if not tensor.is_contiguous():
        last = (before - 1) * outer + (rows - 1) * stride + (after - 1) * inner
        tensor = tensor.as_strided((last + 1,), (1,))
    array = (tensor.detach() if tensor.requires_grad else tensor).numpy().ravel()
    return array, outer, stride, inner, after, before * after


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


def fresh(like: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, View]:
    """An uninitialised result with the columns of `like`, and its view.

    NumPy allocates it, because it asks for huge pages, which fill several times faster.
    """
    before, _, after = like.shape
    array = aligned(before * rows * after, NUMPY[dtype])
    view = array, rows * after, after, 1, after, before * after
    return _tensor(array, (before, rows, after), dtype), view


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros whose pages cost nothing until they are written."""
    return _tensor(np.zeros(prod(shape), NUMPY[dtype]), shape, dtype)


def packed(hits: Tensor) -> Array:
    """A bool frame as (rows, words) of int64, with 64 columns to a word."""
    columns = hits.transpose(0, 1).flatten(1).contiguous().numpy()
    octets = np.packbits(columns, axis=1, bitorder="little")
    return np.pad(octets, ((0, 0), (0, -octets.shape[1] % 8))).view(np.int64)


def unpacked(words: Array, like: Tensor) -> Tensor:
    """The reverse of `packed`."""
    before, rows, after = like.shape
    columns = np.unpackbits(words.view(np.uint8), axis=1, count=before * after, bitorder="little")
    hits = torch.from_numpy(columns.view(bool).reshape(rows, before, after))
    return hits.transpose(0, 1).contiguous()
