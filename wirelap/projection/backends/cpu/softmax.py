"""The two passes of a softmax that exponentiate, each one stream over the logits."""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import item, load, on_stack, store
from wirelap.projection.backends.cpu.memory import (
    NUMPY,
    Array,
    Shape,
    aligned,
    flat,
    flat_index,
    fresh,
)
from wirelap.projection.backends.cpu.scattering import merged, room_for
from wirelap.projection.backends.cpu.simd import exp, filled, where
from wirelap.projection.backends.cpu.tiles import (
    BAND,
    BUFFER,
    Task,
    band_for,
    copy_in,
    copy_out,
    fetch_ahead,
    locate,
    repack,
    shared_out,
    spaced,
    upcoming,
)
from wirelap.projection.plan import Plan


@cache
def _exponentiator(lanes: int, sums: int, masked: bool, real: Any, *arrays: Any) -> Any:
    def exponentiate(
        task: Task,
        packed: Array,
        index: Array,
        sizes: tuple[int, int, int],
        frame: Array,
        frame_shape: Shape,
        logits: Array,
        shape: Shape,
        mask: Array,
        mask_shape: Shape,
        out: Array,
        out_shape: Shape,
        weighted: Array,
    ) -> None:
        """`sums` counts the moments wanted; their totals, as in a scatter, start at zero."""
        size, (part, first_cell, last_cell, first_tile, last_tile, band) = sizes[2], task
        height = size if sums else 2 * size
        staged, keep = on_stack(real, BUFFER), on_stack(np.float32, BUFFER)
        offsets, mask_offsets = on_stack(np.int64, BAND), on_stack(np.int64, BAND)
        out_offsets, zero = on_stack(np.int64, BAND), filled(load(staged, 0, lanes), 0)
        for first in range(first_tile, last_tile, band):
            tiles = min(band, last_tile - first)
            rows, base, step = repack(packed, frame, frame_shape, height, first, tiles, lanes)
            locate(offsets, shape, first * lanes, tiles * lanes)
            locate(mask_offsets, mask_shape, first * lanes, tiles * lanes)
            locate(out_offsets, out_shape, first * lanes, tiles * lanes)
            for start in range(first_cell, last_cell, BUFFER // lanes):
                count = min(BUFFER // lanes, last_cell - start)
                for tile in range(tiles):
                    origin, at = base + tile * height * lanes, tile * lanes
                    totals = (part * -(-shape[4] // lanes) + first + tile) * size * lanes
                    later = upcoming(offsets, tile, tiles, lanes, start, shape[1])
                    reads = spaced(offsets, at, lanes, 1)
                    writes = spaced(out_offsets, at, lanes, 1)
                    if not reads:
                        copy_in(staged, 0, lanes, logits, shape[1], offsets, at, start, count)
                    if masked:
                        copy_in(keep, 0, lanes, mask, mask_shape[1], mask_offsets, at, start, count)
                    for i in range(count):
                        fetch_ahead(logits, later, i, lanes)
                        row = item(index, start + i)
                        if reads:
                            z = load(logits, item(offsets, at) + (start + i) * shape[1], lanes)
                        else:
                            z = load(staged, i * lanes, lanes)
                        z = z - load(rows, origin + row * step, lanes)
                        e = exp(z)
                        if masked:
                            kept = load(keep, i * lanes, lanes)
                            e = where(kept > filled(kept, 0), e, zero)
                        if sums:
                            to = totals + row * lanes
                            store(out, to, load(out, to, lanes) + e)
                            if sums == 2:
                                term = where(e == zero, zero, e * z)
                                store(weighted, to, load(weighted, to, lanes) + term)
                        else:
                            scale = load(rows, origin + (size + row) * step, lanes)
                            e = where(e == zero, zero, e * scale)
                            if writes:
                                store(out, item(out_offsets, at) + (start + i) * out_shape[1], e)
                            else:
                                store(staged, i * lanes, e)
                    if not sums and not writes:
                        copy_out(staged, 0, lanes, out, out_shape[1], out_offsets, at, start, count)

    return kernel(exponentiate, lanes, sums, masked, real, *arrays)


def _run(
    plan: Plan,
    lanes: int,
    tasks: list[Task],
    logits: Tensor,
    frame: Tensor,
    mask: Tensor | None,
    sums: int,
    *outputs: Any,
) -> None:
    options = lanes, sums, mask is not None, NUMPY[frame.dtype], logits.dtype, plan.index.dtype
    function = _exponentiator(*options)
    arguments = *plan.derived(flat_index), *flat(frame), *flat(logits), *flat(mask), *outputs
    threads.run(lambda task: function(tuple(task), band_for(task, lanes, frame), *arguments), tasks)


def moments(
    plan: Plan, logits: Tensor, peak: Tensor, mask: Tensor | None, both: bool
) -> list[Tensor]:
    shape = flat(logits)[1]
    lanes, tasks = shared_out(plan, shape)
    totals = [aligned(room_for(plan, tasks, lanes), NUMPY[peak.dtype]) for _ in range(1 + both)]
    for total in totals:
        total.fill(0)
    _run(plan, lanes, tasks, logits, peak, mask, len(totals), totals[0], shape, totals[-1])
    return [merged(logits, plan.size, lanes, total)[0] for total in totals]


def exponentials(plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None) -> Tensor:
    out, array, shape = fresh((logits.shape[0], plan.cells, logits.shape[2]), frames.dtype)
    lanes, tasks = shared_out(plan, flat(logits)[1])
    _run(plan, lanes, tasks, logits, frames, mask, 0, array, shape, array)
    return out
