"""The draws of a fused dropout, as `Backend.random_bits` defines them."""

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.steps import FIRST, SECOND, STRIDE

PIECE = 1024  # columns, which stay in the cache while each draw is added to them


@helper
def _split(key: np.uint64, counter: int) -> np.uint64:
    z = key + np.uint64(counter) * np.uint64(STRIDE)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST)
    return (z ^ (z >> np.uint64(27))) * np.uint64(SECOND)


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
