"""Scatter by sum, mean, amax or amin, of one tensor or of one for each plane.

`PersistentIndex` calls `reduced`. Where the entries come in parts (plane by plane, or in the blocks
of `cellwise`), each part is reduced by `partial`, the parts are `merged`, and the total is
`finished`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wirelap.projection import operators, torch_private
from wirelap.projection.backends import NEUTRAL, accumulator, beats, unexpanded
from wirelap.projection.ops import linear
from wirelap.projection.ops.gather import planes_of
from wirelap.projection.plan import Entries, entries_of

REDUCES = ("sum", "mean", "amax", "amin")


class Source(NamedTuple):
    """Values (before, N, after) and the entries that they are sent along."""

    entries: Entries
    values: Tensor
    weights: Tensor | None
    mask: Tensor | None


class Partial(NamedTuple):
    """A reduction of some of the entries, (before, size, after).

    `tally` counts the entries of a mean. For amax and amin it numbers the winner, or is -1.
    """

    value: Tensor
    tally: Tensor | None


def sources_of(
    entries: Entries,
    values: Tensor | Sequence[Tensor | None],
    weights: Tensor | None,
    mask: Tensor | None,
) -> list[Source]:
    if isinstance(values, Tensor):
        return [Source(entries, values, weights, mask)]
    return [
        Source(entries.of_plane(k), plane, planes_of(weights, k, k + 1), mask)
        for k, plane in enumerate(values)
        if plane is not None
    ]


def absorb(out: Tensor, new: Tensor, reduce: str, portable: bool) -> Tensor:
    """Reduce `new` into `out`, in place."""
    if reduce == "sum":
        return out.add_(new)
    if portable or torch_private.tracked(out, new) or not torch_private.plain((out, new)):
        return out.copy_(torch.where(beats(new, out, reduce), new, out))
    # Several times faster, but it would split the gradient of a tie.
    return (torch.maximum if reduce == "amax" else torch.minimum)(out, new, out=out)


def count(entries: Entries, mask: Tensor | None) -> Tensor:
    """Each row's unmasked entries, counted once for all the columns that share their mask."""
    if mask is None:
        return operators.counts(entries)
    mask = mask if entries.portable else unexpanded(mask, keep=1)
    # float32 counts exactly up to 2^24.
    exact = torch.float32 if entries.planes * entries.cells <= 2**24 else torch.float64
    ones = mask.new_ones((), dtype=exact).expand(mask.shape)
    return linear.scatter(entries, ones, None, mask).long()


class _Extreme(linear.Function):
    """An amax or amin without weights, and its winners."""

    @staticmethod
    def forward(
        index: Tensor,
        span: linear.Span,
        values: Tensor,
        mask: Tensor | None,
        reduce: str,
        empty: float,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor]:
        args = entries_of(index, span), values, None, mask, reduce, empty, True
        value, winners = operators.scatter(*args, dtype=dtype)
        return value, winners

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.span, ctx.dtype = inputs[1], inputs[2].dtype
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _winners: Tensor) -> linear.Gradients:
        (_, _, planes, _, cells), (winners,) = ctx.span, ctx.saved_tensors
        targets = winners // planes if planes > 1 else winners
        return None, None, linear.route(grad.to(ctx.dtype), targets, cells), None, None, None, None


def _extreme(
    source: Source, reduce: str, empty: float, numbered: bool, dtype: Any = None
) -> Partial:
    """An amax or amin; with the numbers of the winning entries if `numbered` or differentiated."""
    entries, values, weights, mask = source
    if not linear.differentiated(entries, values, weights):
        found = operators.scatter(
            entries, values, weights, mask, reduce, empty, numbered, dtype=dtype
        )
        return Partial(found[0], found[1] if numbered else None)
    if weights is None:
        return Partial(*linear.apply(_Extreme, entries, values, mask, reduce, empty, dtype))
    fixed = values.detach(), weights.detach()
    _, winners = operators.scatter(entries, *fixed, mask, reduce, empty, True)
    # Reading the winners again is cheap, and gives every derivative.
    value = linear.take(values, winners // entries.planes).to(accumulator(values.dtype))
    weight = linear.take(weights.T.reshape(1, -1, 1), winners.reshape(1, -1, 1))
    return Partial((value * weight.view_as(value)).masked_fill(winners < 0, empty), winners)


def partial(sources: Sequence[Source], reduce: str) -> Partial:
    """Reduce sources that share their cells, in a form that `merged` can take further."""
    total = None
    for source in sources:
        entries, values, weights, mask = source
        if reduce in ("sum", "mean"):
            tally = count(entries, mask) if reduce == "mean" else None
            part = Partial(linear.scatter(entries, values, weights, mask), tally)
        else:
            value, winners = _extreme(source, reduce, NEUTRAL[reduce], numbered=True)
            assert winners is not None
            cell = winners // entries.planes
            part = Partial(value, torch.where(cell < 0, cell, cell + entries.first_cell))
        total = part if total is None else merged(total, part, reduce)
    assert total is not None
    return total


def merged(old: Partial, new: Partial, reduce: str) -> Partial:
    """Join two partial results. A tie goes to the lower cell, and then to `old`."""
    if old.tally is None or new.tally is None:
        return Partial(old.value + new.value, None)
    if reduce == "mean":
        return Partial(old.value + new.value, old.tally + new.tally)
    earlier = (new.tally >= 0) & ((new.tally < old.tally) | (old.tally < 0))
    wins = beats(new.value, old.value, reduce) | (earlier & ~beats(old.value, new.value, reduce))
    return Partial(torch.where(wins, new.value, old.value), torch.where(wins, new.tally, old.tally))


def finished(total: Partial, reduce: str, empty: float = 0.0) -> Tensor:
    """The result, once every part is merged: a mean is divided, and an empty row filled."""
    if total.tally is None:
        return total.value
    if reduce == "mean":
        return total.value / total.tally.clamp_min(1)
    return total.value.masked_fill(total.tally < 0, empty)


def reduced(
    sources: Sequence[Source], reduce: str, empty: float = 0.0, dtype: Any = None
) -> Tensor:
    """Reduce each row's entries. A row that has none gets `empty`.

    The result is float32 or float64, or `dtype` where that saves the caller a pass.
    """
    if len(sources) == 1 and reduce == "sum":
        return linear.scatter(*sources[0], dtype)
    if len(sources) == 1 and reduce in ("amax", "amin"):
        return _extreme(sources[0], reduce, empty, False, dtype).value
    return finished(partial(sources, reduce), reduce, empty)
