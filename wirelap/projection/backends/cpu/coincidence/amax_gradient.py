"""The gradient of an amax coincidence, sent to each tile's winners as soon as they are known."""

from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.backends.cpu.access import item, load, store
from wirelap.projection.backends.cpu.coincidence.plan import in_order
from wirelap.projection.backends.cpu.coincidence.sharing import Task, shared_out
from wirelap.projection.backends.cpu.coincidence.tables import read_rows, write_rows
from wirelap.projection.backends.cpu.coincidence.winners import with_winners
from wirelap.projection.backends.cpu.memory import NUMPY, Array, Flat, flat, fresh
from wirelap.projection.backends.cpu.simd import filled
from wirelap.projection.plan import Plan


@cache
def _router(lanes: int, real: Any) -> Any:
    def route_gradient(
        task: Task,
        tables: Array,
        rows: Array,
        occupied: Array,
        grads: tuple[Flat, Flat],
        used: tuple[int, int],
        out: Flat,
    ) -> None:
        """`used` is the range of the results, `mp2` and `mp3`, that have gradients."""
        table, given, totals = tables[0], tables[1], tables[2]
        size, zero = len(occupied), filled(load(table, 0, lanes), 0)
        for row in range(size):
            store(totals, row * lanes, zero)
        for result in range(used[0], used[1]):
            read_rows(given, grads[result][0], grads[result][1], task[0], size, zero)
            firsts, seconds = rows[2 * result], rows[2 * result + 1]
            for row in range(task[1], task[2]):
                for lane in range(lanes if occupied[row] else 0):
                    at = row * lanes + lane
                    a, b = item(firsts, at) * lanes + lane, item(seconds, at) * lanes + lane
                    grad, x, y = load(given, at, 1), load(table, a, 1), load(table, b, 1)
                    if result:
                        store(totals, at, load(totals, at, 1) + grad * (x * y))
                        grad = grad * load(table, at, 1)
                    store(totals, a, load(totals, a, 1) + grad * y)
                    store(totals, b, load(totals, b, 1) + grad * x)
        write_rows(out[0], out[1], totals, (task[0], 0, size, 0, 0), zero)

    return kernel(route_gradient, lanes, real)


def coincidence_gradient(
    plan: Plan, frame: Tensor, to_mp2: Tensor | None, to_mp3: Tensor | None
) -> Tensor:
    """The frame's gradient, given those of one or both results."""
    order, (before, size, after) = plan.derived(in_order), frame.shape
    _, lanes, _, cuts, _ = shares = shared_out(order, flat(frame)[1], frame.itemsize)
    route = _router(lanes, NUMPY[frame.dtype])
    grads = tuple(flat(frame if grad is None else grad) for grad in (to_mp2, to_mp3))
    used = int(to_mp2 is None), 1 + (to_mp3 is not None)
    # A winner may lie in any row, so each range of rows needs a frame of its own.
    parts = {cut: fresh((before, size, after), frame.dtype) for cut in cuts}

    def then(task: Task, *tiles: Any) -> None:
        route(task, *tiles, order.occupied, grads, used, parts[task[1:]][1:])

    with_winners(plan, frame, shares, then)
    return reduce(torch.add, (part[0] for part in parts.values()))
