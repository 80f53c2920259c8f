"""A tape: the list of the torch operators that a function called, which can be run again.

A tape holds no tensors. It numbers each piece of memory (a *storage*) that an operator touched,
and notes where in it each tensor lay. So views need no bookkeeping, two blocks of cells that went
through the same operators have equal tapes, and `rerun` repeats a tape on other memory.
`recording.py` uses that in backward, and `fusing/` translates a tape into one kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from math import nan
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from wirelap.errors import InputError
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.draws import Draw, Draws
from wirelap.projection.nested import tree_leaves
from wirelap.projection.torch_private import (
    OperatorMode,
    compiler_loaded,
    ordinary,
    signature,
    unpacker,
)

# Taping sets flags of torch's that all threads share.
_ONE_AT_A_TIME = RLock()
# Whether this thread is within a function that is being taped.
TAPING = ContextVar("taping", default=False)

# The storages of a tape, by number.
Memory = dict[int, UntypedStorage]


@lru_cache(maxsize=192)
def _known(key: object) -> list[Any]:
    return []


def once[Value](key: object, work: Callable[[], Value]) -> Value:
    """What `work` returned for this key, among the latest keys; or the `Unfusable` it raised."""
    if not (known := _known(key)):
        try:
            known.append((work(), None))
        except Unfusable as reason:
            known.append((None, str(reason)))
    value: Value = known[0][0]
    require(known[0][1] is None, known[0][1])
    return value


class Place(NamedTuple):
    """Where a tensor lies in the memory of a tape."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Call(NamedTuple):
    """One operator. On a tape, its arguments and result have a `Place` for each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any
    computes: bool  # False for a view, and for a question such as `item()`
    tracked: bool  # whether autograd was on

    def on(self, memory: Memory) -> tuple[Any, dict[str, Any]]:
        """The arguments, with tensors in that memory."""
        return tensors_at(self.args, memory), dict(tensors_at(self.kwargs, memory))


def each_place(function: Callable[[Place], Any], item: Any) -> Any:
    """Apply a function to each `Place` in nested tuples."""
    if type(item) is Place:
        return function(item)
    return tuple([each_place(function, x) for x in item]) if type(item) is tuple else item


def places_in(item: Any) -> list[Place]:
    found: list[Place] = []
    each_place(found.append, item)
    return found


def tensors_at(item: Any, memory: Memory) -> Any:
    """Turn each `Place` in nested tuples back into a tensor."""

    def tensor(place: Place) -> Tensor:
        storage = memory[place.storage]
        blank = torch.empty(0, dtype=place.dtype, device=storage.device)
        return blank.set_(storage, place.offset, place.shape, place.strides)

    return each_place(tensor, item)


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(signature(op).arguments, args, strict=False)) | kwargs


class Tape(OperatorMode):
    """Lists the operators that are called within `with tape.rolling()`.

    A guarded tape refuses an operator, before it runs, that would change a tensor from outside.
    Random numbers come from `dealer`.
    """

    def __init__(
        self, arguments: Sequence[Tensor] = (), guarded: bool = True, dealer: Draws | None = None
    ) -> None:
        super().__init__()
        self.guarded, self._dealer = guarded, dealer or Draws()
        self.requests: list[object] = []  # each random operator, with its number and its sizes
        self.calls: list[Call] = []
        self.draws: list[Draw] = []
        self.memory: Memory = {}
        self.own: set[int] = set()  # the storages of the arguments, and those that operators made
        self.varying: set[int] = set()  # of those, all that follow from the arguments or a draw
        self.foreign: set[int] = set()  # those that a custom operator was given or has made
        self.outside: dict[Tensor, None] = {}  # tensors from outside that want a gradient
        self.complete = True  # False once it has met what has no `Place`, such as a sparse tensor
        self.types: set[torch.dtype] = set()  # of all its tensors
        self.unpackers: set[int] = set()  # the hooks for saved tensors that were in force, by id
        self._numbers: dict[UntypedStorage, int] = {}
        self._views: set[Tensor] = set()  # made on the tape, of memory from outside
        self._scalars: list[str] = []
        self._touched: list[tuple[Tensor, int]] = []
        self.arguments = self.places(arguments)
        self.own |= self.memory.keys()
        self.varying |= self.own

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two tapes only if they do the same, given the same values in their memory."""
        devices = tuple(storage.device for storage in self.memory.values())
        return self.arguments, tuple(self.calls), tuple(self._scalars), devices

    @property
    def seen_by_numpy(self) -> bool:
        """Whether the cells' values went to NumPy, where a backward may have kept them."""
        # `Tensor.numpy` fixes the size of a storage for good.
        return not all(self.memory[number].resizable() for number in self.varying - self.foreign)

    @contextmanager
    def rolling(self) -> Iterator[None]:
        # A cached cast of a weight would tie the graph of one call to that of another.
        cached, token = torch.is_autocast_cache_enabled(), TAPING.set(True)
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                _ONE_AT_A_TIME,
                # What the user has compiled runs as written, or its operators would not show.
                torch.compiler.set_stance("force_eager") if compiler_loaded() else nullcontext(),
                self,
            ):
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            TAPING.reset(token)

    def places(self, item: Any) -> Any:
        """Turn each tensor in nested lists and tuples into its `Place`."""
        if isinstance(item, (list, tuple)):
            return tuple(map(self.places, item))
        if isinstance(item, (int, float, complex)):
            self._scalars.append(repr(item))  # since 0.0 equals -0.0, 0 and False
            return nan if item != item else item  # A tuple takes this one NaN as equal to itself.
        if isinstance(item, Tensor):
            return self._place(item)
        if isinstance(item, (torch.ScriptObject, UntypedStorage)):
            self.complete = False
            return None
        return item

    def _place(self, x: Tensor) -> Place | None:
        if not ordinary([x]) or x.is_conj() or x.is_nested or x.is_quantized:
            self.complete = False
            return None
        storage = x.untyped_storage()
        number = self._numbers.setdefault(storage, len(self._numbers))
        self.memory[number] = storage
        self._touched.append((x, number))
        self.types.add(dtype := x.dtype)
        return Place(number, dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def _refuse_state(self, op: Any, named: dict[str, Any]) -> None:
        name, _, _, written, _ = signature(op)
        if "batch_norm" in name and named.get("training"):  # which declares no writing
            written = ("running_mean",)
        for x in tree_leaves([named.get(argument) for argument in written]):
            if isinstance(x, Tensor) and (at := self._place(x)) and at.storage not in self.own:
                raise InputError(
                    f"fn keeps state: it changes a tensor from outside, of shape {at.shape}, with "
                    f"{name}. That would happen once for each block of cells. Update the tensor "
                    "outside cellwise; put a batch norm or a spectral norm in eval mode, or use "
                    "LayerNorm over the features"
                )

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an operator, and note what is needed to draw the same random numbers again."""
        if not signature(op).random:
            return op(*args, **kwargs)
        named = by_name(op, args, kwargs)
        devices = [x.device for x in tree_leaves(args) if isinstance(x, Tensor)]
        source = named.get("generator") or named.get("device") or (*devices, torch.device("cpu"))[0]
        draw, result = self._dealer.draw(source, self.requests[-1], op, args, kwargs)
        self.draws.append(draw)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("profiler", "higher_order"):
            self.complete &= op.namespace == "profiler"
            return op(*args, **kwargs)
        name, _, _, written, random = signature(op)
        if self.guarded and (written or "batch_norm" in name):
            self._refuse_state(op, by_name(op, args, kwargs))
        if random:
            sizes = [
                getattr(x, "shape", x) for x in tree_leaves(args) if isinstance(x, Tensor | int)
            ]
            self.requests.append((len(self.requests), op, *sizes))
        result = self.run(op, args, kwargs)
        if name == "lift_fresh":  # `torch.tensor(...)`: its values come from Python.
            op, args = torch.ops.aten.clone.default, (result.clone(),)

        inputs: list[tuple[Tensor, int]] = []
        outputs: list[tuple[Tensor, int]] = []
        self._touched = inputs
        given, named = self.places(args), self.places(list(kwargs.items())) if kwargs else ()
        self._touched, known = outputs, len(self._numbers)
        made = self.places(result)
        computes = bool(written) or len(self._numbers) > known
        self.calls.append(Call(op, given, named, made, computes, torch.is_grad_enabled()))

        self.unpackers.add(id(unpacker()))
        self.own.update(range(known, len(self._numbers)))
        if op.namespace != "aten":
            self.foreign.update(number for _, number in inputs + outputs)
        varies = random
        for x, number in inputs:
            varies = varies or number in self.varying
            if number not in self.own and x.requires_grad and x not in self._views:
                self.outside[x] = None
        for x, number in outputs:
            if number not in self.own and x not in self.outside:
                self._views.add(x)
            elif number in self.own and varies:
                self.varying.add(number)
        self._touched = []
        return result


def rerun(calls: Sequence[Call], draws: Sequence[Draw], memory: Memory) -> None:
    """Repeat a tape. `memory` has its arguments and what came from outside, and gets the rest."""
    remaining = iter(draws)
    devices = {storage.device.type for storage in memory.values()} - {"cpu"}
    with (
        torch.enable_grad(),  # Some operators then give more results, for their backward.
        torch.autocast("cpu", enabled=False),
        torch.autocast(next(iter(devices), "cpu"), enabled=False),
    ):
        for call in calls:
            draw = next(remaining) if signature(call.op).random else None
            if call.computes:
                args, kwargs = call.on(memory)
                made = draw.again(call.op, args, kwargs) if draw else call.op(*args, **kwargs)
                _store(call.op, call.result, made, memory)


def _store(op: Any, place: Any, made: Any, memory: Memory) -> None:
    if type(place) is tuple:
        for one, tensor in zip(place, made, strict=True):
            _store(op, one, tensor, memory)
    elif type(place) is Place:
        memory[place.storage] = made.untyped_storage()
        if made.numel() and place[1:4] != (made.dtype, made.shape, made.stride()):
            raise RuntimeError(
                f"{op} gives another type or layout than it did in the forward pass of cellwise; "
                "leave torch's global settings, such as its default dtype, alone until backward"
            )
