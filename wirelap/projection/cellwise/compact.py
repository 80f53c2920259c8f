"""Blocks that each touch their own rows only, so that small ones cost no more than large."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from wirelap.projection.arguments import Layout, Values
from wirelap.projection.backends import backend_for
from wirelap.projection.cellwise import blocks, heap
from wirelap.projection.cellwise.job import Job, Outcome, recomputed
from wirelap.projection.cellwise.norms import NoBatchNorm
from wirelap.projection.cellwise.replay import Block, Replay
from wirelap.projection.cellwise.rowwise import Collector, borrow
from wirelap.projection.cellwise.stand_ins import StandIns
from wirelap.projection.ops.scatter import Partial
from wirelap.projection.plan import plan_of

# Fusing costs milliseconds a call, and as much as some hundred cells; smaller jobs do without.
FUSE_CELLS, FUSE_ELEMENTS = 1024, {"cpu": 2**21, "cuda": 2**24}
# Elements of one plane after which the heap's holes are given back.
RELEASE, FUSED_RELEASE = 2**22, 2**28


def _fused(job: Job) -> Job:
    """The same job with a kernel in place of `fn`, if it is large enough and `fn` allows it."""
    cells, frame = job.entries.cells, job.frame
    if job.block or cells < FUSE_CELLS or not backend_for(frame.device).run_steps:
        return job
    if cells * job.per_cell < FUSE_ELEMENTS[frame.device.type]:
        return job
    from wirelap.projection.cellwise.fusing.attempt import fuse  # which is slow to import

    # Two bright cells, since on zeros a wrong kernel might agree with `fn`.
    stride = cells // FUSE_CELLS
    rows, brightness = job.entries.rows[:, ::stride].long(), frame.detach().abs().sum((0, 2))
    chosen = brightness[rows].prod(0).topk(2).indices
    examples = [job.layout.unfold(frame[:, plane].to(job.dtype)) for plane in rows[:, chosen]]
    if job.features is not None:
        examples.append(job.features[chosen * stride])
    if (fused := fuse(job.fn, examples, job.dim)) is None:
        return job
    frame = fused.source.arranged(job.layout.unfold(frame))
    layout = Layout(frame.shape[:2], frame.shape[3:])
    block = blocks.fused_length(cells, fused.per_cell, frame.is_cpu)
    frame, hollow = layout.fold(frame), replace(fused, evaluates=False)
    return replace(job, fn=fused, hollow=hollow, layout=layout, frame=frame, block=block)


def _cut(job: Job) -> tuple[Block, list[Tensor], int]:
    """A function that runs any one block, each block's rows, and the blocks' length."""
    entries, on_cpu = job.entries, job.frame.is_cpu
    elements = blocks.CPU_BLOCK if on_cpu else blocks.LARGE_BLOCK
    length = job.block or blocks.block_length(entries.cells, job.per_cell, elements)
    plans = plan_of(entries.rows, entries.span).derived(blocks.compact_blocks, length)
    period = max(1, (FUSED_RELEASE if job.fused else RELEASE) // max(1, length * job.per_cell))

    def guarded(*arguments: Tensor) -> Values:
        with NoBatchNorm():
            return job.fn(*arguments)

    def block(number: int, local: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        if on_cpu and number % period == period - 1:
            heap.release()
        run = job.run if number or job.fused else replace(job, fn=guarded).run
        return run(plans[number][1].entries, number * length, local, *rest)

    return block, [rows for rows, _ in plans], length


def _replayed(job: Job, original: Callable[[Tensor], Tensor]) -> Outcome | None:
    job = _fused(job)
    replay = Replay(*_cut(job), (job.frame, job.features, job.weights))
    return replay.forward(Collector(job.entries.size, job.reduce), original)


def _checkpointed(job: Job) -> Outcome:
    """Keep a graph for each block: only so can a custom Function reach into a larger graph."""
    block, all_rows, length = _cut(job)

    def borrowing(number: int, frame: Tensor, *rest: Any) -> tuple[Any, ...]:
        frame, local = borrow(frame, all_rows[number])
        return frame, *block(number, local, *rest)

    frame, pieces = job.frame, blocks.pieces_of(job.features, job.weights, length)
    collector = Collector(job.entries.size, job.reduce)
    for number, rows in enumerate(all_rows):
        frame, value, tally, example = recomputed(borrowing, number, frame, *next(pieces))
        collector.add(rows, Partial(value, tally))
    return collector.total, example


def run(job: Job) -> Outcome:
    """Take the cheapest way that reaches all the tensors in `fn`'s closure."""
    apart = StandIns(job.fn)
    return (
        _replayed(job, lambda leaf: leaf)
        or _replayed(replace(job, fn=apart), apart.original)
        or _checkpointed(job)
    )
