"""There and back in one pass: what the other two planes say about each channel."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection import operators, torch_private
from wirelap.projection.ops import linear
from wirelap.projection.plan import Entries

LARGE = 2**22  # elements, from about which malloc maps new pages for every tensor


class Coincidence(NamedTuple):
    """With p the product of a cell's other two channels: `reduce(p)` and `reduce(frame * p)`."""

    mp2: Tensor
    mp3: Tensor


def _room(like: Tensor) -> Tensor | None:
    """Memory for a large result, where torch takes an `out`. NumPy's has huge pages, without
    which the page faults of one product outlast a sparse frame's pairs."""
    if not (
        torch_private.plain([like]) and like.numel() >= LARGE and like.is_cpu
    ) or torch_private.tracked(like):
        return None
    return torch.from_numpy(np.empty_like(like.numpy(force=True), order="C"))


def _winners(entries: Entries, frame: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For `mp2` and for `mp3`: the winning cells' other rows, stacked, and the values of each."""
    size, winners = entries.size, operators.pair_extremes(entries, frame.detach(), True)
    # Apart, so that a result that is not used costs nothing in backward.
    found = []
    for rows in (winners[:, : 2 * size], winners[:, 2 * size :]):
        a, b = linear.take(frame, rows).unflatten(1, (2, size)).unbind(1)
        found.append((rows, a, b))
    return found


def _extremes(entries: Entries, frame: Tensor) -> tuple[Tensor, Tensor]:
    if linear.differentiated(entries, frame):
        high, chosen = (a * b for _, a, b in _winners(entries, frame))
        return high, chosen
    both, size = operators.pair_extremes(entries, frame, False), entries.size
    return both.narrow(1, 0, size).contiguous(), both.narrow(1, size, size)


class _Amax(torch.autograd.Function):
    """For a backend that has kernels for both ways. Only backward looks for the winners."""

    @staticmethod
    def forward(ctx: Any, frame: Tensor, entries: Entries, kernel: Any) -> Any:
        ctx.entries = entries
        ctx.save_for_backward(frame)
        ctx.set_materialize_grads(False)
        return kernel(frame, "amax")

    @staticmethod
    def backward(ctx: Any, to_mp2: Tensor | None, to_mp3: Tensor | None) -> linear.Gradients:
        entries, (frame,) = ctx.entries, ctx.saved_tensors
        if kernel := operators.shortcut("coincidence_gradient", entries, frame, to_mp2, to_mp3):
            return kernel(frame, to_mp2, to_mp3), None, None
        # The same from primitives, for a second derivative or a transform.
        winners, total = _winners(entries, frame), torch.zeros_like(frame)
        if to_mp3 is not None:
            total = _without_gaps(entries, to_mp3 * (winners[1][1] * winners[1][2]))
            to_mp3 = to_mp3 * _without_gaps(entries, frame)
        for grad, (rows, a, b) in zip((to_mp2, to_mp3), winners, strict=True):
            if grad is not None:
                total = total + linear.route(torch.cat([grad * b, grad * a], 1), rows, entries.size)
        return total, None, None


def _at_once(entries: Entries, frame: Tensor, reduce: str) -> Any:
    """`mp2` and `mp3` from one kernel; or None if the backend has none that will do."""
    if reduce == "mean" or not entries.cells:
        return None
    if kernel := operators.shortcut("coincidence", entries, frame):
        return kernel(frame, reduce)
    if reduce != "amax" or not frame.requires_grad:
        return None
    kernel = operators.shortcut("coincidence", entries, frame.detach())
    # Backward reads a copy, so that `x += coincidence(x).mp2` keeps its gradient.
    return kernel and _Amax.apply(frame.clone(), entries, kernel)  # type: ignore[no-untyped-call]


def _composed(entries: Entries, frame: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """`mp2`, and what the frame is multiplied by to give `mp3`."""
    if reduce == "amax":
        return _extremes(entries, frame)
    total = linear.pair(entries, frame)
    if reduce == "mean":
        total = torch.div(total, operators.counts(entries).clamp_min(1), out=_room(frame))
    return total, total


def _without_gaps(entries: Entries, frame: Tensor) -> Tensor:
    return torch.where(operators.counts(entries) == 0, frame.new_zeros(()), frame, out=_room(frame))


def of_floats(
    entries: Entries, frame: Tensor, reduce: str, exclusive: bool, gaps: bool
) -> tuple[Tensor, Tensor]:
    """`gaps` says whether any row has no cells. Such a row gets 0 whatever it holds, even NaN."""
    both = _at_once(entries, frame, reduce)
    own = _without_gaps(entries, frame) if gaps and (exclusive or both is None) else frame
    if both is not None:
        mp2, mp3 = both
    else:
        mp2, factor = _composed(entries, frame, reduce)
        mp3 = torch.mul(own, factor, out=_room(frame))
    if exclusive:
        rest = torch.sub(frame.new_ones(()), own, out=_room(frame))
        mp2 = torch.mul(mp2, rest, out=_room(frame))
    return mp2, mp3


def of_hits(entries: Entries, hits: Tensor, exclusive: bool) -> tuple[Tensor, Tensor]:
    mp2 = operators.pair(entries, hits, None)
    return mp2 & ~hits if exclusive else mp2, mp2 & hits
