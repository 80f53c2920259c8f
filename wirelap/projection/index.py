"""`PersistentIndex`: gather and scatter through any integer index. `Projector` extends it.

Each method checks and folds its tensors (`arguments`), runs the operation (`ops`), and gives the
result the caller's axes again. `portable` switches a model's indexes to plain torch, for export.
"""

import operator
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self, overload

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wirelap.projection import arguments
from wirelap.projection.arguments import cast, check_choice, checked_sources, result_type
from wirelap.projection.backends import NEUTRAL
from wirelap.projection.inputs import Array, Arrays, as_indices, in_place, tensors
from wirelap.projection.ops import linear
from wirelap.projection.ops.gather import COMBINES, combined, planes_of
from wirelap.projection.ops.scatter import REDUCES, Source, absorb, reduced
from wirelap.projection.plan import Entries, planned


class PersistentIndex(nn.Module):
    """An (N,) or (K, N) index into `size` rows, checked and planned once.

    `dim` is the row axis of a frame and the cell axis of a result. The other axes are free.
    A NumPy array may stand for any tensor; results are always tensors.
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
        """Follow `.to()`, `.cuda()` and their like to a new device, but never to a new type."""
        device = fn(torch.empty(0, device=self.device)).device
        # The meta device would lose the index, and no checkpoint could bring it back.
        if device != self.device and device.type != "meta":
            self._plan = planned(self._plan.index.to(device), self.size)
        super()._apply(fn, recurse)
        if self._portable:  # `fn` may have cast or emptied the buffer.
            self._make_portable()
        return self

    def _make_portable(self) -> None:
        # Exporters store buffers. It is a copy, since `share_memory` moves a buffer's memory.
        self.register_buffer("rows", self._plan.index.to(torch.int32, copy=True), persistent=False)
        self._portable = True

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
    def gather(self, frame: Array, combine: str, weights: Array | None = None) -> Tensor: ...
    @overload
    def gather(self, frame: Array, combine: None = None, weights: Array | None = None) -> Any: ...

    def gather(
        self, frame: Array, combine: str | None = None, weights: Array | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Read each cell's rows: (..., C, T) to K tensors (..., N, T), or one for an (N,) index.

        `combine` joins the K in one pass, by "sum", "mean", "prod", "amin" or "amax".
        `weights`, (N,) or (K, N), multiplies each entry.
        """
        entries = self._entries()
        x, w = tensors(entries.rows, frame, weights)
        layout = arguments.frame_layout("frame", x, entries, self.dim)
        w = arguments.weights_for(entries, w, x.dtype)
        folded, dtype = layout.fold(x), result_type(x, combine)
        if self.n_planes > 1:  # so that the planes' gradients are added in float32
            folded = arguments.widened(folded)
        if combine is not None or self._single:
            check_choice("combine", combine, (None, *COMBINES))
            return layout.unfold(combined(entries, folded, w, combine or "sum", dtype))
        planes = (
            linear.gather(entries.of_plane(k), folded, planes_of(w, k, k + 1), None, dtype)
            for k in range(self.n_planes)
        )
        return tuple(layout.unfold(plane) for plane in planes)

    def scatter(
        self,
        values: Arrays,
        reduce: str = "sum",
        weights: Array | None = None,
        mask: Array | None = None,
    ) -> Tensor:
        """Reduce each row's cells by "sum", "mean", "amax" or "amin": (..., N, T) to (..., C, T).

        `values` is one tensor for all K planes, or a list of K in which None skips a plane.
        `mask`, (N,) or broadcast to the values, is True for what counts. An empty row gets 0.
        """
        check_choice("reduce", reduce, REDUCES)
        sources, layout = self._sources(values, weights, mask)
        dtype = result_type(sources[0].values, reduce)
        out = layout.unfold(cast(reduced(sources, reduce, 0.0, dtype), dtype))
        return out.contiguous() if layout.order else out

    def scatter_(
        self,
        out: Array,
        values: Arrays,
        reduce: str = "sum",
        weights: Array | None = None,
        mask: Array | None = None,
    ) -> Tensor:
        """Accumulate a scatter into `out`, (..., C, T), by "sum", "amax" or "amin"; return it."""
        check_choice("reduce", reduce, ("sum", "amax", "amin"))
        (sources, layout), target = self._sources(values, weights, mask), in_place(out)
        arguments.check_out(target, sources[0].entries, layout)
        # Reducing into a new frame first is cheap, and leaves the in-place gradient to torch.
        new = layout.unfold(reduced(sources, reduce, NEUTRAL[reduce]))
        return absorb(target, new, reduce, self._portable)

    def _sources(self, *given: Arrays | None) -> tuple[list[Source], arguments.Layout]:
        entries = self._entries()
        values, weights, mask = tensors(entries.rows, *given)
        return checked_sources(entries, self.dim, values, weights, mask, any_order=True)


def portable[Model: nn.Module](module: Model) -> Model:
    """Copy a model, with projections that use only torch's own operators.

    The copy can be saved by `torch.export` or as TorchScript, for any number of ticks, and
    then runs where wirelap is not installed.
    """
    copy = deepcopy(module)
    for part in copy.modules():
        if isinstance(part, PersistentIndex):
            part._make_portable()
    return copy
