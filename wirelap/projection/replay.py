"""Blocks that keep no autograd graph: one node runs them all again in backward.

A checkpoint for each block would keep tens of kB for each of thousands of blocks. Instead, each
block's graph is searched for the parameters that it reaches, and is then dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from wirelap.projection import modes
from wirelap.projection.reducing import Partial
from wirelap.projection.rowwise import Collector, add_rows, share_of

# Takes a block's number, its rows of the frame, its features and its weights.
Block = Callable[[int, Tensor, Any, Any], tuple[Tensor, Tensor | None, Tensor]]


def _parameters(value: Tensor, inputs: Sequence[Tensor | None], since: int) -> list[Tensor] | None:
    """The other leaves of a graph; or None if it leads into an older graph, or to a hook."""
    found, seen, nodes = [], set(), [value.grad_fn]
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            if node.variable._backward_hooks:
                return None
            if all(node.variable is not own for own in inputs):
                found.append(node.variable)
        elif node._sequence_nr() < since:
            return None
        nodes += [earlier for earlier, _ in node.next_functions]
    return found


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], value: Tensor, *inputs: Any) -> Tensor:
        ctx.run = backward
        ctx.save_for_backward(*inputs)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("for second derivatives of cellwise, use torch.func")
        _ = ctx.saved_tensors  # raises if any has been changed in place
        return None, None, *ctx.run(grad)


class Replay:
    """`rows` lists the rows that each block of `length` cells touches."""

    def __init__(
        self, block: Block, rows: Sequence[Tensor], length: int, inputs: Sequence[Any]
    ) -> None:
        self._block, self._rows, self._length, self._inputs = block, rows, length, inputs
        frame = inputs[0]
        self._device = frame.device.type
        self._random = torch.get_rng_state(), get_device_states(frame)
        # A cached cast of a weight would tie one block's graph to another's.
        self._autocast = partial(
            torch.autocast,
            self._device,
            torch.get_autocast_dtype(self._device),
            torch.is_autocast_enabled(self._device),
            cache_enabled=False,
        )

    def _cut(self, tensors: Sequence[Any], number: int) -> list[Any]:
        """A block's features and weights."""
        cells = slice(number * self._length, (number + 1) * self._length)
        features, weights = tensors[1:3]
        return [
            None if features is None else features[cells],
            None if weights is None else weights[:, cells],
        ]

    def _run(self, number: int) -> tuple[list[Any], Partial, Tensor]:
        with torch.no_grad():
            pieces = [self._inputs[0].index_select(1, self._rows[number])]
            pieces += self._cut(self._inputs, number)
        own: list[Any] = [
            None if piece is None else piece.detach().requires_grad_(whole.requires_grad)
            for piece, whole in zip(pieces, self._inputs, strict=True)
        ]
        with self._autocast():
            value, tally, example = self._block(number, *own)
        return own, Partial(value, tally), example

    def forward(self, collector: Collector) -> tuple[Partial, Tensor] | None:
        """The result and an example of `fn`'s; or None if the blocks need graphs of their own."""
        parameters: dict[Tensor, None] = {}
        for number, rows in enumerate(self._rows):
            since = modes.nodes_made()
            own, part, example = self._run(number)
            if (found := _parameters(part.value, own, since)) is None:
                return None
            parameters |= dict.fromkeys(found)
            collector.add(rows, part._replace(value=part.value.detach()))
        backward = partial(self._backward, list(parameters), collector.owners)
        value, tally = collector.total
        return Partial(_Attach.apply(backward, value, *self._inputs, *parameters), tally), example

    @contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        on_host, (devices, states) = self._random
        with torch.random.fork_rng(devices, device_type=self._device):
            torch.set_rng_state(on_host)
            if devices:
                set_device_states(devices, states, device_type=self._device)
            yield

    def _backward(self, parameters: list[Tensor], owners: Tensor | None, grad: Tensor) -> list[Any]:
        totals: list[Any] = [
            torch.zeros_like(x) if x is not None and x.requires_grad else None
            for x in (*self._inputs, *parameters)
        ]
        wanted = [i for i, total in enumerate(totals) if total is not None]
        with self._same_random_numbers():
            for number, rows in enumerate(self._rows):
                with torch.enable_grad():
                    own, (value, _), _ = self._run(number)
                if not value.requires_grad:
                    continue
                sources = own + parameters
                targets: list[Any] = [None, *self._cut(totals, number), *totals[3:]]
                share = share_of(grad, rows, owners, number)
                found = torch.autograd.grad(
                    value, [sources[i] for i in wanted], share, allow_unused=True
                )
                for i, part in zip(wanted, found, strict=True):
                    if part is not None and i == 0:
                        add_rows(totals[0], rows, part)
                    elif part is not None:
                        targets[i].add_(part)
        return totals
