"""There and back in one pass: what the other two planes say about each channel."""

from typing import NamedTuple

from torch import Tensor

from wirelap.projection import linear, operators
from wirelap.projection.plan import Entries


class Coincidence(NamedTuple):
    """With p the product of a cell's other two channels: `reduce(p)` and `reduce(frame * p)`."""

    mp2: Tensor
    mp3: Tensor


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
    elif reduce == "mean":
        mp2 = factor = linear.pair(entries, frame) / operators.counts(entries).clamp_min(1)
    else:
        mp2 = factor = linear.pair(entries, frame)
    own = frame.masked_fill(operators.counts(entries) == 0, 0) if gaps else frame
    return Coincidence(mp2 * (1 - own) if exclusive else mp2, own * factor)


def of_hits(entries: Entries, hits: Tensor, exclusive: bool) -> Coincidence:
    mp2 = operators.pair(entries, hits, None)
    return Coincidence(mp2 & ~hits if exclusive else mp2, mp2 & hits)
