"""The charge solver's primitives as Numba kernels. `backends/solving.py` defines them.

The kernels are serial, and too short to share out. Threads take a window of the frame each.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu.threads import run

Array = NDArray[Any]

_SPAN = 16  # sums whose ticks are first tested together: most of a frame is empty


def each(work: Callable[[int], object], numbers: range) -> None:
    run(work, numbers)


def _unsigned(index: Tensor) -> Array:
    """So that Numba adds no code for indices that count from the end."""
    return (index if index.dtype == torch.int32 else index.int()).numpy().view(np.uint32)


@kernel
def _pick(out: Array, values: Array, index: Array) -> None:
    for i in range(len(out)):
        out[i] = values[index[i]]


def pick(values: Tensor, index: Tensor) -> Tensor:
    source = values.numpy().ravel()
    out, bits = np.empty(index.shape[0], source.dtype), f"u{source.itemsize}"
    _pick(out.view(bits), source.view(bits), _unsigned(index))
    return torch.from_numpy(out)


def chosen(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()).astype(np.int32))


@kernel
def _link(keys: Array, stride: int, before: Array, after: Array) -> None:
    low = high = 0
    while high < len(keys):  # without branches, which could not be predicted
        miss = keys[high] - keys[low] - stride
        before[high] = low if miss == 0 else len(keys)
        after[low] = high if miss == 0 else len(keys)
        low, high = low + (miss >= 0), high + (miss <= 0)


def links(keys: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    before, after = np.full((2, len(keys) + 1), len(keys), np.int32)
    _link(keys.numpy(), stride, before, after)
    return torch.from_numpy(before), torch.from_numpy(after)


@kernel
def _rebin(frame: Array, lead: int, factor: int, floor: Any, sums: Array, gaps: Array) -> None:
    ticks, count = frame.shape[1], sums.shape[1]
    for row in range(len(frame)):
        line = frame[row]
        for start in range(0, count, _SPAN):
            first, stop = start * factor - lead, (start + _SPAN) * factor - lead
            quiet = True
            for tick in range(np.uint64(max(first, 0)), np.uint64(max(min(stop, ticks), 0))):
                quiet &= line[tick] <= floor
            if quiet:
                continue
            for column in range(start, min(start + _SPAN, count)):
                first, total, counted = column * factor - lead, np.float32(0), 0
                for tick in range(max(first, 0), min(first + factor, ticks)):
                    if not line[tick] <= floor:
                        total += line[tick]
                        counted += 1
                sums[row, column], gaps[row, column] = total, counted < factor


def rebin_above(
    frame: Tensor, lead: int, factor: int, floor: float, sums: Tensor, gaps: Tensor
) -> None:
    _rebin(frame.numpy(), lead, factor, np.float32(floor), sums.numpy(), gaps.numpy())


@cache
def _rescaler(reads: int, writes: int) -> Any:
    def rescale(values: Array, factors: Array, sources: Array, targets: Array, sums: Array) -> None:
        for i in range(len(values)):
            value = values[i]
            for k in range(reads):
                value *= factors[sources[k][i]]
            if reads:
                values[i] = value
            for k in range(writes):
                sums[targets[k][i]] += value

    return kernel(rescale, reads, writes)


def rescale(
    values: Tensor, factors: Tensor, sources: Sequence[Tensor], targets: Sequence[Tensor], size: int
) -> Tensor:
    reads, writes = tuple(map(_unsigned, sources)), tuple(map(_unsigned, targets))
    sums = np.zeros(size, np.float32)
    # Numba cannot index an empty tuple, even in a loop that never runs.
    function = _rescaler(len(reads), len(writes))
    function(values.numpy(), factors.numpy(), reads or writes, writes, sums)
    return torch.from_numpy(sums)


@kernel
def _mix(out: Array, values: Array, before: Array, after: Array, own: Any, side: Any) -> None:
    for i in range(len(out)):
        out[i] = own * values[i] + side * (values[before[i]] + values[after[i]])


def mix(values: Tensor, before: Tensor, after: Tensor, own: float, side: float) -> Tensor:
    out, weights = np.empty(values.shape[0], np.float32), (np.float32(own), np.float32(side))
    _mix(out, values.numpy(), _unsigned(before), _unsigned(after), *weights)
    return torch.from_numpy(out)
