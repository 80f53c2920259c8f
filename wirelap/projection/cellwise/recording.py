"""The gradient of a user's function as it ran, without keeping its tensors or calling it again.

Autograd needs two things from a forward pass: the graph, which is small, and the tensors that the
graph saved, which are as large as the block of cells. A `Recording` keeps the graph and a tape of
the operators, and drops the tensors. In backward, the tape computes them again. So it does not
matter what has happened since to the function's closure, attributes or parameters.

Blocks that went through the same operators share one recording, so that memory does not grow
with their number. `replay.py` drives the blocks through a `Recorded` function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from wirelap.projection import torch_private
from wirelap.projection.arguments import Values
from wirelap.projection.cellwise.draws import Draw, Draws
from wirelap.projection.cellwise.job import Job
from wirelap.projection.cellwise.tape import Memory, Tape, rerun, tensors_at
from wirelap.projection.nested import tree_leaves, tree_map_only
from wirelap.projection.torch_private import version

_ESCAPED = (
    "a tensor that fn has kept from inside cellwise has no gradient; return it as a further "
    "feature of fn's result, or detach it"
)


class Unrepeatable(Exception):
    """A tape cannot stand in for the function; the message says why."""


class _Enter(torch.autograd.Function):
    """Starts a graph at a tensor without holding on to it, as a leaf's node would."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(_ESCAPED)  # `Recording.gradients` stops before this node.


class _Saved:
    """The tensors that a graph saves, which the graph itself knows only by their number."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.versions: list[int] = []
        self.overwritten: tuple[int, ...] = ()

    def pack(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        self.versions.append(version(tensor))
        return len(self.tensors) - 1

    def close(self) -> None:
        pairs = enumerate(zip(self.tensors, self.versions, strict=True))
        self.overwritten = tuple(i for i, (x, then) in pairs if version(x) != then)
        self.tensors = [x.detach() for x in self.tensors]  # or they and the graph form a cycle

    def unpack(self, number: int) -> Tensor:
        if number in self.overwritten:  # With hooks, autograd leaves this check to them.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation, in the function that was given to cellwise"
            )
        if not self.tensors:
            raise RuntimeError(_ESCAPED)
        return self.tensors[number]


class Recording:
    """One call of `fn`: its tape, and its autograd graph.

    `wanted` says which arguments need a gradient; `fn` may change the arguments in place.
    `parameters` are the other tensors that its results depend on and that need one.
    """

    def __init__(
        self,
        fn: Callable[..., Values],
        arguments: Sequence[Tensor],
        wanted: Sequence[bool],
        dealer: Draws | None = None,
    ) -> None:
        anchor = torch.zeros((), requires_grad=True)
        entered = [
            _Enter.apply(anchor, [x]) if want else x
            for x, want in zip(arguments, wanted, strict=True)
        ]
        self._starts = [get_gradient_edge(x) if x.requires_grad else None for x in entered]
        self.tape, self._saved = Tape(entered, dealer=dealer), _Saved()
        since, hooks = torch_private.nodes_made(), torch_private.hooks_made()
        with self._saving(), self.tape.rolling():
            # With a view, even a result that is a parameter has a node inside the graph.
            values = tree_map_only(Tensor, lambda x: x.view_as(x), fn(*entered))
        results = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        self._ends = [get_gradient_edge(x) if x.requires_grad else None for x in results]
        self.values = tree_map_only(Tensor, Tensor.detach, values)
        self.places = self.tape.places(results), self.tape.places(self._saved.tensors)
        # Whether `fn` may have a hook that runs in backward.
        self.hooked = torch_private.hooks_made() != hooks or len(self.tape.unpackers) > 1
        self._find_parameters(since)
        if not self.tape.complete and self.differentiable:
            raise Unrepeatable("it uses a special kind of tensor or operator")

    @contextmanager
    def _saving(self) -> Iterator[None]:
        hooks = saved_tensors_hooks(self._saved.pack, self._saved.unpack)
        try:
            with hooks if torch.is_grad_enabled() else nullcontext():
                yield
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                raise Unrepeatable("it calls torch.func") from None
            raise
        finally:
            self._saved.close()

    def _find_parameters(self, since: int) -> None:
        """Walk the graph back from the results, and note each edge that leads out of it."""
        computed = {(x.grad_fn, x.output_nr): x for x in self.tape.outside if x.grad_fn}
        self._edges: dict[Tensor, GradientEdge] = {}
        self._exits: dict[Any, list[tuple[int, Tensor]]] = {}
        self.nodes: list[Any] = [end.node for end in self._ends if end]
        seen = {None, *self.nodes, *(start.node for start in self._starts if start)}
        links: list[tuple[Any, int]] = [(x.node, 0) if x else (None, 0) for x in self._ends]
        for node in self.nodes:
            links += node.next_functions
            for position, (earlier, output) in enumerate(node.next_functions):
                tensor = computed.get((earlier, output), getattr(earlier, "variable", None))
                if tensor is not None:
                    self._edges[tensor] = GradientEdge(earlier, output)
                    self._exits.setdefault(node, []).append((position, tensor))
                elif earlier not in seen:
                    if torch_private.number_of(earlier) < since:
                        raise Unrepeatable("it uses a tensor without calling an operator on it")
                    seen.add(earlier)
                    self.nodes.append(earlier)
        self.parameters = list(self._edges)
        # The graph, with a name for each node that is the same in another call.
        names: dict[Any, Any] = {x.node: f"argument {i}" for i, x in enumerate(self._starts) if x}
        names |= {x.node: f"parameter {i}" for i, x in enumerate(self._edges.values())}
        names |= {x: (type(x), torch_private.number_of(x) - since) for x in self.nodes}
        self._graph = tuple([(names.get(node), output) for node, output in links])

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two recordings only if either's graph can serve the other's tensors."""
        return self.tape.key, self.places, self._saved.overwritten, self._graph

    @property
    def saved(self) -> list[Tensor]:
        return self._saved.tensors

    @property
    def differentiable(self) -> bool:
        return any(self._ends)

    def release(self, keep_copies: bool = False) -> list[StorageWeakRef]:
        """Let go of all tensors, and return weak references to those that vary with the cells.

        If one outlives this, `fn` has kept it: in a list, on a `ctx`, or for a hook.
        """
        varying = [StorageWeakRef(self.tape.memory[number]) for number in self.tape.varying]
        self._saved.tensors = [x.clone() for x in self.saved] if keep_copies else []
        self._calls, self._arguments = self.tape.calls, self.tape.arguments
        del self.tape, self.values
        return varying

    def repeat(
        self, arguments: Sequence[Tensor], outside: Memory, draws: Sequence[Draw]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Run a released recording's tape, and return its results and its saved tensors."""
        places = zip(self._arguments, arguments, strict=True)
        memory = outside | {place.storage: x.untyped_storage() for place, x in places}
        rerun(self._calls, draws, memory)
        results, saved = tensors_at(self.places, memory)
        return results, saved

    def gradients(self, seeds: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor | None]:
        """From the results' gradients to those of the arguments, and then of the parameters."""
        totals: dict[Tensor, Tensor] = {}

        # A gradient is taken off its edge as it leaves the graph. Had autograd collected it, one
        # parameter that was computed from another would count twice.
        def take(exits: list[tuple[int, Tensor]], leaving: Any, _: Any) -> tuple[Any, ...]:
            rest = list(leaving)
            for position, tensor in exits:
                if (part := rest[position]) is not None:
                    totals[tensor] = totals[tensor] + part if tensor in totals else part
                rest[position] = None
            return tuple(rest)

        live = [(end, seed) for end, seed in zip(self._ends, seeds, strict=True) if end]
        if not live:
            return [None] * (len(self._starts) + len(self.parameters))
        sources = [*filter(None, self._starts), *self._edges.values()]
        with ExitStack() as stack:
            stack.enter_context(torch_private.without_hooks(self.parameters))
            stack.callback(setattr, self._saved, "tensors", self.saved)
            self._saved.tensors = list(saved)
            for node, exits in self._exits.items():
                stack.enter_context(node.register_hook(partial(take, exits)))
            ends, grads = zip(*live, strict=True)
            found = iter(
                torch.autograd.grad(ends, sources, grads, retain_graph=True, allow_unused=True)
            )
        own = [next(found) if start else None for start in self._starts]
        return own + [totals.get(tensor) for tensor in self.parameters]


class Block(NamedTuple):
    """All that is kept of one block of cells."""

    recording: Recording
    outside: Memory  # copies of the tensors that `fn` read besides its arguments
    draws: list[Draw]
    given: tuple[bool, ...] | None  # which planes have a result; None if they share one


def planes_given(values: Values) -> tuple[bool, ...] | None:
    return tuple(x is not None for x in values) if isinstance(values, list | tuple) else None


def as_returned(results: Sequence[Tensor], given: Sequence[bool] | None) -> Values:
    """Put results into the form in which `fn` returned them."""
    remaining = iter(results)
    return results[0] if given is None else [next(remaining) if one else None for one in given]


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = block.recording
        results, ctx.saved = block.recording.repeat(inputs[:count], block.outside, block.draws)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recording.gradients(seeds, ctx.saved)


class Recorded:
    """Calls `fn` once on each block of cells, and can then stand in for it on any of them.

    Without `shares`, each block has a recording of its own.
    """

    def __init__(self, job: Job, dealer: Draws, shares: bool) -> None:
        self.fn: Any = job.fn
        self._dim, self._dealer = job.dim, dealer
        self._wanted, self._shares, self._tracked = job.wanted, shares, torch.is_grad_enabled()
        self.parameters: dict[Tensor, Tensor] = {}
        self._blocks: list[Block] = []
        self._shared: dict[object, Recording] = {}
        self._copies: dict[StorageWeakRef, UntypedStorage] = {}

    def __call__(self, *arguments: Tensor) -> Any:
        if not self._tracked:
            if self._dealer.tried or self._dealer.common:
                return dealt(self.fn, self._dim, self._dealer, *arguments)
            return self.fn(*_private(arguments))
        self._dealer.next_block(arguments[0].shape[self._dim])
        with torch.enable_grad():
            self._latest = Recording(self.fn, _private(arguments), self._wanted, self._dealer)
        return self._latest.values

    def settle(self) -> None:
        """File the latest call, once the caller has let go of its arguments and results."""
        if (recording := vars(self).pop("_latest", None)) is None:
            return
        outside = self._outside(recording.tape)
        on_ctx = tree_leaves([vars(node) for node in recording.nodes if hasattr(node, "__dict__")])
        numbers = tuple(x for x in on_ctx if isinstance(x, int | float))
        key = recording.key, tuple(map(id, recording.parameters)), numbers
        draws, given = recording.tape.draws, planes_given(recording.values)
        # A graph that holds on to one block's values cannot serve another block.
        if all([storage.expired() for storage in recording.release()]) and self._shares:
            recording = self._shared.setdefault(key, recording)
        for tensor in recording.parameters:
            if tensor not in self.parameters:
                self.parameters[tensor] = tensor.detach().requires_grad_()
        self._blocks.append(Block(recording, outside, draws, given))

    def _outside(self, tape: Tape) -> Memory:
        found = {}
        for number in tape.memory.keys() - tape.own:
            if (name := StorageWeakRef(tape.memory[number])) not in self._copies:
                self._copies[name] = tape.memory[number].clone()
            found[number] = self._copies[name]
        return found

    def again(self, number: int, hollow: bool, *arguments: Tensor) -> Values:
        block = self._blocks[number]
        leaves = [self.parameters[tensor] for tensor in block.recording.parameters]
        results = _Repeat.apply(block, len(arguments), *_private(arguments), *leaves)
        return as_returned(results, block.given)


def dealt(fn: Callable[..., Values], dim: int, dealer: Draws, *arguments: Tensor) -> Values:
    """Call `fn` on the next block, with the random numbers that a recording would get."""
    dealer.next_block(arguments[0].shape[dim])
    tracked = torch.is_grad_enabled()
    # In inference mode it would show other operators.
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):
        private = [x.clone() for x in arguments]
        with Tape(guarded=False, dealer=dealer).rolling():
            return fn(*private)


def _private(arguments: Sequence[Tensor]) -> list[Tensor]:
    """The planes are new tensors, but the cell features are a view of the caller's."""
    return [*arguments[:3], *(x.clone() for x in arguments[3:])]
