"""There and back in one pass: what the other two planes say about each channel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection import linear, modes, operators
from wirelap.projection.plan import Entries

LARGE = 2**22  # elements, from about which malloc maps new pages for every tensor


class Coincidence(NamedTuple):
    """With p the product of a cell's other two channels: `reduce(p)` and `reduce(frame * p)`."""

    mp2: Tensor
    mp3: Tensor


def _room(like: Tensor) -> Tensor | None:
    """Memory for a large result, where torch takes an `out`. NumPy's has huge pages, without
    which the page faults of one product outlast a sparse frame's pairs."""
    if not (modes.plain([like]) and like.numel() >= LARGE and like.is_cpu) or modes.tracked(like):
        return None
    return torch.from_numpy(np.empty_like(like.numpy(force=True), order="C"))


def _extremes(entries: Entries, frame: Tensor) -> tuple[Tensor, Tensor]:
    size = entries.size
    if not linear.differentiated(entries, frame):
        both = operators.pair_extremes(entries, frame, False)
        return both.narrow(1, 0, size).contiguous(), both.narrow(1, size, size)
    winners = operators.pair_extremes(entries, frame.detach(), True)
    # Apart, so that a result that is not used costs nothing in backward.
    high, chosen = (
        linear.take(frame, rows).unflatten(1, (2, size)).unbind(1)
        for rows in (winners[:, : 2 * size], winners[:, 2 * size :])
    )
    return high[0] * high[1], chosen[0] * chosen[1]


def of_floats(
    entries: Entries, frame: Tensor, reduce: str, exclusive: bool, gaps: bool
) -> Coincidence:
    """`gaps` says whether any row has no cells. Such a row gets 0 whatever it holds, even NaN."""
    if reduce == "amax":
        mp2, factor = _extremes(entries, frame)
    else:
        mp2 = factor = linear.pair(entries, frame)
    if reduce == "mean":
        mp2 = factor = torch.div(mp2, operators.counts(entries).clamp_min(1), out=_room(frame))
    if gaps:
        empty = operators.counts(entries) == 0
        frame = torch.where(empty, frame.new_zeros(()), frame, out=_room(frame))
    if exclusive:
        rest = torch.sub(frame.new_ones(()), frame, out=_room(frame))
        mp2 = torch.mul(mp2, rest, out=_room(frame))
    return Coincidence(mp2, torch.mul(frame, factor, out=_room(frame)))


def of_hits(entries: Entries, hits: Tensor, exclusive: bool) -> Coincidence:
    mp2 = operators.pair(entries, hits, None)
    return Coincidence(mp2 & ~hits if exclusive else mp2, mp2 & hits)
