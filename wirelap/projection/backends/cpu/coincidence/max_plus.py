"""The max-plus coincidence (`combine="sum"`) in training, and its gradient.

Forward walks the bundles, and notes each row's winning bundle in an int32 frame, so backward does
not walk. Bundles are not in the order of the cells, so the gradient may go to a tied cell that is
not the first, though always to the same one.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.coincidence import tables
from wirelap.projection.backends.cpu.coincidence.plan import quickest
from wirelap.projection.backends.cpu.coincidence.tables import read_tile, write_tile
from wirelap.projection.backends.cpu.coincidence.tasks import Job, each_tile
from wirelap.projection.backends.cpu.coincidence.winners import find_runs, routed
from wirelap.projection.backends.cpu.loads import item, load, prefetch, store
from wirelap.projection.backends.cpu.memory import Array, View, flat
from wirelap.projection.backends.cpu.simd import filled, where
from wirelap.projection.backends.runs import LONGEST
from wirelap.projection.plan import Plan


@helper
def _note_winners(job: Job, frame: View, mp2: View, mp3: View, noted: View) -> None:
    find_runs(job, frame)
    write_tile(noted, 0, job.high.kept, job.rows, job)
    write_tile(mp2, 0, job.top, job.rows, job)
    tables.scale_totals(job)
    write_tile(mp3, 0, job.top, job.rows, job)


def fill_noting(plan: Plan, frame: Tensor, mp2: View, mp3: View, noted: Tensor) -> None:
    """Write both results of an amax of sums, and the winning bundles for its gradient."""
    order = plan.derived(quickest)
    each_tile(_note_winners, order, frame, mp2, mp3, flat(noted), adds=True, numbered=True)


@helper
def _pass_to_rows(shares: Array, tile: Array, job: Job) -> None:
    """In a table of gradients, add each window's to that of its greatest row, or its first NaN."""
    size, lanes, zero = job.size, job.lanes, job.zero
    for row in range(size):
        best = simd.key_of(load(tile, row * lanes, zero))
        leader = filled(best, 0)
        for extra in range(1, min(LONGEST, size - row)):
            key = simd.key_of(load(tile, (row + extra) * lanes, zero))
            leader, best = where(key > best, filled(leader, extra), leader), simd.merge(best, key)
            share = load(shares, (extra * size + row) * lanes, zero)
            for i in range(extra + 1):
                at, own = (row + i) * lanes, simd.masked(leader == filled(leader, i), share)
                store(shares, at, load(shares, at, zero) + simd.opaque(own))


@helper
def _sum_gradient(job: Job, frame: View, out: View, noted: View, grad: View) -> None:
    """Add each element of `grad` to the kept row and to the window of its winning run."""
    won, tile, given, shares = job.high.kept, job.top, job.bottom, job.first.windows
    lanes, numbers, length = job.lanes, job.order.bundles, 1 + job.width
    read_tile(tile, frame, job)
    read_tile(given, grad, job)
    read_tile(won, noted, job)
    for row in range(LONGEST * job.size):
        store(shares, row * lanes, job.zero)
    for row in job.rows:
        for lane in range(lanes if job.order.firsts[row] >= 0 else 0):
            at = row * lanes + lane
            prefetch(numbers, length * item(won, min(at + 2 * lanes, len(won) - 1)))
            first, share = length * item(won, at), load(given, at, 1)
            for place in (first, first + 1 + row % job.width):
                to = item(numbers, place) * lanes + lane
                store(shares, to, load(shares, to, 1) + share)
    _pass_to_rows(shares, tile, job)
    write_tile(out, job.part * job.size, shares, range(job.size), job)


def sum_gradient(plan: Plan, frame: Tensor, to_mp2: Any, to_mp3: Any, noted: Tensor) -> Tensor:
    """The frame's gradient, from that of one or both results and what `fill_noting` wrote."""
    both = to_mp2 if to_mp3 is None else to_mp3 if to_mp2 is None else to_mp2 + to_mp3
    order = plan.derived(quickest)
    out = routed(_sum_gradient, order, frame, flat(noted), flat(both), adds=True)
    has_cells = torch.from_numpy(order.firsts[:, None] >= 0)
    return out if to_mp3 is None else out.add_(to_mp3.where(has_cells, 0))
