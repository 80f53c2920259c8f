"""A fused function on all the cells at once, where a backend can also gather and scatter for it.

There are then no blocks. This file says which frames each input and result of the function's steps
is joined to, forward and backward. On a CPU that is several times as fast as `replay.py`.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from wirelap.projection import arguments, torch_private
from wirelap.projection.arguments import Layout
from wirelap.projection.backends import backend_for, bits_of
from wirelap.projection.backends.steps import Code, Link, Wiring
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.cellwise.replay import attached
from wirelap.projection.ops.scatter import Partial, count

if TYPE_CHECKING:
    from wirelap.projection.cellwise.fusing.kernel import Fused


def serves(job: Job) -> bool:
    """Whatever has a value for each cell must need no gradient, and be the same in every column."""
    return (
        backend_for(job.frame.device).project_steps is not None
        and not torch_private.tracked(job.features, job.weights)
        and (job.mask is None or arguments.per_cell(job.entries, job.mask))
    )


def _planes(fused: "Fused") -> list[list[int]]:
    """The planes to which each of the function's results goes."""
    return [[0, 1, 2]] if fused.given is None else [[k] for k in range(3) if fused.given[k]]


def _gathers(fused: "Fused") -> list[tuple[Link, ...]]:
    return [(Link(frame, k),) for k in range(3) for frame in range(fused.source.features)]


def _scatters(job: Job, fused: "Fused", first: int, won: bool) -> list[tuple[Link, ...]]:
    """Each feature of each result, linked to the frames from `first` on, and then their winners."""
    count, weights = fused.result.features, 3 * (job.weights is not None)

    def link(frame: int, k: int) -> Link:
        weight, mask = k if weights else None, None if job.mask is None else weights
        return Link(frame, k, weight, mask, frame + count if won else None)

    frames = range(first, first + count)
    return [tuple(link(frame, k) for k in planes) for planes in _planes(fused) for frame in frames]


def _projected(
    job: Job, fused: "Fused", code: Code, wiring: Wiring, *frames: Tensor
) -> tuple[Tensor, Tensor]:
    """`wiring` and `frames` lack what the function's arguments and draws need."""
    cells = job.entries.cells
    own = [row for x in (job.weights, job.mask) if x is not None for row in x.view(-1, cells)]
    first = len(own)
    own += () if job.features is None else job.features.reshape(cells, -1).T
    inputs = *_gathers(fused), *range(first, len(own)), *fused.masks.words
    wiring = wiring._replace(inputs=inputs + wiring.inputs)
    project: Any = backend_for(job.frame.device).project_steps
    given = [job.layout.unfold(job.frame), *frames]
    found: tuple[Tensor, Tensor] = project(
        job.entries.plan, code, wiring, fused.constants, given, own, fused.seed
    )
    return found


def _layout(fused: "Fused") -> Layout:
    shape, axis = fused.result.shape, fused.result.cell_axis
    return Layout(shape[:axis], shape[axis + 1 :])


def _backward(fused: "Fused", job: Job, winners: Tensor | None, grad: Tensor) -> list[Any]:
    """The result's gradient comes along the links of forward's scatter, and the frame's goes along
    those of its gather."""
    frames = [grad] if winners is None else [grad, winners.view(grad.dtype)]
    seeds = _scatters(job, fused, fused.source.features, winners is not None)
    each = fused.source.features
    outputs = [x for i, x in enumerate(_gathers(fused)) if fused.wanted[i // each]]
    arranged = (fused.result.arranged(_layout(fused).unfold(x)) for x in frames)
    wiring = Wiring(tuple(seeds), tuple(outputs), "sum")
    stored, summed = _projected(job, fused, fused.backward, wiring, *arranged)
    to_frame = job.layout.fold(stored).contiguous() if outputs else torch.zeros_like(job.frame)
    return [to_frame, None, None, *fused.to_parameters(summed)]


def run(job: Job, fused: "Fused") -> Outcome:
    """Reduce all the cells of a job whose frame `fused.source` has arranged."""
    layout, linear = _layout(fused), job.reduce in ("sum", "mean")
    wiring = Wiring((), tuple(_scatters(job, fused, 0, False)), "sum" if linear else job.reduce)
    with torch.no_grad():
        frames = _projected(job, fused, fused.forward, wiring)[0].split(fused.result.features)
    value, *winners = (layout.fold(fused.result.tensor(x)).contiguous() for x in frames)
    tally = bits_of(winners[0]) if winners else None
    if job.reduce == "mean":
        mask = None if job.mask is None else job.mask[None, :, None]
        counts = [count(job.entries.of_plane(k), mask) for ks in _planes(fused) for k in ks]
        tally = sum(counts[1:], counts[0])
    total = attached(job, fused, Partial(value, tally), partial(_backward, fused))
    return total, value.new_empty(layout.shape(0), dtype=fused.dtype)
