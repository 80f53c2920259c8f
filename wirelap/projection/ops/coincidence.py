"""MP2 and MP3 with their derivatives, for `Projector.coincidence`.

For each channel, MP2 reduces over its cells the product of their other two channels, and MP3 is the
channel's own value times that. With `combine="sum"`, sums take the place of both products. Nothing
is stored for each cell. A backend's shortcut gives both results at once; otherwise they are
composed of the primitives `pair` and `pair_extremes`.
"""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection import operators, pages
from wirelap.projection.ops import linear
from wirelap.projection.pages import room
from wirelap.projection.plan import Entries

_COMBINE: dict[str, Any] = {"prod": torch.mul, "sum": torch.add}


def _extremes(entries: Entries, frame: Tensor, combine: str) -> tuple[Tensor, Tensor]:
    """Each row's greatest pair; and the same, but the least product where the row is negative."""
    size, count = entries.size, 2 if combine == "prod" else 1
    if not linear.differentiated(entries, frame):
        both = operators.pair_extremes(entries, frame, False, combine)
        return both.narrow(1, 0, size).contiguous(), both.narrow(1, (count - 1) * size, size)
    # Combining the winners' rows again gives every derivative. Each result has its own `take`, so
    # that one which is not used costs nothing in backward.
    winners = operators.pair_extremes(entries, frame.detach(), True, combine)
    rows = (linear.take(frame, winners.narrow(1, 2 * i * size, 2 * size)) for i in range(count))
    found = [_COMBINE[combine](*both.split_with_sizes([size, size], 1)) for both in rows]
    return found[0], found[-1]


class _Amax(torch.autograd.Function):
    """An amax coincidence by the backend's shortcuts.

    For products, only backward looks for the winners. For sums, forward has `noted` them.
    """

    @staticmethod
    def forward(ctx: Any, frame: Tensor, entries: Entries, combine: str, kernel: Any) -> Any:
        ctx.entries, ctx.combine = entries, combine
        noted = pages.empty(frame, frame.shape, torch.int32) if combine == "sum" else None
        ctx.save_for_backward(frame, noted)
        ctx.set_materialize_grads(False)
        return kernel(entries.plan, frame, "amax", combine, noted)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> linear.Gradients:
        entries, (frame, noted) = ctx.entries, ctx.saved_tensors
        if all(grad is None for grad in grads):
            return None, None, None, None
        if kernel := operators.shortcuts(entries, frame, *grads).coincidence_gradient:
            return kernel(entries.plan, frame, *grads, ctx.combine, noted), None, None, None
        # For a second derivative or a transform, differentiate the composed results instead.
        with torch.enable_grad():
            mp2, factor = _extremes(entries, frame, ctx.combine)
            results = mp2, _COMBINE[ctx.combine](_without_gaps(entries, frame), factor)
        used = {y: grad for y, grad in zip(results, grads, strict=True) if grad is not None}
        again = torch.is_grad_enabled()
        (total,) = torch.autograd.grad([*used], frame, [*used.values()], create_graph=again)
        return total, None, None, None


def _at_once(entries: Entries, frame: Tensor, reduce: str, combine: str) -> Any:
    """`mp2` and `mp3` from one kernel; or None if the backend has none that will do."""
    if reduce == "mean" or not entries.cells:
        return None
    if kernel := operators.shortcuts(entries, frame).mp2_and_mp3:
        return kernel(entries.plan, frame, reduce, combine)
    if reduce != "amax" or not frame.requires_grad:
        return None
    kernel = operators.shortcuts(entries, frame.detach()).mp2_and_mp3
    # Backward reads a copy, so that `x += coincidence(x).mp2` keeps its gradient.
    return kernel and _Amax.apply(pages.copied(frame), entries, combine, kernel)


def _composed(entries: Entries, frame: Tensor, reduce: str, combine: str) -> tuple[Tensor, Tensor]:
    """`mp2`, and what the frame is combined with to give `mp3`."""
    if reduce == "amax":
        return _extremes(entries, frame, combine)
    total = linear.pair(entries, frame)
    if reduce == "mean":
        total = torch.div(total, operators.counts(entries).clamp_min(1), out=room(frame))
    return total, total


def _without_gaps(entries: Entries, frame: Tensor) -> Tensor:
    """The frame, with 0 in the rows that have no cells."""
    return torch.where(operators.counts(entries) == 0, frame.new_zeros(()), frame, out=room(frame))


def of_floats(
    entries: Entries, frame: Tensor, reduce: str, exclusive: bool, combine: str, gaps: bool
) -> tuple[Tensor, Tensor]:
    """`gaps` says whether any row has no cells. Such a row gets 0 whatever it holds, even NaN."""
    both = _at_once(entries, frame, reduce, combine)
    own = _without_gaps(entries, frame) if gaps and (exclusive or both is None) else frame
    if both is not None:
        mp2, mp3 = both
    else:
        mp2, factor = _composed(entries, frame, reduce, combine)
        mp3 = _COMBINE[combine](own, factor, out=room(frame))
    if exclusive:
        rest = torch.sub(frame.new_ones(()), own, out=room(frame))
        mp2 = torch.mul(mp2, rest, out=room(frame))
    return mp2, mp3


def of_hits(entries: Entries, hits: Tensor, exclusive: bool) -> tuple[Tensor, Tensor]:
    mp2 = operators.pair(entries, hits, None)
    return mp2 & ~hits if exclusive else mp2, mp2 & hits
