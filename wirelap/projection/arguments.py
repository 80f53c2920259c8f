"""Checks the callers' tensors, and folds them to the three axes that backends see.

A tensor may have its channels or cells along any axis. All the axes before that one are merged into
one, and so are all those after it: (before, rows or cells, after). A `Layout` remembers them, and
unfolds the result. The public methods and `cellwise` call this module, and it raises `InputError`.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from wirelap.errors import InputError
from wirelap.projection import torch_private
from wirelap.projection.backends import accumulator
from wirelap.projection.ops.scatter import Source, sources_of
from wirelap.projection.plan import Entries

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
BOOL = (torch.bool,)

Values = Tensor | Sequence[Tensor | None]


class Layout(NamedTuple):
    """The axes of a tensor before and after its channel or cell axis."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    order: tuple[int, ...] = ()  # if any, a permutation of all the axes that comes before folding

    def shape(self, length: int) -> tuple[int, ...]:
        return (*self.before, length, *self.after)

    # A reshape would serve for two axes too, but takes a tenth of the time of a small call.

    def fold(self, tensor: Tensor) -> Tensor:
        before, after, order = self
        if order:
            return self._permuted().fold(tensor.permute(order))
        if tensor.ndim == 2:
            return tensor.unsqueeze(2 if before else 0)
        return tensor.reshape(prod(before), tensor.shape[len(before)], prod(after))

    def unfold(self, tensor: Tensor) -> Tensor:
        before, after, order = self
        if order:
            return self._permuted().unfold(tensor).movedim(tuple(range(len(order))), order)
        if len(before) + len(after) == 1:
            return tensor.squeeze(2 if before else 0)
        return tensor.reshape(*before, tensor.shape[1], *after)

    def _permuted(self) -> "Layout":
        shape, axis = self.shape(0), self.order.index(len(self.before))
        sizes = tuple(shape[i] for i in self.order)
        return Layout(sizes[:axis], sizes[axis + 1 :])

    def following(self, values: Tensor) -> "Layout":
        """The layout that folds a permuted view in the order of its memory, with no copy.

        On two cores, a scatter of a channels-last tensor is 17 times faster for it, and one of a
        transposed tensor with its backward 6 times.
        """
        if is_compiling() or values.is_contiguous() or not torch_private.plain([values]):
            return self
        axis, shape, strides = len(self.before), values.shape, values.stride()
        order = sorted(range(values.ndim), key=lambda i: -strides[i])
        free = [i for i in order if i != axis and shape[i] > 1]
        # The free axes that cannot be merged with the one before them in memory.
        apart = [b for a, b in pairwise(free) if strides[a] != strides[b] * shape[b]]
        if len(apart) > 1 or not (apart or torch_private.tracked(values)):
            return self
        if apart:  # The cell axis can stand between two axes that cannot be merged.
            order.remove(axis)
            order.insert(order.index(apart[0]), axis)
        return self if order == sorted(order) else self._replace(order=tuple(order))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # A conversion that does nothing still costs a tenth of a small call.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """A 16-bit tensor as float32."""
    return cast(tensor, accumulator(tensor.dtype))


def result_type(source: Tensor, operation: str | None) -> torch.dtype:
    """Under autocast, sums and products stay in float32, since they overflow float16."""
    if source.dtype.itemsize == 2 and operation in ("sum", "mean", "prod"):
        return torch.float32 if torch.is_autocast_enabled(source.device.type) else source.dtype
    return source.dtype


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_tensor(
    name: str, tensor: Tensor, entries: Entries, dtypes: Sequence[object] | None
) -> None:
    """Check a tensor's device and, unless `dtypes` is None, its type."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if dtypes is not None and tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise InputError(f"{name} has dtype {tensor.dtype}, but must be {wanted}")
    if tensor.device != entries.rows.device:
        raise InputError(
            f"{name} is on {tensor.device} but the index is on {entries.rows.device}; "
            "move one of them with .to(device)"
        )


def _differ(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    # The TorchScript tracer cannot record a comparison of sizes.
    return not torch_private.tracing() and tuple(shape) != tuple(wanted)


def layout_of(name: str, tensor: Tensor, dim: int, length: int, unit: str) -> Layout:
    """Check that the tensor has `length` channels or cells along `dim`."""
    shape = tuple(tensor.shape)
    if not -len(shape) <= dim < len(shape):
        raise InputError(f"{name} has shape {shape}, so no dim={dim} to hold {length} {unit}")
    axis = dim % len(shape)
    if not isinstance(shape[axis], Tensor) and shape[axis] != length:  # a tensor, if traced
        raise InputError(
            f"{name} has shape {shape}, with {shape[axis]} along dim={dim}, "
            f"but the index has {length} {unit}"
        )
    return Layout(shape[:axis], shape[axis + 1 :])


def frame_layout(
    name: str, frame: Tensor, entries: Entries, dim: int, dtypes: Sequence[object] = FLOATS
) -> Layout:
    check_tensor(name, frame, entries, dtypes)
    return layout_of(name, frame, dim, entries.size, "channels")


def values_layout(name: str, values: Tensor, entries: Entries, dim: int) -> Layout:
    check_tensor(name, values, entries, FLOATS)
    return layout_of(name, values, dim, entries.cells, "cells")


def weights_for(entries: Entries, weights: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Check (N,) or (K, N) weights, and return them as (K, N) to go with values of `dtype`."""
    if weights is None:
        return None
    check_tensor("weights", weights, entries, FLOATS)
    full = (entries.planes, entries.cells)
    if _differ(weights.shape, full[-1:] if weights.ndim == 1 else full):
        raise InputError(f"weights has shape {tuple(weights.shape)}, not {full[-1:]} or {full}")
    return cast(weights, accumulator(dtype)).expand(full)


def per_cell(entries: Entries, mask: Tensor) -> bool:
    """Check a mask's type, and say whether it is (N,): along the cell axis, wherever that is."""
    check_tensor("mask", mask, entries, BOOL)
    return mask.ndim == 1 and not _differ(mask.shape, (entries.cells,))


def mask_for(entries: Entries, mask: Tensor | None, layout: Layout) -> Tensor | None:
    """Check a mask, and broadcast it to folded values."""
    if mask is None:
        return None
    shape = layout.shape(entries.cells)
    if per_cell(entries, mask):
        mask = mask.reshape(entries.cells, *[1] * len(layout.after))
    elif mask.ndim > len(shape) or any(
        _differ([have], [want]) and _differ([have], [1])
        for have, want in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise InputError(
            f"mask has shape {tuple(mask.shape)}; "
            f"it must be ({entries.cells},) or broadcast to {shape}"
        )
    return layout.fold(mask.expand(shape))


def _planes_layout(
    name: str, planes: Sequence[Tensor | None], entries: Entries, dim: int
) -> tuple[Tensor, Layout]:
    """Check values that are given plane by plane, and return the first with their layout."""
    if len(planes) != entries.planes:
        raise InputError(f"{name} has {len(planes)} items, but the index {entries.planes} planes")
    given = [plane for plane in planes if plane is not None]
    if not given:
        raise InputError(f"{name} must hold at least one tensor")
    first, layout = given[0], values_layout(name, given[0], entries, dim)
    for other in given[1:]:
        check_tensor(name, other, entries, (first.dtype,))
        if _differ(other.shape, first.shape):
            raise InputError(f"{name} mixes shapes {tuple(first.shape)} and {tuple(other.shape)}")
    return first, layout


def checked_sources(
    entries: Entries,
    dim: int,
    values: Values,
    weights: Tensor | None,
    mask: Tensor | None,
    name: str = "values",
    any_order: bool = False,
) -> tuple[list[Source], Layout]:
    """Check the arguments of a scatter. With `any_order`, the layout follows their memory."""
    if isinstance(values, (list, tuple)):
        first, layout = _planes_layout(name, values, entries, dim)
    else:
        first = values  # type: ignore[assignment]
        layout = values_layout(name, first, entries, dim)
    if any_order:
        layout = layout.following(first)
    if isinstance(values, Tensor):
        folded: Values = layout.fold(values)
    else:
        folded = [None if plane is None else layout.fold(plane) for plane in values]
    weights, mask = weights_for(entries, weights, first.dtype), mask_for(entries, mask, layout)
    return sources_of(entries, folded, weights, mask), layout


def check_out(out: Tensor, entries: Entries, layout: Layout) -> None:
    check_tensor("out", out, entries, FLOATS)
    if _differ(out.shape, layout.shape(entries.size)):
        raise InputError(
            f"out has shape {tuple(out.shape)}, but these values give {layout.shape(entries.size)}"
        )
