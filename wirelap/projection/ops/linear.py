"""The primitives that are linear in each argument, with derivatives of every order.

Gather, scatter and dot are the three derivatives of one sum, `frame * weights * values` over the
entries, so each one's backward is the other two. The backward of `pair` is `pair` again, and `take`
and `route` are each other's. The other files of `ops`, and `cellwise`, build on these.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wirelap.projection import operators
from wirelap.projection.backends import accumulator
from wirelap.projection.plan import Entries, entries_of
from wirelap.projection.torch_private import applied, tracked

Span = Sequence[int]
Gradients = tuple[Tensor | None, ...]


class Function(torch.autograd.Function):
    """The base of our autograd functions. They take `Entries` apart, as (index, span), since torch
    follows only tensors and numbers."""

    generate_vmap_rule = True


class _OfTheSum(Function):
    """Gather, scatter or dot. Of frame, weights and values, x and y are the two that it takes."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        # Saved as a tensor, the index would make a checkpoint recompute the whole of its function.
        ctx.index, ctx.span, x, y, mask = inputs[:5]
        ctx.dtypes = x.dtype, None if y is None else y.dtype
        needs_x, needs_y = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(x if needs_y else None, y if needs_x else None, mask)


def _kept(ctx: Any) -> tuple[Any, ...]:
    """The entries, x, y and the mask; then whether x and y need gradients."""
    return entries_of(ctx.index, ctx.span), *ctx.saved_tensors, *ctx.needs_input_grad[2:4]


class _Gather(_OfTheSum):
    @staticmethod
    def forward(
        index: Tensor,
        span: Span,
        frame: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        return operators.gather(entries_of(index, span), frame, weights, mask, "sum", dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        entries, frame, weights, mask, needs_frame, needs_weights = _kept(ctx)
        to_frame = scatter(entries, grad, weights, mask, ctx.dtypes[0]) if needs_frame else None
        to_weights = dot(entries, frame, grad, mask) if needs_weights else None
        return None, None, to_frame, to_weights, None, None


class Scatter(_OfTheSum):
    @staticmethod
    def forward(
        index: Tensor,
        span: Span,
        values: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        dtype: torch.dtype | None,
    ) -> Tensor:
        entries = entries_of(index, span)
        return operators.scatter(entries, values, weights, mask, "sum", 0.0, False, dtype=dtype)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        entries, values, weights, mask, needs_values, needs_weights = _kept(ctx)
        to_values = gather(entries, grad, weights, mask, ctx.dtypes[0]) if needs_values else None
        to_weights = dot(entries, grad, values, mask) if needs_weights else None
        return None, None, to_values, to_weights, None, None


class _Dot(_OfTheSum):
    @staticmethod
    def forward(
        index: Tensor, span: Span, frame: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:
        return operators.dot(entries_of(index, span), frame, values, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        entries, frame, values, mask, needs_frame, needs_values = _kept(ctx)
        to_frame = scatter(entries, values, grad, mask) if needs_frame else None
        to_values = gather(entries, frame, grad, mask, ctx.dtypes[1]) if needs_values else None
        return None, None, to_frame, to_values, None


class _Pair(Function):
    @staticmethod
    def forward(index: Tensor, span: Span, frame: Tensor, other: Tensor | None) -> Tensor:
        return operators.pair(entries_of(index, span), frame, other)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        index, ctx.span, frame, other = inputs
        ctx.save_for_backward(index, frame, other)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        index, frame, other = ctx.saved_tensors
        entries = entries_of(index, ctx.span)
        if other is None:
            return None, None, pair(entries, frame, grad), None
        return None, None, pair(entries, other, grad), pair(entries, frame, grad)


class _Take(Function):
    @staticmethod
    def forward(source: Tensor, targets: Tensor) -> Tensor:
        if source.shape[1] == 0:
            return torch.zeros_like(targets, dtype=source.dtype)
        return source.gather(1, targets.clamp_min(0).long()).masked_fill(targets < 0, 0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.size = inputs[0].shape[1]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return route(grad, ctx.saved_tensors[0], ctx.size), None


class _Route(Function):
    @staticmethod
    def forward(values: Tensor, targets: Tensor, size: int) -> Tensor:
        return operators.route(values, targets, size)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return take(grad, ctx.saved_tensors[0]), None, None


def differentiated(entries: Entries, *tensors: Tensor | None) -> bool:
    """Whether a call needs our derivatives. A portable one is differentiated by torch itself."""
    return not entries.portable and tracked(*tensors)


def apply(function: Any, entries: Entries, *args: Any) -> Tensor:
    """Call a `Function` on entries."""
    result: Tensor = applied(function, entries.rows, entries.span, *args)
    return result


def gather(
    entries: Entries,
    frame: Tensor,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each cell's sum of its weighted entries."""
    if differentiated(entries, frame, weights):
        return apply(_Gather, entries, frame, weights, mask, dtype or frame.dtype)
    return operators.gather(entries, frame, weights, mask, "sum", dtype or frame.dtype)


def scatter(
    entries: Entries,
    values: Tensor,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each row's sum of its weighted entries, in float32 or float64 unless `dtype` has 16 bits."""
    if differentiated(entries, values, weights):
        return apply(Scatter, entries, values, weights, mask, dtype)
    return operators.scatter(entries, values, weights, mask, "sum", 0.0, False, dtype=dtype)[0]


def dot(entries: Entries, frame: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The gradient of the weights, (K, N)."""
    return apply(_Dot, entries, frame.to(accumulator(frame.dtype)), values, mask)


def pair(entries: Entries, frame: Tensor, other: Tensor | None = None) -> Tensor:
    """Each row's sum over its cells of the product of their other two rows."""
    if differentiated(entries, frame, other):
        return apply(_Pair, entries, frame, other)
    return operators.pair(entries, frame, other)


def take(source: Tensor, targets: Tensor) -> Tensor:
    """`source[b, targets[b, i, a], a]`, or 0 for a target of -1, with a reproducible gradient."""
    result: Tensor = applied(_Take, source, targets)
    return result


def route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    """The way back from `take`: add each value to its target among `size` rows."""
    if not tracked(values):
        return operators.route(values, targets, size)
    result: Tensor = applied(_Route, values, targets, size)
    return result
