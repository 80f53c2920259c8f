"""The primitives that each backend provides, and the choice among backends.

Tensors have three axes, (before, rows or cells, after), any strides, and at least one element.
Frames and weights are float32 or float64, and agree; values may also be float16 or bfloat16.
`weights` is (K, N). `mask` is bool, with the shape of the values. Results are new and contiguous.
"""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import inf
from typing import Protocol, cast

import torch
from torch import Tensor

from wirelap.projection.backends.steps import Code
from wirelap.projection.plan import Plan

# The value that changes nothing when it is reduced with another.
NEUTRAL = {"sum": 0.0, "mean": 0.0, "amax": -inf, "amin": inf}


class Backend(Protocol):
    def gather(
        self,
        plan: Plan,
        frame: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        combine: str,
        dtype: torch.dtype,
    ) -> Tensor:
        """Combine each cell's weighted entries by sum, prod, amax or amin; 0 where masked."""

    def scatter(
        self,
        plan: Plan,
        values: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        reduce: str,
        empty: float,
        winners: bool,
    ) -> list[Tensor]:
        """Reduce each row's entries by sum, amax or amin, in float32 or float64.

        A row with no entries gets `empty`, which is 0 for a sum. With `winners`, a second result
        holds the int32 number of the entry that won, or -1.
        """

    def dot(self, plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """For each entry, its row of the frame times its cell's values, summed: (K, N)."""

    def moments(self, plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
        """In one plane: each row's greatest logit, its sum of e^z and, with `both`, of z e^z.

        z is a logit less that peak, which is never -inf.
        """

    def exponentials(
        self, plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Each cell's e^z times its row's scale. `frames` stacks peak and scale along the rows."""

    def pair(self, plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
        """Sum `frame[a] * frame[b]` over each row's cells, whose other two rows are a and b.

        With `other`, sum `frame[a] * other[b] + other[a] * frame[b]`. For bool, use and/or.
        """

    def pair_extremes(self, plan: Plan, frame: Tensor, winners: bool) -> Tensor:
        """Stack two frames along the rows: the greatest `frame[a] * frame[b]` of each row, and the
        same but the least where the frame is negative. An empty row gets 0.

        With `winners`, stack instead four int32 frames: a and b of the first, then of the second.
        An empty row gets -1.
        """

    def route(self, values: Tensor, targets: Tensor, size: int) -> Tensor:
        """Add `values[b, i, a]` to zeros at `[b, targets[b, i, a], a]`, skipping targets of -1."""

    def active(
        self, plan: Plan, hits: Tensor, admit: Callable[[int], None]
    ) -> tuple[Tensor, Tensor]:
        """List in order the int64 (`b * after + a`, cell) pairs whose three rows are all hit.

        `admit` is given their number before memory is taken for them.
        """


class Fusing(Protocol):
    """What the compiled backends provide besides."""

    def run_steps(self, code: Code, constants: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs are (rows, columns). Give the stored results in that form, and float64 sums."""


@cache
def backend_for(device: torch.device) -> Backend:
    name = device.type if device.type in ("cpu", "cuda") else "reference"
    if name == "cuda" and find_spec("triton") is None:
        warnings.warn("Triton is not installed, so wirelap uses slower plain torch", stacklevel=2)
        name = "reference"
    return cast(Backend, import_module(f"{__name__}.{name}"))


def peaks(
    scatter: Callable[..., list[Tensor]], plan: Plan, logits: Tensor, mask: Tensor | None
) -> Tensor:
    """The first of `moments`, for a backend that finds it in a pass of its own."""
    (peak,) = scatter(plan, logits.detach(), None, mask, "amax", 0.0, False)
    return peak.clamp_min(torch.finfo(peak.dtype).min)  # -inf minus itself would be NaN


def unexpanded(tensor: Tensor) -> Tensor:
    """With length 1 along each axis of stride 0."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of a floating type are added."""
    return torch.float64 if dtype == torch.float64 else torch.float32
