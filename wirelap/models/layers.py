"""Layers through which the planes of a frame see each other, to drop into any network.

They take `(batch, features, channels, ticks)`, as `nn.Conv2d` does, with the rows of a map or of
`cells.coarsen(k)` in any order. Their parameters do not depend on the map.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wirelap.errors import InputError
from wirelap.geometry import CellMap, CoarseMap
from wirelap.models.plane_linear import plane_linear
from wirelap.projection import PersistentIndex, Projector
from wirelap.projection.backends import accumulator
from wirelap.projection.inputs import Array, tensors


def _applied(layers: Any, x: Tensor, sizes: list[int]) -> Tensor:
    """Each linear layer along the features of so many rows."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    stacked = None if biases[0] is None else torch.stack(biases)
    return plane_linear(x, sizes, torch.stack(weights), stacked)


class _OfMap(nn.Module):
    """A layer with buffers that come from the map, and so are in no checkpoint."""

    def _keep(self, **arrays: NDArray[Any]) -> None:
        self._arrays = arrays
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array).clone(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """They follow a change of device, but `to_empty` must not empty them."""
        old = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, array in self._arrays.items():
            if (new := getattr(self, name)) is not old[name]:  # A CUDA graph may read the old one.
                setattr(self, name, torch.tensor(array, device=new.device))
        return self


class CellConv(_OfMap):
    """A learned layer over the cells: `(B, in_features, C, T)` to `(B, out_features, C, T)`.

    For each channel and hidden unit it takes the greatest `relu(own + a + b)` over the channel's
    cells, and ends in a linear layer. `own` is linear in the channel's features, and `a` and `b` in
    those of a cell's other two channels, with weights for each plane. A channel with no cells has 0
    in its hidden units.

    The linear maps are applied to the frame, before any cell is looked at, and relu after the
    maximum. What is left for the cells is one coincidence, so memory is hidden x channels x ticks.
    """

    order: Tensor
    inverse: Tensor
    has_cells: Tensor

    def __init__(
        self, cells: CellMap | CoarseMap, in_features: int, out_features: int, hidden: int = 64
    ) -> None:
        super().__init__()
        sizes = {"in_features": in_features, "out_features": out_features, "hidden": hidden}
        for name, size in sizes.items():
            if not (isinstance(size, int | np.integer) and size > 0):
                raise InputError(f"{name} must be a whole number, at least 1, not {size!r}")
        if not hasattr(cells, "cells_chans"):
            raise InputError(f"cells must be a map or a coarse map, not {type(cells).__name__}")
        self.in_features, self.channels = int(in_features), len(cells.planes)
        self.own = nn.ModuleList(nn.Linear(in_features, hidden) for _ in "UVW")
        self.partner = nn.ModuleList(nn.Linear(in_features, hidden, bias=False) for _ in "UVW")
        self.out = nn.Linear(hidden, out_features)

        # Inside the layer the rows are sorted by plane. If they must be moved for that, they are
        # also put as the wires lie, in which order a coincidence is fastest.
        self._moves = bool((np.diff(cells.planes) < 0).any())
        groups = sorted(cells.groups, key=lambda rows: cells.planes[rows[0]])
        order = np.concatenate(groups) if self._moves else np.arange(self.channels)
        inverse = np.argsort(order)
        rows = inverse.astype(np.int32)[cells.cells_chans]
        self.projector = Projector.from_cells_chans(rows, self.channels)
        self._plane_sizes = np.bincount(cells.planes, minlength=3).tolist()
        has_cells = np.bincount(rows.ravel(), minlength=self.channels) > 0
        self._keep(order=order, inverse=inverse, has_cells=has_cells)
        self._gaps = not has_cells.all()

    def forward(self, frame: Array) -> Tensor:
        (x,) = tensors(self.order, frame)
        if not isinstance(x, Tensor):
            raise InputError(f"frame must be a torch.Tensor, not {type(frame).__name__}")
        expected = self.in_features, self.channels
        # Under torch.jit.trace the sizes are tensors, and a test of them would warn.
        if x.ndim != 4 or (not isinstance(x.shape[0], Tensor) and x.shape[1:3] != expected):
            raise InputError(
                f"the layer takes (batch, {expected[0]} features, {expected[1]} channels, ticks), "
                f"not {tuple(x.shape)}"
            )
        dtype = self.out.weight.dtype
        if x.dtype != dtype and not (
            x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
        ):
            raise InputError(f"frame has dtype {x.dtype}, but the layer has {dtype}")
        x = x.index_select(2, self.order) if self._moves else x
        own, partner = (
            _applied(layers, x, self._plane_sizes) for layers in (self.own, self.partner)
        )
        hidden = own.add_(self.projector.coincidence(partner, "amax", combine="sum").mp2).relu_()
        if self._gaps:
            hidden = hidden.masked_fill(~self.has_cells[:, None], 0)
        result = _applied([self.out], hidden, [self.channels])
        return result.index_select(2, self.inverse) if self._moves else result


class CoarsePool(_OfMap):
    """Moves a frame `(..., C, T)` between the rows of a map and those of `cells.coarsen(k)`."""

    sizes: Tensor  # for each channel, how many share its coarse row

    def __init__(self, coarse: CoarseMap) -> None:
        super().__init__()
        if not hasattr(coarse, "parents"):
            raise InputError(f"coarse must be from cells.coarsen(k), not a {type(coarse).__name__}")
        self.index = PersistentIndex(coarse.parents, len(coarse.planes), dim=-2)
        self._keep(sizes=np.bincount(coarse.parents)[coarse.parents])

    def pool(self, frame: Array, reduce: str = "mean") -> Tensor:
        """Each coarse row gets the "mean", "sum", "amax" or "amin" of its channels."""
        (x,) = tensors(self.sizes, frame)
        if reduce != "mean" or not isinstance(x, Tensor):
            return self.index.scatter(frame, reduce)
        # Dividing the coarse frame afterwards would make a large step over twice as slow.
        return self.index.scatter(x, "sum", 1 / self.sizes.to(accumulator(x.dtype)))

    def unpool(self, coarse_frame: Array) -> Tensor:
        """Each channel gets the value of its coarse row."""
        return self.index.gather(coarse_frame, "sum")

    forward = pool
