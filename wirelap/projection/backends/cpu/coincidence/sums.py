"""For each row, the sum over its cells of the product of their other two rows.

That is a "sum" coincidence, and with two frames its gradient. With "or" and "and" on words of 64
columns in place of sum and product, it is the coincidence of a bool frame.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import quickest
from wirelap.projection.backends.cpu.coincidence.tables import NONFINITE, SUM, write_tile
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile
from wirelap.projection.backends.cpu.coincidence.walk import walk, walk_cells
from wirelap.projection.backends.cpu.loads import store
from wirelap.projection.backends.cpu.memory import View, flat, fresh, packed, unpacked
from wirelap.projection.plan import Plan


@helper
def _clear(job: Job) -> None:
    for row in range(job.rows.start, job.rows.stop, job.width):
        store(job.top, row * job.lanes, job.zeros)


@helper
def _sum_floats(job: Job, frame: View, other: View, count: int, outs: Any, scales: bool) -> None:
    """With a `count` of two frames, each in turn gives the kept rows to the other's windows."""
    both, frames, (sums, scaled), finite = (job.first, job.second), (frame, other), outs, True
    for i in range(count):
        tables.fill_table(both[i], frames[i], SUM, job)
        finite &= tables.kind_of(both[i], job) != NONFINITE
    _clear(job)
    for i in range(count):
        if finite:
            walk(None, SUM, both[i], both[count - 1 - i], job)
        else:
            walk_cells(job.top, None, SUM, both[i], both[count - 1 - i], job)
    write_tile(sums, 0, job.top, job.rows, job)
    if scales:
        tables.scale_totals(job)
        write_tile(scaled, 0, job.top, job.rows, job)


@helper
def _sum_words(job: Job, words: View, out: View) -> None:
    tables.fill_table(job.first, words, SUM, job)
    _clear(job)
    walk(None, SUM, job.first, job.first, job)
    write_tile(out, 0, job.top, job.rows, job)


def fill_sums(plan: Plan, frame: Tensor, mp2: View, mp3: View) -> None:
    """Write both results of a "sum" coincidence."""
    each_tile(_sum_floats, plan.derived(quickest), frame, flat(frame), 1, (mp2, mp3), True)


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    given = torch.from_numpy(packed(frame)[None]) if frame.dtype == torch.bool else frame
    (out, view), order = fresh(given, plan.size, given.dtype), plan.derived(quickest)
    if frame.dtype == torch.bool:
        each_tile(_sum_words, order, given, view)
        return unpacked(out[0].numpy(), frame)
    second, count = (frame, 1) if other is None else (other, 2)
    each_tile(_sum_floats, order, frame, flat(second), count, (view, view), False)
    return out
