"""One call's checked arguments, and the work of one block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from wirelap.projection import arguments, torch_private
from wirelap.projection.arguments import Layout, Values
from wirelap.projection.backends import accumulator
from wirelap.projection.ops import linear
from wirelap.projection.ops.scatter import Partial, Source, partial
from wirelap.projection.plan import Entries

# A reduction of all the cells, and a tensor with no elements that shows `fn`'s type and axes.
Outcome = tuple[Partial, Tensor]


class _HollowScatter(linear.Scatter):
    @staticmethod
    def forward(
        index: Tensor,
        span: Sequence[int],
        values: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        shape = values.shape[0], span[0], values.shape[2]
        return values.new_empty(shape, dtype=accumulator(values.dtype))


def _hollow_sum(sources: Sequence[Source]) -> Partial:
    first, *rest = (linear.apply(_HollowScatter, *source) for source in sources)
    return Partial(sum(rest, first), None)


@dataclass
class Job:
    fn: Callable[..., Values]
    entries: Entries
    dim: int
    layout: Layout
    dtype: torch.dtype  # in which `fn` sees the frame
    frame: Tensor  # (before, size, after), in float32 or float64
    features: Tensor | None
    weights: Tensor | None
    mask: Tensor | None
    reduce: str
    block: int | None
    hollow: Callable[..., Values] | None = None  # a fused `fn` that makes only its graph

    @property
    def fused(self) -> bool:
        return self.hollow is not None

    @property
    def per_cell(self) -> int:
        """The elements that a cell has in one plane."""
        return self.frame.shape[0] * self.frame.shape[2]

    def run(
        self,
        entries: Entries,
        start: int,
        frame: Tensor,
        features: Any,
        weights: Tensor | None,
        again: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Reduce one block. The result is an `Outcome`, spread out.

        With `again` only its graph is wanted, and the gradient of a sum needs no values.
        """
        hollow = again and self.reduce in ("sum", "mean") and not torch_private.tracked(weights)
        fn = self.hollow if hollow and self.hollow else self.fn
        planes = [
            self.layout.unfold(linear.gather(entries.of_plane(k), frame, dtype=self.dtype))
            for k in range(entries.planes)
        ]
        values = fn(*planes) if features is None else fn(*planes, features)
        sources, layout = arguments.checked_sources(
            entries, self.dim, values, weights, None, "the result of fn"
        )
        if self.mask is not None:
            mask = arguments.mask_for(entries, self._mask_of(start, entries.cells, layout), layout)
            sources = [source._replace(mask=mask) for source in sources]
        total = _hollow_sum(sources) if hollow else partial(sources, self.reduce)
        return total.value, total.tally, sources[0].values.new_empty(layout.shape(0))

    def _mask_of(self, start: int, cells: int, layout: Layout) -> Tensor:
        assert self.mask is not None
        axis = -1 if self.mask.ndim == 1 else -1 - len(layout.after)
        if self.mask.ndim < -axis or self.mask.shape[axis] == 1:
            return self.mask
        return self.mask.narrow(axis, start, cells)


def recomputed(run: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
