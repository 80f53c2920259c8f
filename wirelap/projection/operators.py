"""The backends' primitives as functions of `Entries`, for `ops` to call.

Each is also registered as a torch operator, `torch.ops.wirelap.NAME`, so that compile, export and
vmap can see it. A call that none of them is watching goes straight to the backend, and a portable
one to `reference`. The operators have no derivatives: `ops` supplies those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends import Backend, accumulator, backend_for, reference
from wirelap.projection.nested import tree_map
from wirelap.projection.plan import Entries, Plan, cut, entries_of, plan_of
from wirelap.projection.torch_private import plain, tracked

_library = torch.library.Library("wirelap", "DEF")


def _like(source: Tensor, rows: int, dtype: torch.dtype, value: float | None) -> Tensor:
    shape = (source.shape[0], rows, source.shape[2])
    if value is None:
        return source.new_empty(shape, dtype=dtype)
    return source.new_full(shape, value, dtype=dtype)


# Each primitive's result where there are no cells or no columns. torch.compile also learns the
# result's shape and type from these. `rest` is the other arguments of the method of `Backend`.


def _no_gather(entries: Entries, frame: Tensor, *rest: Any) -> Tensor:
    *_, dtype = rest
    return _like(frame, entries.cells, dtype, None)


def _no_scatter(entries: Entries, values: Tensor, *rest: Any) -> list[Tensor]:
    *_, empty, winners = rest
    out = _like(values, entries.size, accumulator(values.dtype), empty)
    return [out, _like(values, entries.size, torch.int32, -1)] if winners else [out]


def _no_dot(entries: Entries, frame: Tensor, *rest: Any) -> Tensor:
    return frame.new_zeros((entries.planes, entries.cells))


def _no_moments(entries: Entries, logits: Tensor, mask: Any, both: bool) -> list[Tensor]:
    return [_like(logits, entries.size, accumulator(logits.dtype), 0) for _ in range(2 + both)]


def _no_exponentials(entries: Entries, logits: Tensor, frames: Tensor, *rest: Any) -> Tensor:
    return frames.new_empty(logits.shape, dtype=rest[1] if len(rest) > 1 else None)


def _no_pair(entries: Entries, frame: Tensor, *rest: Any) -> Tensor:
    return frame.new_zeros(frame.shape)


def _no_extremes(entries: Entries, frame: Tensor, winners: bool, combine: str = "prod") -> Tensor:
    rows = entries.size * (2 if combine == "prod" else 1)
    return (
        _like(frame, 2 * rows, torch.int32, -1) if winners else _like(frame, rows, frame.dtype, 0)
    )


def _no_route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    return _like(values, size, values.dtype, 0)


def _batched(op: Callable[..., Any], foldable: bool) -> Callable[..., Any]:
    """A vmap rule: the mapped axis joins `before`; failing that, the samples run one by one."""

    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        count = info.batch_size
        axes = [dim if isinstance(dim, int) else None for dim in dims]
        args = tuple(a if d is None else a.movedim(d, 0) for a, d in zip(args, axes, strict=True))
        mapped = [(a, d is not None) for a, d in zip(args, axes, strict=True)]
        # A mapped tensor of three axes is a batch of weights.
        if not foldable or any(is_mapped and a.ndim == 3 for a, is_mapped in mapped):
            each = [op(*(a[i] if m else a for a, m in mapped)) for i in range(count)]
            out = tree_map(lambda *samples: torch.stack(samples), *each)
        else:
            before = next(a.shape[1] for a, is_mapped in mapped if is_mapped)
            folded = [
                a.expand(count, *a.shape[-3:]).flatten(0, 1) if getattr(a, "ndim", 0) > 2 else a
                for a in args
            ]
            out = tree_map(lambda result: result.unflatten(0, (count, before)), op(*folded))
        return out, tree_map(lambda _: 0, out)

    return rule


def _no_backward(*_: Any) -> None:
    raise RuntimeError(
        "a traced or exported graph has lost wirelap's derivatives; capture wirelap.portable(model)"
    )


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Unsafe in CUDA graphs, since a first call plans, and keeps memory that they would reuse.
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.wirelap, name).default
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_autograd(op, _no_backward, lib=_library)
    torch.library.register_vmap(op, _batched(op, foldable=name != "dot"), lib=_library)
    return op


def _primitive(name: str, schema: str, nothing: Callable[..., Any]) -> Callable[..., Any]:
    """Register the method `name` of `Backend`, and return it as a function of `Entries`."""

    def run(entries: Entries, args: tuple[Any, ...]) -> Any:
        if entries.cells == 0 or args[0].numel() == 0:
            return nothing(entries, *args)
        return getattr(backend_for(args[0].device), name)(entries.plan, *args)

    op = _register(
        name,
        f"(Tensor index, SymInt[] span, {schema}",
        lambda index, span, *args: run(entries_of(index, span), args),
        lambda index, span, *args: nothing(entries_of(index, span), *args),
    )

    def call(entries: Entries, *args: Any) -> Any:
        if entries.portable and entries.cells:
            plan = Plan(
                cut(entries.rows, entries.span), entries.size, entries.planes, entries.cells
            )
            return getattr(reference, name)(plan, *args)
        # Going round torch's dispatcher saves a third of the time of a small call.
        return run(entries, args) if plain(args) else op(entries.rows, entries.span, *args)

    return call


def shortcuts(entries: Entries, data: Tensor, *others: Tensor | None) -> Backend:
    """The backend whose shortcuts may be used on these tensors.

    Where a derivative or a tracer must see each primitive, that is `reference`, which has none.
    """
    tensors = data, *others
    if entries.portable or not plain(tensors) or tracked(*tensors) or not data.numel():
        return reference
    return backend_for(data.device)


_gather: Callable[..., Tensor] = _primitive(
    "gather",
    "Tensor frame, Tensor? weights, Tensor? mask, str combine, ScalarType dtype) -> Tensor",
    _no_gather,
)
_scatter: Callable[..., list[Tensor]] = _primitive(
    "scatter",
    "Tensor values, Tensor? weights, Tensor? mask, str reduce, float empty, bool winners)"
    " -> Tensor[]",
    _no_scatter,
)
dot: Callable[..., Tensor] = _primitive(
    "dot", "Tensor frame, Tensor values, Tensor? mask) -> Tensor", _no_dot
)
moments: Callable[..., list[Tensor]] = _primitive(
    "moments", "Tensor logits, Tensor? mask, bool both) -> Tensor[]", _no_moments
)
exponentials: Callable[..., Tensor] = _primitive(
    "exponentials",
    "Tensor logits, Tensor frames, Tensor? mask, ScalarType? dtype=None) -> Tensor",
    _no_exponentials,
)
pair: Callable[..., Tensor] = _primitive("pair", "Tensor frame, Tensor? other) -> Tensor", _no_pair)
pair_extremes: Callable[..., Tensor] = _primitive(
    "pair_extremes", 'Tensor frame, bool winners, str combine="prod") -> Tensor', _no_extremes
)


def gather(entries: Entries, frame: Tensor, weights: Any, mask: Any, *rest: Any) -> Tensor:
    """The frame may have 16 bits."""
    if frame.dtype.itemsize == 2 and not shortcuts(entries, frame, weights, mask).NARROW:
        frame = frame.float()
    return _gather(entries, frame, weights, mask, *rest)


def scatter(entries: Entries, *args: Any, dtype: torch.dtype | None = None) -> list[Tensor]:
    """A `dtype` of 16 bits is given to the result."""
    if dtype is None or dtype.itemsize > 2:
        return _scatter(entries, *args)
    if entries.cells and shortcuts(entries, *args[:3]).NARROW:
        return _scatter(entries, *args, dtype)
    out, *winners = _scatter(entries, *args)
    return [out.to(dtype), *winners]


def _route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    if size == 0 or values.numel() == 0:
        return _no_route(values, targets, size)
    return backend_for(values.device).route(values, targets, size)


_route_op: Callable[..., Tensor] = _register(
    "route", "(Tensor values, Tensor targets, SymInt size) -> Tensor", _route, _no_route
)


def route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    return (_route if plain((values, targets)) else _route_op)(values, targets, size)


def _count_plan(plan: Plan) -> Tensor:
    return plan.index.flatten().int().bincount(minlength=plan.size)[None, :, None]


_counts = _register(
    "counts",
    "(Tensor index, SymInt[] span) -> Tensor",
    lambda index, span: plan_of(index, span).derived(_count_plan).clone(),
    lambda index, span: index.new_empty((1, span[0], 1), dtype=torch.int64),
)


def counts(entries: Entries) -> Tensor:
    """The number of entries in each row: int64, (1, size, 1). The caller must not change it."""
    if entries.portable:
        # bincount's length would depend on the data.
        rows = cut(entries.rows, entries.span).flatten().long()
        return rows.new_zeros(entries.size).index_add(0, rows, torch.ones_like(rows))[None, :, None]
    if plain((entries.rows,)):
        return entries.plan.derived(_count_plan)
    result: Tensor = _counts(entries.rows, entries.span)
    return result
