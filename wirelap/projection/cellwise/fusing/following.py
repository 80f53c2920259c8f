"""Following a tape symbolically. Symbols shadow memory, so views and writes need no rules."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from wirelap.projection.backends import unexpanded
from wirelap.projection.backends.steps import require
from wirelap.projection.cellwise.fusing.program import LONGEST, UNSET, Program
from wirelap.projection.cellwise.fusing.rules import COMPARISONS, FILLS, MOVES, RULES
from wirelap.projection.cellwise.fusing.symbols import Symbols, apply, is_sum, symbolic
from wirelap.projection.cellwise.fusing.tape import Call, Tape

_ROUNDINGS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def memory_of(tensor: Tensor) -> StorageWeakRef:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    plain = plain and not (tensor.is_complex() or tensor.is_neg())
    require(plain, "it uses a special kind of tensor")
    return StorageWeakRef(tensor.untyped_storage())


class Shadow:
    """The symbols of every tensor that comes from a function's arguments or from a fill."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # For each storage, its type, and a (2, length) tensor of steps and tags.
        self._storages: dict[StorageWeakRef, tuple[torch.dtype, Tensor]] = {}

    @property
    def storages(self) -> list[StorageWeakRef]:
        return list(self._storages)

    def _view(self, tensor: Tensor) -> Any:
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        if (memory := memory_of(tensor)) not in self._storages:
            self._storages[memory] = tensor.dtype, torch.tensor([[UNSET], [0]]).repeat(1, length)
        dtype, fields = self._storages[memory]
        require((dtype, fields.shape[1]) == (tensor.dtype, length), "it reinterprets memory")
        shape, strides = (2, *tensor.shape), (length, *tensor.stride())
        return fields.as_strided(shape, strides, tensor.storage_offset()).numpy()

    def write(self, tensor: Tensor, symbols: Symbols) -> None:
        view = self._view(tensor)
        view[0], view[1] = symbols.steps, symbols.tags

    def read(self, tensor: Tensor) -> Symbols:
        if memory_of(tensor) in self._storages:
            steps, tags = self._view(tensor).copy()
            return Symbols.of(self.program, steps, tags, tuple(tensor.shape))
        # Equal values stay apart: they may differ in the cells that were not recorded.
        values = unexpanded(tensor)
        require(values.numel() < LONGEST, "it uses a large tensor")
        steps = self.program.constant(values)
        return Symbols.of(self.program, np.reshape(steps, values.shape), 0, tuple(tensor.shape))

    def follow(self, calls: Iterable[Call]) -> None:
        for call in calls:
            op, name = call.op, call.op.overloadpacket.__name__
            require(torch.Tag.nondeterministic_seeded not in op.tags, "it draws random numbers")
            inputs, outputs = _tensors(call.args, call.kwargs), _tensors(call.result)
            memories = {memory_of(x) for x in inputs}
            if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
                ours = name.endswith("_") and outputs and memory_of(outputs[0]) in self._storages
                require(ours, f"it writes, with {name}, into a tensor that is not its own")
                name = name.removesuffix("_")
            elif outputs and all(memory_of(x) in memories for x in outputs):
                continue  # a view
            if "empty" in name.split("_"):
                self._view(call.result)
            elif name in FILLS or not memories.isdisjoint(self._storages):
                self._store(name, call.result, self._evaluate(name, call))

    def _evaluate(self, name: str, call: Call) -> Any:
        op, args, kwargs, _ = call
        require(op.namespace in ("aten", "prims"), f"it calls {op}")
        if name in FILLS:
            value: Any = args[-1] if FILLS[name] is None else FILLS[name]
            return symbolic(self.program, tree_map_only(Tensor, self.read, value))
        rule = RULES.get(name) or RULES.get(f"{name}.{op._overloadname}")
        if rule is None and name not in MOVES:
            return tree_map_only(Tensor, self.read, self._decomposed(name, call))
        args, kwargs = tree_map_only(Tensor, self.read, (args, kwargs))
        if name in COMPARISONS and (narrow := _ROUNDINGS.get(torch.result_type(*call.args))):
            # Torch rounds a scalar to the type of the tensor that it is compared with.
            args = tuple(apply(narrow, symbolic(self.program, x)) for x in args)
        if rule is not None:
            return rule(*args, **kwargs)
        steps, tags = (
            op(*tree_map_only(Symbols, field, args), **kwargs).numpy()
            for field in (lambda x: torch.tensor(x.steps), lambda x: torch.tensor(x.tags))
        )
        return Symbols.of(self.program, steps, tags, steps.shape)

    def _decomposed(self, name: str, call: Call) -> Any:
        op: Any = getattr(getattr(torch.ops.aten, name, None), call.op._overloadname, None)
        known = call.op.namespace == "aten" and op in decomposition_table
        require(known and _tensors(call.result), f"it calls {call.op}")
        with Tape() as tape:
            result = decomposition_table[op](*call.args, **call.kwargs)
        simpler = all(inner.op is not op and _tensors(inner.result) for inner in tape.calls)
        require(simpler, f"it calls {call.op}")
        self.follow(tape.calls)
        return result

    def _store(self, name: str, results: Any, symbols: Any) -> None:
        for tensor, value in zip(tree_leaves(results), tree_leaves(symbols), strict=True):
            if tensor is not None and tensor.numel():
                self.write(tensor, self._typed(name, value, tensor.dtype))

    def _typed(self, name: str, value: Symbols, dtype: torch.dtype) -> Symbols:
        if dtype == torch.bool:
            return apply("!=", value, 0)
        if dtype.is_floating_point and is_sum(value.tags).any():
            return value  # a gradient, which is rounded once it has been added up
        if dtype in _ROUNDINGS and not self.program.double:
            return value if name in MOVES else apply(_ROUNDINGS[dtype], value)
        small = dtype == torch.int64 and name in ("sum", "max", "min")  # counts and places
        require(dtype == self.program.real or small, f"it uses {dtype}")
        return value
