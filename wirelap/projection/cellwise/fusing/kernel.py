"""A fused function: it hands blocks of cells to the backend's compiled steps, in place of `fn`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.arguments import Values
from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import Code
from wirelap.projection.cellwise.fusing.dropout import Masks
from wirelap.projection.cellwise.recording import as_returned


class Form(NamedTuple):
    """Which axes of a tensor of two cells are features. The others number its columns."""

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
    def order(self) -> list[int]:
        """The axes, with the features first."""
        return sorted(range(len(self.shape)), key=lambda axis: axis not in self.feature_axes)

    def arranged(self, tensor: Tensor) -> Tensor:
        """As (features, before, cells or channels, after)."""
        after = prod(self.columns[self.cell_axis + 1 :])
        return tensor.permute(self.order).reshape(
            self.features, -1, tensor.shape[self.cell_axis], after
        )

    def tensor(self, rows: Tensor) -> Tensor:
        """From (features, columns) to this form, for any number of cells."""
        shape = [-1 if axis == self.cell_axis else self.shape[axis] for axis in self.order]
        return rows.reshape(shape).permute(np.argsort(self.order).tolist())


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: "Fused", hollow: bool, *inputs: Tensor) -> Tensor:
        ctx.fused, rows = fused, inputs[: len(fused.wanted) + bool(fused.masks.words)]
        ctx.save_for_backward(*rows)
        if hollow:
            return rows[0].new_empty(()).expand(len(fused.forward.stored), rows[0].shape[1])
        return fused.run(fused.forward, *rows)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused, rows = ctx.fused, ctx.saved_tensors
        stored, summed = fused.run(fused.backward, *rows, grad)
        sizes = [len(x) * wanted for x, wanted in zip(rows, [*fused.wanted, False], strict=False)]
        to_rows = [part if len(part) else None for part in stored.split(sizes)]
        return None, None, *to_rows, *fused.to_parameters(summed)


@dataclass
class Fused:
    """A `replay.StandIn` that runs kernels.

    A kernel sees each feature as one row, with an entry for every column. It reads the rows of the
    arguments, then dropout's words, and in backward also the rows of the results' gradients.
    """

    constants: Tensor  # the parameters and numbers that `fn` used, as they were then
    rows: int  # of the arguments and the results together
    source: Form  # of each plane
    result: Form  # of each result
    dtype: torch.dtype  # of each result
    given: Sequence[bool] | None  # which planes have a result; None if they share one
    wanted: Sequence[bool]  # which arguments get a gradient
    parameters: dict[Tensor, Tensor]  # each one that gets a gradient, and its leaf
    forward: Code
    backward: Code
    masks: Masks  # of dropout
    seed: Tensor | None = None  # which they follow from
    _starts: list[int] = field(default_factory=lambda: [0])  # each block's first cell

    @property
    def per_cell(self) -> int:
        """The elements that a cell has in the arguments and results."""
        columns = prod(self.source.columns) // self.source.shape[self.source.cell_axis]
        return self.rows * columns

    def seeded(self) -> "Fused":
        """With a seed from torch's generator, if it draws."""
        if not self.masks.words:
            return self
        return replace(self, seed=torch.randint(2**63 - 1, (), device=self.constants.device))

    def run(self, code: Code, *rows: Tensor) -> tuple[Tensor, Tensor]:
        run_steps = backend_for(self.constants.device).run_steps
        if run_steps is None:  # Triton has given up since this function was fused.
            raise RuntimeError("this device can no longer run a fused cellwise; call it again")
        return run_steps(code, self.constants, *rows)

    def to_parameters(self, summed: Tensor) -> list[Tensor]:
        """Each parameter's gradient, from the sums of the backward kernel."""
        sums = summed.split_with_sizes([parameter.numel() for parameter in self.parameters])
        return [x.view_as(p).to(p) for x, p in zip(sums, self.parameters, strict=True)]

    def _spread(self, features: Tensor) -> Tensor:
        """Each of the cells' own features as a row, the same in all of a cell's columns."""
        form, cells = self.source, len(features)
        lengths = [cells if axis == form.cell_axis else n for axis, n in enumerate(form.columns)]
        along = [cells if axis == form.cell_axis else 1 for axis in range(len(lengths))]
        return features.reshape(cells, -1).T.reshape(-1, *along).expand(-1, *lengths).flatten(1)

    def __call__(self, *arguments: Tensor) -> Values:
        self._starts.append(self._starts[-1] + arguments[0].shape[2])
        return self.again(len(self._starts) - 2, False, *arguments)

    def settle(self) -> None:
        """There is nothing to file: every block goes through the same kernel."""

    def again(self, number: int, hollow: bool, *arguments: Tensor, words: Any = None) -> Values:
        """Take planes that `source` has arranged, and return what `fn` would.

        `words` stands in for the draws.
        """
        real = self.constants.dtype
        rows = [plane.flatten(1).to(real) for plane in arguments[:3]]
        rows += [self._spread(features.to(real)) for features in arguments[3:]]
        if self.seed is not None:
            start = self._starts[number]
            words = self.masks.filled(self.seed, range(start, start + arguments[0].shape[2]), real)
        if self.masks.words:
            rows.append(words.flatten(1).to(rows[0]))
        if torch.is_grad_enabled():
            out = _Run.apply(self, hollow, *rows, *self.parameters.values()).to(self.dtype)
        else:
            out = self.run(self.forward, *rows)[0].to(self.dtype)
        parts = [out] if self.given is None else out.split(self.result.features)
        return as_returned([self.result.tensor(part) for part in parts], self.given)
