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
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from wirelap.projection import torch_private
from wirelap.projection.cellwise.blocks import pieces_of
from wirelap.projection.cellwise.job import Outcome
from wirelap.projection.cellwise.rowwise import Collector, add_rows, share_of
from wirelap.projection.ops.scatter import Partial

# Takes a block's number, its rows of the frame, its features and its weights, and whether it
# has been run before.
Block = Callable[..., tuple[Tensor, Tensor | None, Tensor]]


def nodes_of(values: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of a graph, before those that only it leads to."""
    seen, nodes = set(), [get_gradient_edge(x).node for x in values if x.requires_grad]
    while nodes:
        node: Any = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            nodes += [earlier for earlier, _ in node.next_functions]


def parameters_of(
    values: Sequence[Tensor], inputs: Sequence[Tensor | None], since: int
) -> list[Tensor] | None:
    """The other leaves of a graph; or None if it leads into an older graph, or to a hook."""
    found = []
    for node in nodes_of(values):
        if hasattr(node, "variable"):
            if node.variable._backward_hooks:
                return None
            if all(node.variable is not own for own in inputs):
                found.append(node.variable)
        elif torch_private.older(node, since):
            return None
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

    def _runs(self, tracked: bool, again: bool) -> Iterator[tuple[list[Any], Partial, Tensor]]:
        """Each block's inputs, result and example."""
        whole: list[Any] = [None if x is None else x.detach() for x in self._inputs]
        pieces = pieces_of(whole[1], whole[2], self._length)
        for number, rows in enumerate(self._rows):
            cut = [whole[0].index_select(1, rows), *next(pieces)]
            own: list[Any] = [
                None if piece is None else piece.detach().requires_grad_(source.requires_grad)
                for piece, source in zip(cut, self._inputs, strict=True)
            ]
            with self._autocast(), torch.set_grad_enabled(tracked):
                value, tally, example = self._block(number, *own, again)
            yield own, Partial(value, tally), example

    def forward(self, collector: Collector, original: Callable[[Tensor], Tensor]) -> Outcome | None:
        """None if the blocks lead into an older graph. `original` gets each leaf's gradient."""
        parameters: dict[Tensor, None] = {}
        runs = self._runs(torch.is_grad_enabled(), again=False)
        for rows in self._rows:
            since = torch_private.nodes_made()
            own, part, example = next(runs)
            if (found := parameters_of([part.value], own, since)) is None:
                return None
            parameters |= dict.fromkeys(found)
            collector.add(rows, part._replace(value=part.value.detach()))
        backward = partial(self._backward, list(parameters), collector.owners)
        value, tally = collector.total
        value = _Attach.apply(backward, value, *self._inputs, *map(original, parameters))
        return Partial(value, tally), example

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
        pieces = pieces_of(totals[1], totals[2], self._length)
        with self._same_random_numbers():
            for number, (own, (value, _), _) in enumerate(self._runs(True, again=True)):
                rows = self._rows[number]
                targets: list[Any] = [None, *next(pieces), *totals[3:]]
                if not value.requires_grad:
                    continue
                sources = own + parameters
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
