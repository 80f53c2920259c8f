"""A compiled function and its backward, to be called in place of `fn`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from wirelap.projection.arguments import Values
from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import Code
from wirelap.projection.cellwise.fusing.forms import Form


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: "Fused", *inputs: Tensor) -> Tensor:
        ctx.fused, rows = fused, inputs[: len(fused.wanted)]
        ctx.save_for_backward(*rows)
        if not fused.evaluates:
            return rows[0].new_empty(()).expand(len(fused.forward.stored), rows[0].shape[1])
        return fused.run(fused.forward, *rows)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused, rows = ctx.fused, ctx.saved_tensors
        stored, summed = fused.run(fused.backward, *rows, grad)
        sizes = [len(x) * wanted for x, wanted in zip(rows, fused.wanted, strict=True)]
        to_rows = [part if len(part) else None for part in stored.split(sizes)]
        sums = summed.split([parameter.numel() for parameter in fused.parameters])
        to_parameters = [x.view_as(p).to(p) for x, p in zip(sums, fused.parameters, strict=True)]
        return None, *to_rows, *to_parameters


@dataclass
class Fused:
    """The kernels' inputs are the rows of the arguments, and in backward then of the results."""

    constants: Tensor
    rows: int
    source: Form  # of each plane
    result: Form  # of each result
    dtype: torch.dtype  # of each result
    given: Sequence[bool] | None  # which planes have a result; None if they share one
    wanted: Sequence[bool]  # which arguments get a gradient
    parameters: Sequence[Tensor]
    forward: Code
    backward: Code
    evaluates: bool = True  # If not, the results have their graph but no values.

    @property
    def per_cell(self) -> int:
        """The elements that a cell has in the arguments and results."""
        columns = prod(self.source.columns) // self.source.shape[self.source.cell_axis]
        return self.rows * columns

    def run(self, code: Code, *rows: Tensor) -> tuple[Tensor, Tensor]:
        run_steps = backend_for(self.constants.device).run_steps
        assert run_steps is not None
        return run_steps(code, self.constants, *rows)

    def _spread(self, features: Tensor) -> Tensor:
        """Each of the cells' own features as a row, the same in all of a cell's columns."""
        form, cells = self.source, len(features)
        lengths = [cells if axis == form.cell_axis else n for axis, n in enumerate(form.columns)]
        along = [cells if axis == form.cell_axis else 1 for axis in range(len(lengths))]
        return features.reshape(cells, -1).T.reshape(-1, *along).expand(-1, *lengths).flatten(1)

    def __call__(self, u: Tensor, v: Tensor, w: Tensor, features: Tensor | None = None) -> Values:
        """Take planes that `source` has arranged, and return what `fn` would."""
        real = self.constants.dtype
        rows = [plane.flatten(1).to(real) for plane in (u, v, w)]
        if features is not None:
            rows.append(self._spread(features.to(real)))
        out = _Run.apply(self, *rows, *self.parameters).to(self.dtype)
        if self.given is None:
            return self.result.tensor(out)
        results = iter(out.split(self.result.features))
        return [self.result.tensor(next(results)) if given else None for given in self.given]
