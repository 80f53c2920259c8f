"""The draws of a fused dropout, as `Backend.random_bits` defines them."""

from typing import Any

import numpy as np
from numba import types
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.cpu.simd import operation
from wirelap.projection.backends.steps import FIRST, SECOND, STRIDE

PIECE = 1024  # columns, which stay in the cache while each draw is added to them


def mix(builder: Any, key: Any, counter: Any) -> Any:
    """Emit SplitMix64, for 64-bit integers or vectors of them."""
    z = builder.add(key, builder.mul(counter, key.type(STRIDE)))
    for shift, factor in (30, FIRST), (27, SECOND):
        z = builder.mul(builder.xor(z, builder.lshr(z, z.type(shift))), z.type(factor))
    return z


@operation(lambda key, counter: types.uint64)
def _split(context: Any, builder: Any, call: Any, key: Any, counter: Any) -> Any:
    return mix(builder, key, counter)


@kernel
def _fill(
    own: tuple[int, int], out: Array, seed: int, start: int, first: int, count: int, below: int
) -> None:
    for row in range(len(out)):
        for at in range(own[0], own[1], PIECE):
            piece = out[row, at : min(at + PIECE, own[1])]
            piece[:] = 0
            for draw in range(count):
                key, bit = _split(_split(np.uint64(seed), row), first + draw), np.float32(1 << draw)
                for i in range(len(piece)):
                    kept = np.int64(_split(key, start + at + i) >> np.uint64(32)) < below
                    piece[i] += bit if kept else np.float32(0)


def random_bits(out: Tensor, seed: Tensor, start: int, first: int, count: int, below: int) -> None:
    parts = threads.ranges(out.shape[1], threads.threads_for(out.numel() * count))
    threads.run(_fill, parts, out.numpy(), int(seed), start, first, count, below)
