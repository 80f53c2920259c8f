"""Going through the blocks of cells with ordinary autograd, changing no tensor in place.

`torch.compile`, `torch.export`, `torch.func` and `wl.portable` can follow this, as they cannot
`replay.py`. Each block gets the whole frame, so the blocks are few and large.
"""

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from wirelap.projection.backends import reference
from wirelap.projection.cellwise.blocks import LARGE_BLOCK, block_length, pieces_of
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.ops.scatter import Partial, merged


def run(job: Job, otherwise: Any = None) -> Outcome:
    """Reduce all the cells. If a compiler gives up on this function, call `otherwise(job)`."""
    if otherwise is not None and not is_compiling():
        outcome: Outcome = otherwise(job)
        return outcome
    entries = job.entries
    length = job.block or (
        reference.BLOCK
        if entries.portable
        else block_length(entries.cells, job.per_cell, LARGE_BLOCK)
    )
    total, pieces = None, pieces_of(job.features, job.weights, length)
    for start in range(0, max(entries.cells, 1), length):
        block = entries.of_cells(start, min(start + length, entries.cells))
        args: tuple[Any, ...] = (job.fn, block, start, job.frame, *next(pieces))
        # A compiler repeats the operators that it traced. Without one, `fn` would be called again.
        if otherwise is not None and torch.is_grad_enabled():
            value, tally, example = checkpoint(job.run, *args, use_reentrant=False)
        else:
            value, tally, example = job.run(*args)
        part = Partial(value, tally)
        total = part if total is None else merged(total, part, job.reduce)
    assert total is not None
    return total, example
