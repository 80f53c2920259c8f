"""One call of `cellwise`: its checked arguments, and the work on one block of cells.

That work is always the same: gather the three planes, call a function, and scatter its result.
`replay.py` and `traced.py` are the two ways to go through the blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection import arguments, torch_private
from wirelap.projection.arguments import Layout, Values
from wirelap.projection.backends import accumulator
from wirelap.projection.ops import linear
from wirelap.projection.ops.scatter import Partial, Source, partial
from wirelap.projection.plan import Entries

# A reduction of all the cells, and a tensor with no elements that shows `fn`'s type and axes.
Outcome = tuple[Partial, Tensor]


class _HollowScatter(linear.Scatter):
    """A sum that has its gradient, which does not depend on its values, but is not computed.

    Backward then skips a fused forward: a step with 48 hidden units is 1.2 to 1.4 times as fast.
    """

    @staticmethod
    def forward(
        index: Tensor,
        span: Sequence[int],
        values: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        dtype: torch.dtype | None,
    ) -> Tensor:
        shape = values.shape[0], span[0], values.shape[2]
        return values.new_empty(shape, dtype=accumulator(values.dtype))


def _hollow_sum(sources: Sequence[Source]) -> Partial:
    first, *rest = (linear.apply(_HollowScatter, *source, None) for source in sources)
    return Partial(sum(rest, first), None)


def irregular(like: Tensor, start: float = 0) -> Tensor:
    """Values in [-1, 1] with no pattern, made without a generator, whose state is the user's."""
    places = torch.arange(like.numel(), dtype=accumulator(like.dtype), device=like.device)
    return places.fmod_(4093).add_(start / 3 + 1).square_().sin_().to(like.dtype).view(like.shape)


def _shares(shape: tuple[int, ...], dtype: Any, device: Any) -> tuple[Tensor, Tensor]:
    """How far each made-up value lies from the greatest towards the least, and the rest of 1."""
    reach = (torch.arange(shape[2], device=device)[:, None] * 0.618 + 0.05) % 1
    shares = irregular(torch.empty(shape, dtype=dtype, device=device)).abs() * reach.to(dtype)
    return shares, 1 - shares


_kept_shares = lru_cache(maxsize=8)(_shares)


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
    made_up: bool = True  # whether `examples` invents its cells

    @property
    def per_cell(self) -> int:
        """The elements that a cell has in one plane."""
        return self.frame.shape[0] * self.frame.shape[2]

    @property
    def wanted(self) -> list[bool]:
        """Which of `fn`'s arguments need a gradient."""
        sources = [self.frame] * 3 + ([] if self.features is None else [self.features])
        return [x.requires_grad and torch.is_grad_enabled() for x in sources]

    @property
    def linear(self) -> bool:
        """Whether backward can do without the values of `fn` and of the scatter."""
        return self.reduce in ("sum", "mean") and not torch_private.tracked(self.weights)

    def tried[Value](self, trial: Callable[["Job"], Value]) -> Value:
        """Try `fn` on made-up cells or, if it takes only certain values, on the frame's own."""
        try:
            return trial(self)
        except (ValueError, RuntimeError, IndexError, AssertionError) as error:
            if isinstance(error, InputError):
                raise
        return trial(replace(self, made_up=False))

    def examples(self, cells: int) -> list[Tensor]:
        """Arguments on which to try `fn`.

        Made-up cells are each unlike the others, and stay within the range of each of the frame's
        ticks. The frame's own cells show less, since most of them are zero.
        """
        frame = self.frame.detach()

        def spread() -> Tensor:
            return torch.arange(cells, device=frame.device) * self.entries.cells // cells

        if self.made_up:
            ends = torch.stack([frame.amin(1, True), frame.amax(1, True)]).nan_to_num_(0, 0, 0)
            low, high = ends.unbind()
            low, high = low * (low != high), high + ~ends.any(0)
            make = (
                _kept_shares
                if cells == 2 and frame.is_cpu and torch_private.plain([frame])
                else _shares
            )
            shares, rest = make((3, len(frame), cells, frame.shape[2]), frame.dtype, frame.device)
            planes = (high * rest).addcmul(low, shares)
        else:
            planes = frame[:, self.entries.rows.int()[:, spread()]].transpose(0, 1).contiguous()
        found = [self.layout.unfold(plane).clone() for plane in planes.to(self.dtype)]
        if self.features is not None:
            found.append(self.features.detach()[spread()])
        if torch_private.transformed():
            return found
        return [x.requires_grad_(want) for x, want in zip(found, self.wanted, strict=True)]

    def sources(
        self, entries: Entries, values: Values, weights: Tensor | None = None
    ) -> tuple[list[Source], Layout]:
        """Check what `fn` returned for these cells."""
        return arguments.checked_sources(
            entries, self.dim, values, weights, None, "the result of fn"
        )

    def run(
        self,
        fn: Callable[..., Values],
        entries: Entries,
        start: int,
        frame: Tensor,
        features: Any,
        weights: Tensor | None,
        hollow: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Reduce the block of `entries`, whose first cell is `start`, to an `Outcome`, spread out.

        With `hollow`, the result has its autograd graph but no values.
        """
        planes = [
            self.layout.unfold(linear.gather(entries.of_plane(k), frame, dtype=self.dtype))
            for k in range(entries.planes)
        ]
        values = fn(*planes) if features is None else fn(*planes, features)
        sources, layout = self.sources(entries, values, weights)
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
