"""For each row, the sum over its cells of the product of their other two rows.

That is a "sum" coincidence, and with two frames its gradient. With "or" and "and" on words of 64
columns in place of sum and product, it is the coincidence of a bool frame.
"""

import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import quickest
from wirelap.projection.backends.cpu.coincidence.tables import NONFINITE, SUM, write_tile
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile, split_rows
from wirelap.projection.backends.cpu.coincidence.walk import walk, walk_cells
from wirelap.projection.backends.cpu.loads import store
from wirelap.projection.backends.cpu.memory import Flat, flat, fresh, packed, unpacked
from wirelap.projection.plan import Plan


@helper
def _clear(job: Job) -> None:
    for row in range(job.rows.start, job.rows.stop, job.width):
        store(job.top, row * job.lanes, job.zeros)


@helper
def _sum_floats(job: Job, frames: tuple[Flat, Flat], count: int, out: Flat, scaled: Flat) -> None:
    """With a `count` of two frames, each in turn gives the kept rows to the other's windows."""
    both, finite = (job.first, job.second), True
    for i in range(count):
        tables.fill_table(both[i], frames[i], SUM, job)
        finite &= tables.kind_of(both[i], job) != NONFINITE
    _clear(job)
    for i in range(count):
        if finite:
            walk(None, SUM, both[i], both[count - 1 - i], job)
        else:
            walk_cells(job.top, None, SUM, both[i], both[count - 1 - i], job)
    write_tile(out, 0, job.top, job.rows, job)
    if scaled.columns:
        tables.scale_totals(job)
        write_tile(scaled, 0, job.top, job.rows, job)


@helper
def _sum_words(job: Job, words: Flat, out: Flat) -> None:
    tables.fill_table(job.first, words, SUM, job)
    _clear(job)
    walk(None, SUM, job.first, job.first, job)
    write_tile(out, 0, job.top, job.rows, job)


def fill_sums(plan: Plan, frame: Tensor, other: Tensor | None, out: Flat, scaled: Flat) -> None:
    """Write `pair` to `out`; and that times the frame to `scaled`, unless it has no columns."""
    split, first = split_rows(plan.derived(quickest), out), flat(frame)
    frames, count = (first, flat(other) or first), 1 if other is None else 2
    each_tile(_sum_floats, split, out.array.dtype, frames, count, out, scaled)


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        words = torch.from_numpy(packed(frame)[None])
        out, view = fresh(words, plan.size, words.dtype)
        split = split_rows(plan.derived(quickest), view)
        each_tile(_sum_words, split, view.array.dtype, flat(words), view)
        return unpacked(out[0].numpy(), frame)
    out, view = fresh(frame, plan.size, frame.dtype)
    fill_sums(plan, frame, other, view, view._replace(columns=0))
    return out
