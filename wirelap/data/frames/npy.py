"""Reading a `.npy` member of an archive. Unlike `np.load`, it checks before it takes memory."""

import math
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from wirelap.data.frames.events import check_array
from wirelap.errors import InputError

_BLOCK_BYTES = 2**24


def read_npy(stream: Any, name: str, stored_bytes: int) -> NDArray[Any]:
    """The array of real numbers in a binary stream of `stored_bytes`."""
    try:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except ValueError as error:
        raise InputError(f"{name} is not a NumPy array: {error}") from error
    check_array(name, shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    if size != stored_bytes - stream.tell():
        raise InputError(
            f"{name} is damaged: shape {shape} takes {size:,} bytes, "
            f"and it holds {stored_bytes - stream.tell():,}"
        )
    raw = np.empty(size, np.uint8)
    for start in range(0, size, _BLOCK_BYTES):
        block = raw[start : start + _BLOCK_BYTES]
        if stream.readinto(block.data) != len(block):
            raise InputError(f"{name} is truncated")
    return raw.view(dtype).reshape(shape, order="F" if fortran else "C")
