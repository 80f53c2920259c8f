"""The charge solver's primitives as Numba kernels. `backends/solving.py` defines them."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu.threads import ranges, run, threads_for

Array = NDArray[Any]
Task = tuple[int, int]  # a range of rows, or of values

_SPAN = 16  # sums whose ticks are first tested together: most of a frame is empty
_GATHER = 16  # element operations that a gathered value costs


def _unsigned(index: Tensor) -> Array:
    """So that Numba adds no code for indices that count from the end."""
    return index.int().numpy().view(np.uint32)


@cache
def _picker() -> Any:
    def pick_range(task: Task, out: Array, values: Array, index: Array) -> None:
        for i in range(np.uint64(task[0]), np.uint64(task[1])):
            out[i] = values[index[i]]

    return kernel(pick_range)


def pick(values: Tensor, index: Tensor) -> Tensor:
    source = values.numpy().ravel()
    out, bits = np.empty(index.shape[0], source.dtype), f"u{source.itemsize}"
    tasks = ranges(len(out), threads_for(len(out) * _GATHER // 2))
    run(_picker(), tasks, out.view(bits), source.view(bits), _unsigned(index))
    return torch.from_numpy(out)


def chosen(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()).astype(np.int32))


@cache
def _linker() -> Any:
    def link_keys(keys: Array, stride: int, before: Array, after: Array) -> None:
        low = high = 0
        while high < len(keys):  # without branches, which could not be predicted
            miss = keys[high] - keys[low] - stride
            before[high] = low if miss == 0 else len(keys)
            after[low] = high if miss == 0 else len(keys)
            low, high = low + (miss >= 0), high + (miss <= 0)

    return kernel(link_keys)


def links(keys: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    before, after = np.full((2, len(keys) + 1), len(keys), np.int32)
    _linker()(keys.numpy(), stride, before, after)
    return torch.from_numpy(before), torch.from_numpy(after)


@cache
def _rebinner() -> Any:
    def rebin_rows(
        task: Task, frame: Array, lead: int, factor: int, floor: float, sums: Array, gaps: Array
    ) -> None:
        ticks, count = frame.shape[1], sums.shape[1]
        for row in range(task[0], task[1]):
            line = frame[row]
            for start in range(0, count, _SPAN):
                first, stop = start * factor - lead, (start + _SPAN) * factor - lead
                quiet = True
                for tick in range(np.uint64(max(first, 0)), np.uint64(min(stop, ticks))):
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

    return kernel(rebin_rows)


def rebin_above(
    frame: Tensor, lead: int, factor: int, floor: float, sums: Tensor, gaps: Tensor
) -> None:
    tasks = ranges(len(frame), threads_for(frame.numel()))
    outputs = sums.numpy(), gaps.numpy()
    run(_rebinner(), tasks, frame.contiguous().numpy(), lead, factor, np.float32(floor), *outputs)


@cache
def _rescaler(reads: int, writes: int) -> Any:
    def rescale_range(
        task: Task, values: Array, factors: Array, sources: Array, targets: Array, sums: Array
    ) -> None:
        for i in range(np.uint64(task[0]), np.uint64(task[1])):
            value = values[i]
            for k in range(reads):
                value *= factors[sources[k][i]]
            values[i] = value
            for k in range(writes):
                sums[targets[k][i]] += value

    return kernel(rescale_range, reads, writes)


def rescale(
    values: Tensor,
    factors: Tensor,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    size: int,
    cuts: Tensor,
) -> Tensor:
    count, sums = values.shape[0], np.zeros(size, np.float32)
    tasks = [(0, count)]
    if (threads := threads_for(count * _GATHER * 2)) > 1:
        places = cuts.numpy()
        ends = places[places.searchsorted(np.arange(threads + 1) * count // threads)]
        tasks = list(pairwise(ends.tolist()))
    reads, writes = (tuple(map(_unsigned, indices)) for indices in (sources, targets))
    # Numba cannot index an empty tuple, even in a loop that never runs.
    indices = reads or writes, writes or reads
    run(_rescaler(len(reads), len(writes)), tasks, values.numpy(), factors.numpy(), *indices, sums)
    return torch.from_numpy(sums)


@cache
def _mixer() -> Any:
    def mix_range(
        task: Task, out: Array, values: Array, before: Array, after: Array, own: float, side: float
    ) -> None:
        for i in range(np.uint64(task[0]), np.uint64(task[1])):
            out[i] = own * values[i] + side * (values[before[i]] + values[after[i]])

    return kernel(mix_range)


def mix(values: Tensor, before: Tensor, after: Tensor, own: float, side: float) -> Tensor:
    out = np.empty(values.shape[0], np.float32)
    tasks = ranges(len(out), threads_for(len(out) * _GATHER))
    weights = np.float32(own), np.float32(side)
    run(_mixer(), tasks, out, values.numpy(), _unsigned(before), _unsigned(after), *weights)
    return torch.from_numpy(out)
