"""Going through a tape with symbols in place of numbers.

For each storage that depends on the function's arguments, a `Shadow` holds an array of the same
length, which says for every element which step computes it, and from which columns. An operator
reads and writes those arrays at the very places where it read and wrote the real memory. So views,
slices and changes in place need no rules of their own. `translate.py` calls this.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.fusing.dropout import Masks, dropped
from wirelap.projection.cellwise.fusing.program import LONGEST, UNSET, ZERO, Program
from wirelap.projection.cellwise.fusing.rules import COMPARISONS, FILLS, MOVES, RULES
from wirelap.projection.cellwise.fusing.symbols import Symbols, apply, is_sum, symbolic
from wirelap.projection.cellwise.tape import Call, Place, Tape, by_name, each_place, places_in
from wirelap.projection.nested import tree_leaves, tree_map_only
from wirelap.projection.torch_private import decomposition, signature

_ROUNDINGS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Shadow:
    """The symbols of every tensor that comes from a function's arguments or from a fill."""

    def __init__(self, tape: Tape, program: Program) -> None:
        self.tape, self.program = tape, program
        self.masks: Masks | None = None  # while the function may draw: not in its backward
        # The calls, in backward and in torch's decompositions, that make constants from constants.
        self.prelude: list[Call] = []
        # For each storage, its type, and a (2, length) tensor of steps and tags.
        self._storages: dict[int, tuple[torch.dtype, Tensor]] = {}

    def _view(self, place: Place) -> Any:
        length = self.tape.memory[place.storage].nbytes() // place.dtype.itemsize
        if place.storage not in self._storages:
            blank = torch.tensor([[UNSET], [0]]).repeat(1, length)
            self._storages[place.storage] = place.dtype, blank
        dtype, fields = self._storages[place.storage]
        require((dtype, fields.shape[1]) == (place.dtype, length), "it reinterprets memory")
        return fields.as_strided((2, *place.shape), (length, *place.strides), place.offset).numpy()

    def write(self, place: Place, symbols: Symbols) -> None:
        view = self._view(place)
        view[0], view[1] = symbols.steps, symbols.tags

    def read(self, place: Place) -> Symbols:
        require(not place.dtype.is_complex, "it uses complex numbers")
        if not all(place.shape):
            return Symbols.of(self.program, ZERO, 0, place.shape)
        if place.storage in self._storages:
            steps, tags = self._view(place).copy()
            return Symbols.of(self.program, steps, tags, place.shape)
        # A constant. Equal values get steps of their own, since the next call may have others.
        shape = tuple(n if stride else min(n, 1) for n, stride in zip(*place[2:4], strict=True))
        require(np.prod(shape) < LONGEST, "it uses a large tensor")
        steps = self.program.constant(place._replace(shape=shape))
        return Symbols.of(self.program, np.reshape(steps, shape), 0, place.shape)

    def follow(self, calls: Iterable[Call], decomposed: bool = False) -> None:
        for call in calls:
            try:
                self._follow(call, decomposed)
            except Unfusable as reason:
                raise (reason if decomposed else Unfusable(f"{reason} ({call.op})")) from None

    def _follow(self, call: Call, decomposed: bool) -> None:
        name, _, _, written, random = signature(call.op)
        inputs, outputs = places_in((call.args, call.kwargs)), places_in(call.result)
        symbolic_input = any(x.storage in self._storages for x in inputs)
        if random:
            require(symbolic_input and not decomposed, "it draws random numbers")
            self._store(name, call.result, self._dropout(name, call))
            return
        require(outputs or not symbolic_input, "it looks at a tensor's values")
        if written:
            ours = name.endswith("_") and outputs and outputs[0].storage in self._storages
            require(ours, "it writes into a tensor that does not come from its arguments")
            name = name.removesuffix("_")
        if not call.computes:
            return
        if "empty" in name.split("_"):
            view = self._view(call.result)
            if name == "empty_like" and symbolic_input:  # as dropout makes its mask
                view[1] = self._view(inputs[0])[1]
        elif name in FILLS or symbolic_input:
            self._store(name, call.result, self._evaluate(name, call))
        elif decomposed or self.masks is None:
            self.prelude.append(call)

    def _dropout(self, name: str, call: Call) -> Any:
        """Dropout is `bernoulli_` and two products on a CPU, and `native_dropout` on a GPU."""
        named = by_name(call.op, call.args, dict(call.kwargs))
        known = name == "bernoulli_" or (name == "native_dropout" and named["train"] is not False)
        chance = named.get("p", 0.5)
        if not (self.masks and known) or named.get("generator") or type(chance) is Place:
            raise Unfusable("it draws random numbers")
        x = self.read(call.args[0])
        if name == "bernoulli_":
            return self.masks.drawn(x, chance)
        return dropped(x, self.masks.drawn(x, 1 - chance), chance)

    def _evaluate(self, name: str, call: Call) -> Any:
        require(call.op.namespace in ("aten", "prims"), "it calls an operator with no rule")
        if name in FILLS:
            value: Any = call.args[-1] if FILLS[name] is None else FILLS[name]
            return symbolic(self.program, each_place(self.read, value))
        rule = RULES.get(name) or RULES.get(f"{name}.{signature(call.op).overload}")
        if rule is None and name not in MOVES:
            return each_place(self.read, self._decomposed(name, call))
        args, kwargs = each_place(self.read, call.args), dict(each_place(self.read, call.kwargs))
        if name in COMPARISONS and (
            narrow := _ROUNDINGS.get(torch.result_type(*call.on(self.tape.memory)[0]))
        ):
            # Torch rounds a scalar to the type of the tensor that it is compared with.
            args = tuple(apply(narrow, symbolic(self.program, x)) for x in args)
        if rule is not None:
            return rule(*args, **kwargs)
        # An operator that only moves elements can move their steps and tags just as well.
        steps, tags = (
            call.op(*tree_map_only(Symbols, field, args), **kwargs).numpy()
            for field in (lambda x: torch.tensor(x.steps), lambda x: torch.tensor(x.tags))
        )
        return Symbols.of(self.program, steps, tags, steps.shape)

    def _decomposed(self, name: str, call: Call) -> Any:
        """Follow torch's own statement of an operator in simpler ones, and give its results."""
        simpler = call.op.namespace == "aten" and decomposition(name, signature(call.op).overload)
        if not simpler:
            raise Unfusable("it calls an operator with no rule")
        first, (args, kwargs) = len(self.tape.calls), call.on(self.tape.memory)
        try:
            with self.tape.rolling():
                result = simpler(*[list(x) if type(x) is tuple else x for x in args], **kwargs)
        except (RuntimeError, AssertionError):  # Some are stated for part of their arguments only.
            result = NotImplemented
        calls = self.tape.calls[first:]
        known = result is not NotImplemented and all(inner.op is not call.op for inner in calls)
        require(known and self.tape.complete, "it calls an operator with no rule")
        self.follow(calls, decomposed=True)
        return self.tape.places(result)

    def _store(self, name: str, results: Any, symbols: Any) -> None:
        results = [results] if type(results) is Place else results
        for place, value in zip(results, tree_leaves(symbols), strict=True):
            if place is not None and all(place.shape):
                self.write(place, self._typed(name, value, place.dtype))

    def _typed(self, name: str, value: Symbols, dtype: torch.dtype) -> Symbols:
        """Round a result as its type would."""
        if dtype == torch.bool:
            return apply("!=", value, 0)
        if dtype.is_floating_point and is_sum(value.tags).any():
            return value  # a gradient, which is rounded once it has been added up
        if dtype in _ROUNDINGS and not self.program.double:
            return value if name in MOVES else apply(_ROUNDINGS[dtype], value)
        small = dtype == torch.int64 and name in ("sum", "max", "min")  # counts and places
        require(dtype == self.program.real or small, f"it uses {dtype}")
        return value
