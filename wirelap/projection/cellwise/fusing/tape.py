"""Recording the operators that a function calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from wirelap.projection.backends.steps import require

# Ways to a tensor's memory that call no operator.
_PEEKS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__"}


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def _aliased(item: Any) -> Any:
    """Keep the memory, and the shapes that tensors have now. A pytree would take a third longer."""
    if isinstance(item, list | tuple):
        return type(item)([_aliased(x) for x in item])
    return item.detach() if isinstance(item, Tensor) else item


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, for seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        named = {name: _aliased(value) for name, value in (kwargs or {}).items()}
        self.calls.append(Call(op, _aliased(args), named, _aliased(result)))
        return result


class _Peeks(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "") in _PEEKS
        return func(*args, **(kwargs or {}))


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Record a user's function. Any part of it that is compiled runs as it was written."""
    compilers = "torch._dynamo" in sys.modules
    eager: Any = torch.compiler.set_stance("force_eager") if compilers else nullcontext()
    with eager, Tape() as tape, _Peeks() as peeks:
        yield tape.calls
    require(not peeks.seen, "it looks at a tensor's values")
