"""`PersistentIndex`: gather and scatter through any integer index."""

import operator
from collections.abc import Callable
from typing import Any, Self, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wirelap.errors import InputError
from wirelap.projection import arguments
from wirelap.projection.arguments import Values, cast, check_choice, checked_sources, result_type
from wirelap.projection.backends import NEUTRAL
from wirelap.projection.ops import linear
from wirelap.projection.ops.gather import COMBINES, combined, planes_of
from wirelap.projection.ops.scatter import REDUCES, absorb, reduced
from wirelap.projection.plan import Entries, planned


def as_indices(indices: Tensor | ArrayLike) -> Tensor:
    if not isinstance(indices, Tensor):
        array = np.asarray(indices)
        if array.size and array.dtype.kind not in "iu":
            raise InputError(f"indices must be integers, not {array.dtype}")
        indices = torch.from_numpy(
            array.astype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)
        )
    elif indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise InputError(f"indices must be integers, not {indices.dtype}")
    if indices.ndim not in (1, 2) or indices.shape[:-1] == (0,):
        raise InputError(f"indices must be (N,) or (K, N) with K > 0, not {tuple(indices.shape)}")
    return indices


class PersistentIndex(nn.Module):
    """An (N,) or (K, N) index into `size` rows, checked and planned once.

    `dim` is the row axis of a frame and the cell axis of a result. The other axes are free.
    """

    def __init__(self, indices: Tensor | ArrayLike, size: int, dim: int = -1) -> None:
        super().__init__()
        indices = as_indices(indices)
        self.size, self.dim = operator.index(size), operator.index(dim)
        self.n_planes, self.n_cells = (1, *indices.shape)[-2:]
        self._single = indices.ndim == 1
        self._portable = False
        # No buffer: DDP refuses uint16 buffers, and broadcasts others on every step.
        self._plan = planned(indices.reshape(self.n_planes, self.n_cells), self.size)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self.device)).device
        # The meta device would lose the index, and no checkpoint could bring it back.
        if device != self.device and device.type != "meta":
            self._plan = planned(self._plan.index.to(device), self.size)
        super()._apply(fn, recurse)
        if self._portable:  # `fn` may have cast or emptied the buffer.
            self.rows = self._plan.index.int()
        return self

    @property
    def device(self) -> torch.device:
        return self._plan.index.device

    @property
    def indices(self) -> Tensor:
        """An int64 copy of the index."""
        return self._plan.index[0].long() if self._single else self._plan.index.long()

    def _entries(self) -> Entries:
        rows: Any = self.rows if self._portable else self._plan.index
        return Entries(rows, self.size, 0, self.n_planes, 0, self.n_cells, self._portable)

    def extra_repr(self) -> str:
        return f"planes={self.n_planes}, cells={self.n_cells}, size={self.size}, dim={self.dim}"

    @overload
    def gather(self, frame: Tensor, combine: str, weights: Tensor | None = None) -> Tensor: ...
    @overload
    def gather(self, frame: Tensor, combine: None = None, weights: Tensor | None = None) -> Any: ...

    def gather(
        self, frame: Tensor, combine: str | None = None, weights: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Read each cell's rows: (..., C, T) to K tensors (..., N, T), or one for an (N,) index.

        `combine` joins the K in one pass, by "sum", "mean", "prod", "amin" or "amax".
        `weights`, (N,) or (K, N), multiplies each entry.
        """
        entries = self._entries()
        layout = arguments.frame_layout("frame", frame, entries, self.dim)
        weights = arguments.weights_for(entries, weights, frame.dtype)
        folded, dtype = arguments.widened(layout.fold(frame)), result_type(frame, combine)
        if combine is not None or self._single:
            check_choice("combine", combine, (None, *COMBINES))
            return layout.unfold(combined(entries, folded, weights, combine or "sum", dtype))
        planes = (
            linear.gather(entries.of_plane(k), folded, planes_of(weights, k, k + 1), None, dtype)
            for k in range(self.n_planes)
        )
        return tuple(layout.unfold(plane) for plane in planes)

    def scatter(
        self,
        values: Values,
        reduce: str = "sum",
        weights: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Reduce each row's cells by "sum", "mean", "amax" or "amin": (..., N, T) to (..., C, T).

        `values` is one tensor for all K planes, or a list of K in which None skips a plane.
        `mask`, (N,) or broadcast to the values, is True for what counts. An empty row gets 0.
        """
        check_choice("reduce", reduce, REDUCES)
        entries = self._entries()
        sources, layout = checked_sources(entries, self.dim, values, weights, mask, any_order=True)
        out = layout.unfold(cast(reduced(sources, reduce), result_type(sources[0].values, reduce)))
        return out.contiguous() if layout.order else out

    def scatter_(
        self,
        out: Tensor,
        values: Values,
        reduce: str = "sum",
        weights: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Accumulate a scatter into `out`, (..., C, T), by "sum", "amax" or "amin"; return it."""
        check_choice("reduce", reduce, ("sum", "amax", "amin"))
        entries = self._entries()
        sources, layout = checked_sources(entries, self.dim, values, weights, mask, any_order=True)
        arguments.check_out(out, entries, layout)
        # A frame is small, and torch knows the gradients of its own in-place operations on views.
        new = layout.unfold(reduced(sources, reduce, NEUTRAL[reduce]))
        return absorb(out, new, reduce, entries.portable)
