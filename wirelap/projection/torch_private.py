"""Which of torch's transforms are watching a call. All use of torch's private flags is here."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_ORDINARY = Tensor, torch.nn.Parameter


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    if is_compiling():
        return False
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def tracked(*tensors: Tensor | None) -> bool:
    """Whether a derivative with respect to any of the tensors may be asked for."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return transformed()


def tracing() -> bool:
    """Whether TorchScript's tracer is recording."""
    return not is_compiling() and _C._is_tracing()


def plain(arguments: Iterable[Any]) -> bool:
    """Whether the tensors among the arguments are ordinary memory, and nothing is tracing."""
    if is_compiling() or _C._is_tracing():
        return False
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
        return False
    for item in arguments:
        kind = type(item)
        if kind in _ORDINARY:
            if not _C._has_storage(item) or item.is_neg() or item._is_zerotensor():
                return False
        elif issubclass(kind, Tensor):
            return False
    return True


def applied(function: Any, *arguments: Any) -> Any:
    """`function.apply`, less its binding of default arguments, a third of a small call."""
    owner: Any = super(torch.autograd.Function, function) if plain(arguments) else function
    return owner.apply(*arguments)


def nodes_made() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return int(_C._autograd._get_sequence_nr())


def custom(node: Any) -> bool:
    """Whether an autograd node belongs to a Function that is neither torch's own nor ours."""
    function = getattr(node, "_forward_cls", None)
    return not function.__module__.startswith("wirelap.") if function else "CppNode" in node.name()


def older(node: Any, since: int) -> bool:
    """Whether an autograd node was made before `nodes_made` gave `since`."""
    return bool(node._sequence_nr() < since)
