"""The gradient of an amax or amin: each row's goes to the cell that won it."""

from typing import Any

from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.loads import item, load, store
from wirelap.projection.backends.cpu.memory import flat, zeros


@kernel
def _add(own: tuple[int, int], out: Any, values: Any, targets: Any, sizes: Any) -> None:
    """`own` is a range of the columns. All the arrays are contiguous."""
    (first, stop), (rows, size, after) = own, sizes
    for before in range(first // after, (stop - 1) // after + 1):
        low, high = max(first - before * after, 0), min(stop - before * after, after)
        for row in range(before * rows, (before + 1) * rows):
            for column in range(low, high):
                target = item(targets, row * after + column)
                if 0 <= target < size:
                    at = (before * size + target) * after + column
                    store(out, at, load(out, at, 1) + load(values, row * after + column, 1))


def route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    before, rows, after = values.shape
    out = zeros((before, size, after), values.dtype)
    arrays = (flat(x.contiguous())[0] for x in (out, values, targets))
    parts = threads.ranges(before * after, threads.threads_for(32 * values.numel()))
    threads.run(_add, parts, *arrays, (rows, size, after))
    return out
