"""`Projector`: the index of a detector's three planes, and the operations that need all three.

It is what users make from a map. Gather and scatter come from `PersistentIndex`.
"""

import os
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError, naming
from wirelap.projection import arguments, operators, torch_private
from wirelap.projection.active import ActiveCells, Positions, lit_by
from wirelap.projection.arguments import FLOATS, Values, cast, check_choice, result_type
from wirelap.projection.cellwise import cellwise
from wirelap.projection.coincidence import Coincidence
from wirelap.projection.index import PersistentIndex
from wirelap.projection.inputs import Array, as_indices, read_cells_chans, tensors
from wirelap.projection.ops import coincidence, portable_coincidence, softmax
from wirelap.projection.ops.scatter import REDUCES


class Cells(Protocol):
    """What a projector reads from a `CellMap` or a coarse map, which this layer does not import."""

    @property
    def cells_chans(self) -> NDArray[np.integer]: ...
    @property
    def channel_ids(self) -> NDArray[np.integer]: ...
    @property
    def centers(self) -> NDArray[np.floating]: ...
    @property
    def face(self) -> NDArray[np.integer]: ...
    @property
    def drift(self) -> NDArray[np.floating]: ...


class Projector(PersistentIndex):
    """Moves tensors between a map's channels, (..., C, T), and its cells, (..., N, T)."""

    _positions: Positions | None = None
    _pieces: portable_coincidence.Pieces | None = None  # only in a portable copy

    def __init__(self, cells: Cells, dim: int = -2) -> None:
        if not hasattr(cells, "cells_chans"):
            raise InputError(
                f"cells must be a CellMap, from wirelap.build or wirelap.load, not "
                f"{type(cells).__name__}; for a tensor or a .pt file use Projector.from_cells_chans"
            )
        self._set_up(cells.cells_chans, len(cells.channel_ids), dim)
        wires = getattr(cells, "wires", None)
        self._positions = Positions(cells.centers, cells.face, cells.drift, wires)

    def _set_up(self, indices: Tensor | ArrayLike, channels: int, dim: int) -> None:
        super().__init__(indices, channels, dim)
        self._gaps = not operators.counts(self._entries()).all()  # some rows have no cells

    def _make_portable(self) -> None:
        super()._make_portable()
        self._pieces = self._plan.derived(portable_coincidence.pieces_of)

    @classmethod
    def from_cells_chans(
        cls,
        cells_chans: Tensor | ArrayLike | os.PathLike[str],
        channels: int = 2560,
        dim: int = -2,
    ) -> Self:
        """Make a projector from (3, N) rows, or from a .pt file with such rows for each face."""
        if isinstance(cells_chans, str | os.PathLike):
            stored = read_cells_chans(cells_chans)
            with naming(cells_chans):
                return cls.from_cells_chans(stored, channels, dim)
        indices = as_indices(cells_chans)
        if indices.ndim != 2 or len(indices) != 3:
            raise InputError(f"cells_chans must have shape (3, N), not {tuple(indices.shape)}")
        projector = cls.__new__(cls)
        projector._set_up(indices, channels, dim)
        return projector

    def coincidence(
        self, frame: Array, reduce: str = "amax", exclusive: bool = False, combine: str = "prod"
    ) -> Coincidence:
        """With p the product of a cell's other two channels, reduce over each channel's cells:
        `mp2 = reduce(p)` and `mp3 = reduce(frame * p)`, both shaped like the frame.

        `reduce` is "amax", "sum" or "mean"; a bool frame takes "amax" and gives bool.
        `exclusive` multiplies `mp2` by `1 - frame`.

        With `combine="sum"`, p is the sum of the two, and `mp3 = frame + mp2`. That is for the
        "amax" of a floating frame, and not `exclusive`.
        """
        entries = self._entries()
        (x,) = tensors(entries.rows, frame)
        layout = arguments.frame_layout("frame", x, entries, self.dim, (*FLOATS, torch.bool))
        if hits := x.dtype == torch.bool:
            check_choice("reduce, for a bool frame,", reduce, ("amax",))
        check_choice("reduce", reduce, ("amax", "sum", "mean"))
        if combine != "prod":
            check_choice("combine", combine, ("prod", "sum"))
            if hits or exclusive or reduce != "amax":
                raise InputError('combine="sum" needs a floating frame, "amax" and no `exclusive`')
        folded = layout.fold(x) if hits else arguments.widened(layout.fold(x))
        # The portable way branches on the data, which vmap cannot do.
        if self._pieces is not None and not torch_private.transformed():
            mp2, mp3 = portable_coincidence.coincidence(
                self._pieces, folded, reduce, exclusive, combine
            )
        elif hits:
            mp2, mp3 = coincidence.of_hits(entries, folded, exclusive)
        else:
            mp2, mp3 = coincidence.of_floats(
                entries, folded, reduce, exclusive, combine, self._gaps
            )
        if mp2.dtype != x.dtype:
            mp2, mp3 = (cast(result, result_type(x, reduce)) for result in (mp2, mp3))
        return Coincidence(layout.unfold(mp2), layout.unfold(mp3))

    def cellwise(
        self,
        fn: Callable[..., Values],
        frame: Array,
        reduce: str = "sum",
        cell_features: Array | None = None,
        weights: Array | None = None,
        mask: Array | None = None,
        block: int | None = None,
    ) -> Tensor:
        """`scatter(fn(*gather(frame)), reduce, weights, mask)`, in bounded memory.

        `fn` sees blocks of cells, which it must treat independently, and returns one tensor or
        three. `cell_features`, (N, ...), is cut alike and passed as a fourth argument. `block` is
        the number of cells at a time; by default it follows the device and the frame's size.
        """
        check_choice("reduce", reduce, REDUCES)
        entries = self._entries()
        x, features, w, keep = tensors(entries.rows, frame, cell_features, weights, mask)
        return cellwise(entries, self.dim, fn, x, reduce, features, w, keep, block)

    def _per_row(
        self, operation: Callable[..., Tensor], logits: Array, plane: int, mask: Array | None
    ) -> Tensor:
        check_choice("plane", plane, (0, 1, 2))
        entries = self._entries().of_plane(plane)
        x, keep = tensors(entries.rows, logits, mask)
        layout = arguments.values_layout("logits", x, entries, self.dim)
        keep = arguments.mask_for(entries, keep, layout)
        return layout.unfold(operation(entries, layout.fold(x), keep, result_type(x, "sum")))

    def softmax(self, logits: Array, plane: int, mask: Array | None = None) -> Tensor:
        """Normalise (..., N, T) over the cells that share a channel of one plane (0, 1 or 2).

        A logit of -inf counts as masked, and a channel whose cells are all masked gives 0.
        """
        return self._per_row(softmax.softmax, logits, plane, mask)

    def entropy(self, logits: Array, plane: int, mask: Array | None = None) -> Tensor:
        """The entropy of `softmax` in nats, as a frame (..., C, T) that is 0 on other planes."""
        return self._per_row(softmax.entropy, logits, plane, mask)

    def active(self, hits: Array) -> ActiveCells:
        """The (cell, tick) pairs whose three channels are True, in (C, T) or (batch, C, T)."""
        # The number of pairs depends on the data, so torch.compile must not follow the search.
        find = torch.compiler.disable(self._find) if torch.compiler.is_compiling() else self._find
        return find(hits)

    def _find(self, hits: Array) -> ActiveCells:
        return lit_by(tensors(self._plan.index, hits)[0], self._plan, self.dim, self._positions)
