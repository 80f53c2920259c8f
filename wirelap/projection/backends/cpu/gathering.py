"""Gather and dot: repack a band of the frame as tiles, then go through the cells in order."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import item, load, on_stack, store
from wirelap.projection.backends.cpu.memory import (
    NUMPY,
    Array,
    Shape,
    flat,
    flat_index,
    flat_weights,
    fresh,
    zeros,
)
from wirelap.projection.backends.cpu.simd import filled, summed, where
from wirelap.projection.backends.cpu.tiles import (
    BAND,
    BUFFER,
    PLANES,
    Task,
    band_for,
    copy_in,
    copy_out,
    locate,
    repack,
    shared_out,
    spaced,
    unrolled,
)
from wirelap.projection.plan import Plan


@cache
def _gatherer(
    lanes: int, fixed: int, combine: str, weighted: bool, masked: bool, real: Any, *arrays: Any
) -> Any:
    neutral = {"sum": -0.0, "prod": 1.0, "amax": -np.inf, "amin": np.inf}[combine]
    adds, multiplies, greatest = combine == "sum", combine == "prod", combine == "amax"

    def gather_cells(
        task: Task,
        packed: Array,
        index: Array,
        sizes: tuple[int, int, int],
        frame: Array,
        frame_shape: Shape,
        weights: Array,
        weight_steps: tuple[int, int],
        mask: Array,
        mask_shape: Shape,
        out: Array,
        shape: Shape,
    ) -> None:
        (planes, cells, size), (_, first_cell, last_cell, first_tile, last_tile, band) = sizes, task
        staged, keep = on_stack(real, BUFFER), on_stack(np.float32, BUFFER)
        offsets, mask_offsets = on_stack(np.int64, BAND), on_stack(np.int64, BAND)
        for first in range(first_tile, last_tile, band):
            tiles = min(band, last_tile - first)
            rows, base, step = repack(packed, frame, frame_shape, size, first, tiles, lanes)
            locate(offsets, shape, first * lanes, tiles * lanes)
            if masked:
                locate(mask_offsets, mask_shape, first * lanes, tiles * lanes)
            for start in range(first_cell, last_cell, BUFFER // lanes):
                count = min(BUFFER // lanes, last_cell - start)
                for tile in range(tiles):
                    origin, at = base + tile * size * lanes, tile * lanes
                    if masked:
                        copy_in(keep, 0, lanes, mask, mask_shape[1], mask_offsets, at, start, count)
                    # Columns that lie side by side are written where they belong.
                    direct = fixed > 0 and spaced(offsets, at, lanes, 1)
                    for k0 in range(0, fixed or planes, PLANES):
                        for i in range(count):
                            total = load(staged, i * lanes, lanes)
                            if k0 == 0:
                                total = filled(total, neutral)
                            for ahead in range(fixed or PLANES):
                                k = k0 + ahead
                                if not fixed and k >= planes:
                                    break
                                row = item(index, k * cells + start + i)
                                x = load(rows, origin + row * step, lanes)
                                if weighted:
                                    place = k * weight_steps[0] + (start + i) * weight_steps[1]
                                    x = x * filled(x, item(weights, place))
                                if adds:
                                    total = total + x
                                elif multiplies:
                                    total = total * x
                                else:
                                    better = x > total if greatest else x < total
                                    total = where(better | (x != x), x, total)
                            if masked:
                                kept = load(keep, i * lanes, lanes)
                                total = where(kept > filled(kept, 0), total, filled(total, 0))
                            if direct:
                                store(out, item(offsets, at) + (start + i) * shape[1], total)
                            else:
                                store(staged, i * lanes, total)
                    if not direct:
                        copy_out(staged, 0, lanes, out, shape[1], offsets, at, start, count)

    return kernel(gather_cells, lanes, fixed, combine, weighted, masked, real, *arrays)


@cache
def _dotter(lanes: int, masked: bool, real: Any, *arrays: Any) -> Any:
    def dot_cells(
        task: Task,
        packed: Array,
        index: Array,
        sizes: tuple[int, int, int],
        frame: Array,
        frame_shape: Shape,
        values: Array,
        shape: Shape,
        mask: Array,
        mask_shape: Shape,
        out: Array,
    ) -> None:
        (planes, cells, size), (_, first_cell, last_cell, first_tile, last_tile, band) = sizes, task
        staged, keep = on_stack(real, BUFFER), on_stack(np.float32, BUFFER)
        offsets, mask_offsets = on_stack(np.int64, BAND), on_stack(np.int64, BAND)
        for first in range(first_tile, last_tile, band):
            tiles = min(band, last_tile - first)
            rows, base, step = repack(packed, frame, frame_shape, size, first, tiles, lanes)
            locate(offsets, shape, first * lanes, tiles * lanes)
            if masked:
                locate(mask_offsets, mask_shape, first * lanes, tiles * lanes)
            for start in range(first_cell, last_cell, BUFFER // lanes):
                count = min(BUFFER // lanes, last_cell - start)
                for tile in range(tiles):
                    origin, at = base + tile * size * lanes, tile * lanes
                    copy_in(staged, 0, lanes, values, shape[1], offsets, at, start, count)
                    if masked:
                        copy_in(keep, 0, lanes, mask, mask_shape[1], mask_offsets, at, start, count)
                    for k in range(planes):
                        for i in range(count):
                            entry = k * cells + start + i
                            x = load(rows, origin + item(index, entry) * step, lanes)
                            x = x * load(staged, i * lanes, lanes)
                            if masked:
                                kept = load(keep, i * lanes, lanes)
                                x = where(kept > filled(kept, 0), x, filled(x, 0))
                            out[entry] += summed(x)

    return kernel(dot_cells, lanes, masked, real, *arrays)


def _run(
    function: Any, plan: Plan, tasks: list[Task], lanes: int, frame: Tensor, *rest: Any
) -> None:
    arguments = (*plan.derived(flat_index), *flat(frame), *rest)

    def work(task: Task) -> None:
        function(tuple(task), band_for(task, lanes, frame), *arguments)

    threads.run(work, tasks)


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    out, array, shape = fresh((frame.shape[0], plan.cells, frame.shape[2]), dtype)
    lanes, tasks = shared_out(plan, shape)
    options = combine, weights is not None, mask is not None
    function = _gatherer(
        lanes, unrolled(plan), *options, NUMPY[frame.dtype], dtype, plan.index.dtype
    )
    rest = *flat_weights(weights), *flat(mask), array, shape
    _run(function, plan, tasks, lanes, frame, *rest)
    return out


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out, (array, shape) = zeros((plan.planes, plan.cells), frame.dtype), flat(values)
    lanes, tasks = shared_out(plan, shape, by_cells=True)
    function = _dotter(lanes, mask is not None, NUMPY[frame.dtype], values.dtype, plan.index.dtype)
    rest = array, shape, *flat(mask), out.numpy().ravel()
    _run(function, plan, tasks, lanes, frame, *rest)
    return out
