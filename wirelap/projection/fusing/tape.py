"""Recording the operators that a function calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from wirelap.projection.fusing.program import require

# Ways to a tensor's memory that call no operator.
_PEEKS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__"}


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, for seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # Aliases keep the memory, and the shapes that the tensors have now.
        self.calls.append(
            Call(op, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result)))
        )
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
