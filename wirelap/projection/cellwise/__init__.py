"""`Projector.cellwise`: a user's function of each cell's three channels, in bounded memory.

The result is `scatter(fn(*gather(frame)))`, but no tensor of all the cells is ever made: the cells
are taken in blocks (`blocks.py`, `job.py`). That is right only if `fn` treats each cell on its own,
which `independence.py` tests. Backward computes each block again (`replay.py`), from a record of
what `fn` did (`tape.py`, `recording.py`) or from a kernel that it was compiled into (`fusing/`). A
CPU needs no blocks for such a kernel (`whole.py`). `draws.py` deals out its random numbers.
`eager.py` chooses between those, and `traced.py` serves torch's compilers and transforms.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection import arguments, torch_private
from wirelap.projection.arguments import Layout, Values
from wirelap.projection.cellwise import eager, traced
from wirelap.projection.cellwise.eager import NotFusedWarning
from wirelap.projection.cellwise.independence import check_independence, check_modules
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.cellwise.tape import TAPING
from wirelap.projection.ops.scatter import finished
from wirelap.projection.plan import Entries

__all__ = ["NotFusedWarning", "cellwise"]


def _check_features(entries: Entries, features: Tensor | None) -> None:
    if features is not None:
        arguments.check_tensor("cell_features", features, entries, None)
        arguments.layout_of("cell_features", features, 0, entries.cells, "cells")


def _checked_mask(entries: Entries, mask: Tensor, layout: Layout) -> Tensor:
    """Check the cell axis only: the others depend on what `fn` returns."""
    if arguments.per_cell(entries, mask):
        return mask
    axis = -1 - len(layout.after)
    if mask.ndim >= -axis and mask.shape[axis] != 1:
        arguments.layout_of("mask", mask, axis, entries.cells, "cells")
    if mask.ndim == 1 and layout.after:  # A block of as many cells must not take it for its own.
        return mask[None]
    return mask


def _with_values(job: Job) -> Outcome:
    """Outside a compiler, where `fn` can be tried."""
    frame = job.frame
    # Within another cellwise, whose block bounds the memory; or where `fn` cannot be tested.
    if TAPING.get() or not torch_private.CAN_TAPE:
        return traced.run(replace(job, block=job.entries.cells))
    if not (job.entries.cells and frame.numel()) or frame.is_meta or torch_private.capturing():
        return traced.run(job)
    if job.entries.portable or torch_private.transformed() or not torch_private.ordinary([frame]):
        shares_a_draw = job.tried(check_independence)
        return traced.run(replace(job, block=job.entries.cells) if shares_a_draw else job)
    return eager.run(job)


def _uncompiled(job: Job) -> Outcome:
    # After a graph break, the compiler would go on trying each function that is called.
    compiler = torch_private.compiler_loaded()
    run: Any = torch.compiler.disable(_with_values) if compiler else _with_values
    outcome: Outcome = run(job)
    return outcome


def cellwise(
    entries: Entries,
    dim: int,
    fn: Callable[..., Values],
    frame: Tensor,
    reduce: str,
    features: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    block: int | None,
) -> Tensor:
    layout = arguments.frame_layout("frame", frame, entries, dim)
    _check_features(entries, features)
    mask = None if mask is None else _checked_mask(entries, mask, layout)
    weights = arguments.weights_for(entries, weights, frame.dtype)
    if block is not None and not (isinstance(block, int) and block > 0):
        raise InputError(f"block must be a whole number of cells, at least 1, not {block!r}")

    folded = arguments.widened(layout.fold(frame))
    job = Job(fn, entries, dim, layout, frame.dtype, folded, features, weights, mask, reduce, block)
    if torch.compiler.is_compiling() or torch_private.tracing():
        check_modules(fn)
        recomputes = torch.compiler.is_dynamo_compiling() and not entries.portable
        total, example = traced.run(job, _uncompiled if recomputes else None)
    else:
        total, example = _uncompiled(job)
    out = arguments.cast(finished(total, reduce), arguments.result_type(example, reduce))
    return arguments.layout_of("result", example, dim, 0, "cells").unfold(out)
