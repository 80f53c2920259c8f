"""A function of each cell's three channels, run block by block and recomputed in backward."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from wirelap.errors import InputError
from wirelap.projection import arguments, heap, linear, modes
from wirelap.projection.arguments import Layout, Values
from wirelap.projection.backends import reference
from wirelap.projection.blocks import block_length, compact_blocks, pieces_of
from wirelap.projection.plan import Entries, plan_of
from wirelap.projection.reducing import Partial, finished, merged, partial
from wirelap.projection.replay import Replay
from wirelap.projection.rowwise import Collector, borrow

if TYPE_CHECKING:
    from wirelap.projection.fusing.fused import Fused

# Elements in each argument of `fn`: on a CPU, what lets a small network stay in the cache.
CPU_BLOCK = 2**17
# A compiler unrolls the blocks, so it gets few; a GPU needs as many elements to hide its launches.
LARGE_BLOCK = 2**24
# Elements in all the arguments and results of a fused `fn`, which has no others.
FUSED_BLOCK = 2**23
# Fusing costs about 10 ms a call, and as much as some hundred cells; smaller jobs do without.
FUSE_CELLS, FUSE_ELEMENTS = 1024, 2**21

# Elements, counted alike, after which the heap's holes are given back.
RELEASE = 2**22

_BATCH_NORM = (
    "cellwise refuses a batch norm that uses the batch's statistics, since they would depend on "
    "the blocking; put it in eval mode with running statistics, or use LayerNorm"
)


class _NoBatchNorm(TorchFunctionMode):
    """Finds a batch norm that a plain function hides in its closure."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.batch_norm and (kwargs or {}).get("training"):
            raise InputError(_BATCH_NORM)
        return func(*args, **(kwargs or {}))


def _check_function(fn: Callable[..., Values]) -> None:
    for module in fn.modules() if isinstance(fn, nn.Module) else ():
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and (module.training or module.running_mean is None):
            raise InputError(_BATCH_NORM)


@dataclass
class _Job:
    """What all the blocks of one call share."""

    fn: Callable[..., Values]
    dim: int
    layout: Layout
    dtype: torch.dtype
    reduce: str
    mask: Tensor | None
    fused: bool = False

    def run(
        self, entries: Entries, start: int, frame: Tensor, features: Any, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Reduce one block. The last result has no elements: it shows `fn`'s type and axes."""
        planes = [
            self.layout.unfold(linear.gather(entries.of_plane(k), frame, dtype=self.dtype))
            for k in range(entries.planes)
        ]
        values = self.fn(*planes) if features is None else self.fn(*planes, features)
        sources, layout = arguments.checked_sources(
            entries, self.dim, values, weights, None, "the result of fn"
        )
        if self.mask is not None:
            mask = arguments.mask_for(entries, self._mask_of(start, entries.cells, layout), layout)
            sources = [source._replace(mask=mask) for source in sources]
        total = partial(sources, self.reduce)
        return total.value, total.tally, sources[0].values.new_empty(layout.shape(0))

    def _mask_of(self, start: int, cells: int, layout: Layout) -> Tensor:
        assert self.mask is not None
        axis = -1 - len(layout.after)
        if self.mask.ndim < -axis or self.mask.shape[axis] == 1:
            return self.mask
        return self.mask.narrow(axis, start, cells)


def _recomputed(run: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _run_compact(
    job: _Job, entries: Entries, frame: Tensor, length: int, features: Any, weights: Any
) -> tuple[Partial, Tensor]:
    """Let each block touch its own rows only, so that small blocks cost no more than large."""
    blocks = plan_of(entries.rows, entries.span).derived(compact_blocks, length)
    period = max(1, RELEASE // max(1, length * frame.shape[0] * frame.shape[2]))

    def run(number: int, local: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        if local.is_cpu and not job.fused and number % period == period - 1:
            heap.release()
        with _NoBatchNorm() if number == 0 else nullcontext():
            return job.run(blocks[number][1].entries, number * length, local, *rest)

    replay = Replay(run, [rows for rows, _ in blocks], length, (frame, features, weights))
    if result := replay.forward(Collector(entries.size, job.reduce)):
        return result

    # `fn` uses a tensor from a larger graph, which only a graph for each block can reach.
    def borrowing(number: int, frame: Tensor, *rest: Any) -> tuple[Any, ...]:
        frame, local = borrow(frame, blocks[number][0])
        return frame, *run(number, local, *rest)

    collector, pieces = Collector(entries.size, job.reduce), pieces_of(features, weights, length)
    for number, (rows, _) in enumerate(blocks):
        frame, value, tally, example = _recomputed(borrowing, number, frame, *next(pieces))
        collector.add(rows, Partial(value, tally))
    return collector.total, example


def _run_whole(
    job: _Job, entries: Entries, frame: Tensor, length: int, features: Any, weights: Any
) -> tuple[Partial, Tensor]:
    """Give each block the whole frame and mutate nothing, as tracers and transforms need."""
    total, pieces = None, pieces_of(features, weights, length)
    for start in range(0, max(entries.cells, 1), length):
        block = entries.of_cells(start, min(start + length, entries.cells))
        args: tuple[Any, ...] = (block, start, frame, *next(pieces))
        direct = entries.portable or modes.transformed()
        value, tally, example = job.run(*args) if direct else _recomputed(job.run, *args)
        part = Partial(value, tally)
        total = part if total is None else merged(total, part, job.reduce)
    assert total is not None
    return total, example


def _fused(job: _Job, entries: Entries, frame: Tensor, features: Tensor | None) -> "Fused | None":
    if entries.cells < FUSE_CELLS or entries.cells * frame[:, 0].numel() < FUSE_ELEMENTS:
        return None
    from wirelap.projection.fusing.translating import fuse  # which imports Numba, slowly

    # Two bright cells, since on zeros a wrong kernel might agree with `fn`.
    stride = entries.cells // FUSE_CELLS
    rows, brightness = entries.rows[:, ::stride].long(), frame.detach().abs().sum((0, 2))
    chosen = brightness[rows].prod(0).topk(2).indices
    examples = [job.layout.unfold(frame[:, plane].to(job.dtype)) for plane in rows[:, chosen]]
    if features is not None:
        examples.append(features[chosen * stride])
    with _NoBatchNorm():
        return fuse(job.fn, examples, job.dim)


def _prepared(
    job: _Job, entries: Entries, frame: Tensor, features: Tensor | None, compact: bool
) -> tuple[_Job, int]:
    """The job, fused if it can be, and the length of its blocks."""
    if entries.portable:
        return job, reference.BLOCK
    per_cell = frame.shape[0] * frame.shape[2]
    if not (compact and frame.is_cpu):
        return job, block_length(entries.cells, per_cell, LARGE_BLOCK)
    if fused := _fused(job, entries, frame, features):
        return replace(job, fn=fused, fused=True), block_length(
            entries.cells, fused.per_cell, FUSED_BLOCK
        )
    return job, block_length(entries.cells, per_cell, CPU_BLOCK)


def _check_features(entries: Entries, features: Tensor | None) -> None:
    if features is not None:
        arguments.check_tensor("cell_features", features, entries, None)
        arguments.layout_of("cell_features", features, 0, entries.cells, "cells")


def _checked_mask(entries: Entries, mask: Tensor, layout: Layout) -> Tensor:
    """Check the cell axis only: the others depend on what `fn` returns."""
    mask, axis = arguments.along_cells(entries, mask, layout), -1 - len(layout.after)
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
    _check_function(fn)
    _check_features(entries, features)
    mask = None if mask is None else _checked_mask(entries, mask, layout)
    weights = arguments.weights_for(entries, weights, frame.dtype)
    if block is not None and not (isinstance(block, int) and block > 0):
        raise InputError(f"block must be a whole number of cells, at least 1, not {block!r}")

    compact = not entries.portable and modes.plain([frame]) and not modes.transformed()
    job = _Job(fn, dim, layout, frame.dtype, reduce, mask)
    folded = arguments.widened(layout.fold(frame))
    job, length = (job, block) if block else _prepared(job, entries, folded, features, compact)
    run = _run_compact if compact else _run_whole
    total, example = run(job, entries, folded, length, features, weights)
    out = arguments.cast(finished(total, reduce), arguments.result_type(example, reduce))
    return arguments.layout_of("result", example, dim, 0, "cells").unfold(out)
