"""The primitives of the charge solver in `wirelap.imaging`, and their plain torch versions.

The solver works on flat lists that change from one event to the next, so these take no plan.
Values are float32 and indices int32. Results have the same bits on every run.
`cpu/solving.py` has them in Numba; every other device runs the torch versions here.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

_ON_CPU = f"{__package__}.cpu.solving"
_STEPS = 2.0**20  # integers to 1, in the sums of `rescale`


class Solving(Protocol):
    def each(self, work: Callable[[int], object], numbers: range) -> None:
        """Call `work` on each number, on several threads at once where that is quicker."""

    def pick(self, values: Tensor, index: Tensor) -> Tensor:
        """`values.flatten()[index]`. The index is trusted."""

    def chosen(self, mask: Tensor) -> Tensor:
        """The places where a flattened mask is true, in order."""

    def links(self, keys: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        """Where each of n ascending int64 keys less `stride` lies, and each plus `stride`.

        Both are n where there is no such key, and have one more entry, which is n.
        """

    def rebin_above(
        self, frame: Tensor, lead: int, factor: int, floor: float, sums: Tensor, gaps: Tensor
    ) -> None:
        """Sum each `factor` ticks of a (C, T) frame into the (C, S) zeros `sums`.

        The first sum starts at tick `-lead`. Values up to `floor` are left out, and NaN is not.
        `gaps`, all True, is cleared where all `factor` ticks were counted.
        """

    def rescale(
        self,
        values: Tensor,
        factors: Tensor,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        size: int,
    ) -> Tensor:
        """Multiply `values` in place by `factors[s]` for each s of `sources`. Then add them to
        `size` zeros at each of `targets`, and return those sums."""

    def mix(self, values: Tensor, before: Tensor, after: Tensor, own: float, side: float) -> Tensor:
        """`own * values + side * (values[before] + values[after])`."""


def solving_for(device: torch.device) -> Solving:
    name = _ON_CPU if device.type == "cpu" else __name__
    return cast(Solving, sys.modules.get(name) or import_module(name))


def each(work: Callable[[int], object], numbers: range) -> None:
    for number in numbers:
        work(number)


def pick(values: Tensor, index: Tensor) -> Tensor:
    return values.view(-1).index_select(0, index)


def chosen(mask: Tensor) -> Tensor:
    return mask.view(-1).nonzero().view(-1).int()


def links(keys: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    wanted = torch.stack([keys - stride, keys + stride])
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    found = places.masked_fill_(keys[places] != wanted, len(keys)).int()
    before, after = torch.nn.functional.pad(found, (0, 1), value=len(keys))
    return before, after


def rebin_above(
    frame: Tensor, lead: int, factor: int, floor: float, sums: Tensor, gaps: Tensor
) -> None:
    trail = sums.shape[1] * factor - lead - frame.shape[1]
    ticks = torch.nn.functional.pad(frame, (lead, trail))
    ticks.masked_fill_(ticks <= floor, 0)
    for tick in ticks.unflatten(1, (-1, factor)).unbind(2):
        sums += tick
    gaps &= (ticks == 0).unflatten(1, (-1, factor)).any(2)


def rescale(
    values: Tensor,
    factors: Tensor,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    size: int,
) -> Tensor:
    for source in sources:
        values *= factors.index_select(0, source)
    # A GPU adds in no fixed order, which changes a sum of floats, but not one of integers.
    steps = (values * _STEPS).round().long()
    sums = steps.new_zeros(size)
    for target in targets:
        sums.index_add_(0, target, steps)
    return sums.float() / _STEPS


def mix(values: Tensor, before: Tensor, after: Tensor, own: float, side: float) -> Tensor:
    return own * values + side * (values.index_select(0, before) + values.index_select(0, after))
