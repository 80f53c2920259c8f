"""The axes of a block's tensors, as rows of features over columns."""

from math import prod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wirelap.projection.backends.steps import require
from wirelap.projection.cellwise.fusing.program import Program
from wirelap.projection.cellwise.fusing.symbols import Array, Symbols, core


class Form(NamedTuple):
    shape: tuple[int, ...]
    cell_axis: int
    feature_axes: tuple[int, ...]

    @property
    def features(self) -> int:
        return prod(self.shape[axis] for axis in self.feature_axes)

    @property
    def columns(self) -> tuple[int, ...]:
        """The shape with one feature."""
        return tuple(1 if axis in self.feature_axes else n for axis, n in enumerate(self.shape))

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: axis not in self.feature_axes)

    def arranged(self, tensor: Tensor) -> Tensor:
        """As (features, before, cells or channels, after)."""
        after = prod(self.columns[self.cell_axis + 1 :])
        return tensor.permute(self._order).reshape(
            self.features, -1, tensor.shape[self.cell_axis], after
        )

    def tensor(self, rows: Tensor) -> Tensor:
        """From (features, columns) to this form, for any number of cells."""
        shape = [-1 if axis == self.cell_axis else self.shape[axis] for axis in self._order]
        return rows.reshape(shape).permute(np.argsort(self._order).tolist())

    def inputs(self, program: Program, first: int, tags: Array | int) -> Symbols:
        """Symbols that read each feature from a row of its own, from row `first` on."""
        shape = [n if axis in self.feature_axes else 1 for axis, n in enumerate(self.shape)]
        steps = [program.step("input", first + row) for row in range(self.features)]
        return Symbols.of(program, np.reshape(steps, shape), tags, self.shape)

    def steps(self, symbols: Symbols) -> list[int]:
        """Each feature's step, which must be the same in every column."""
        rows = core(symbols.steps.transpose(self._order).reshape(self.features, -1))
        require(rows.shape[1] == 1, "it treats columns differently")
        return [int(step) for step in np.broadcast_to(rows[:, 0], self.features)]


def result_form(result: Symbols, dim: int, source: Form, tags: Array) -> tuple[Form, Array]:
    """The form and tags of a result, which must have the source's columns in their order."""
    own, shape = core(result.tags), result.shape
    require(-len(shape) <= dim < len(shape), "its result has no cell axis")
    form = Form(shape, dim % len(shape), tuple(i for i, n in enumerate(own.shape) if n == 1))
    mine, theirs = (
        x.reshape(prod(x.shape[:axis]), x.shape[axis], -1)
        for x, axis in ((own, form.cell_axis), (tags, source.cell_axis))
    )
    require(np.array_equal(mine, theirs), "it moves or mixes columns")
    return form, own
