"""Blocks that each get the whole frame and mutate nothing, as tracers and transforms need."""

from typing import Any

from wirelap.projection import torch_private
from wirelap.projection.backends import reference
from wirelap.projection.cellwise.blocks import LARGE_BLOCK, block_length, pieces_of
from wirelap.projection.cellwise.job import Job, Outcome, recomputed
from wirelap.projection.ops.scatter import Partial, merged


def run(job: Job) -> Outcome:
    entries = job.entries
    length = job.block or (
        reference.BLOCK
        if entries.portable
        else block_length(entries.cells, job.per_cell, LARGE_BLOCK)
    )
    total, pieces = None, pieces_of(job.features, job.weights, length)
    for start in range(0, max(entries.cells, 1), length):
        block = entries.of_cells(start, min(start + length, entries.cells))
        args: tuple[Any, ...] = (block, start, job.frame, *next(pieces))
        direct = entries.portable or torch_private.transformed()
        value, tally, example = job.run(*args) if direct else recomputed(job.run, *args)
        part = Partial(value, tally)
        total = part if total is None else merged(total, part, job.reduce)
    assert total is not None
    return total, example
