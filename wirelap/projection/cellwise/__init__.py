"""A function of each cell's three channels, run block by block and recomputed in backward."""

from collections.abc import Callable

from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection import arguments, torch_private
from wirelap.projection.arguments import Layout, Values
from wirelap.projection.cellwise import compact, whole
from wirelap.projection.cellwise.job import Job
from wirelap.projection.cellwise.norms import check_module
from wirelap.projection.ops.scatter import finished
from wirelap.projection.plan import Entries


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
    check_module(fn)
    _check_features(entries, features)
    mask = None if mask is None else _checked_mask(entries, mask, layout)
    weights = arguments.weights_for(entries, weights, frame.dtype)
    if block is not None and not (isinstance(block, int) and block > 0):
        raise InputError(f"block must be a whole number of cells, at least 1, not {block!r}")

    folded = arguments.widened(layout.fold(frame))
    job = Job(fn, entries, dim, layout, frame.dtype, folded, features, weights, mask, reduce, block)
    traced = entries.portable or not torch_private.plain([frame]) or torch_private.transformed()
    total, example = whole.run(job) if traced else compact.run(job)
    out = arguments.cast(finished(total, reduce), arguments.result_type(example, reduce))
    return arguments.layout_of("result", example, dim, 0, "cells").unfold(out)
