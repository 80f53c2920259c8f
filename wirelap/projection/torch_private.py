"""Every name of torch's that is not part of its public interface, behind a name of our own.

The rest of `projection/` asks here which of torch's transforms are watching a call. `cellwise` also
asks how operators and autograd's graph are built, and `models.export` edits a traced graph. So a
new version of torch should break no other file. The one exception is `PersistentIndex._apply`,
which overrides a method of `nn.Module`.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _python_dispatch, _pytree

# These go through the tensors and other items of nested lists, tuples and dicts.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only

# `map` over a tensor's first axis, as a loop that `torch.export` keeps a loop.
mapped: Callable[..., Tensor] = torch._higher_order_ops.map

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


def compiler_loaded() -> bool:
    """Whether anything may have been given to `torch.compile`, whose import takes seconds."""
    return "torch._dynamo" in sys.modules


def tracing() -> bool:
    """Whether TorchScript's tracer is recording."""
    return not is_compiling() and _C._is_tracing()


def plain(arguments: Iterable[Any]) -> bool:
    """Whether the tensors among the arguments are ordinary memory, and nothing is tracing."""
    if is_compiling() or _C._is_tracing():
        return False
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
        return False
    return ordinary(arguments)


def ordinary(arguments: Iterable[Any]) -> bool:
    """Whether the tensors among the arguments hold their values in memory, as they are."""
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


def version(tensor: Tensor) -> int:
    """A count of the changes that were made to a tensor in place."""
    return int(tensor._version)


@contextmanager
def without_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep autograd from calling the functions that `register_hook` has put on these tensors."""
    tables = [(hooks, dict(hooks)) for x in tensors if (hooks := x._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in tables:
            hooks.update(content)


def capturing() -> bool:
    """Whether `torch.export`, `make_fx` or fake tensors are turning operators into a graph."""
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Within `with`, every operator that torch is about to run goes to `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds.


class Signature(NamedTuple):
    """What an operator, such as `aten.add_.Tensor`, declares about itself."""

    name: str  # "add_"
    overload: str  # "Tensor"
    arguments: tuple[str, ...]  # their names, in order
    written: tuple[str, ...]  # those whose values it changes
    random: bool


@cache
def signature(op: Any) -> Signature:
    arguments = op._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    return Signature(
        op.overloadpacket.__name__,
        op._overloadname,
        tuple(a.name for a in arguments),
        () if torch.Tag.inplace_view in op.tags else tuple(written),
        torch.Tag.nondeterministic_seeded in op.tags,
    )


def decomposition(name: str, overload: str) -> Callable[..., Any] | None:
    """Torch's own statement of an ATen operator in simpler ones, if it has one."""
    from torch._decomp import decomposition_table  # which is slow to import

    op: Any = getattr(getattr(torch.ops.aten, name, None), overload, None)
    return decomposition_table.get(op)


def inline_calls(graph: Any) -> None:
    """Replace each call in a TorchScript graph by the nodes of what it calls."""
    _C._jit_pass_inline(graph)


def device_type() -> Any:
    """The type that a device has in a TorchScript graph."""
    return _C.DeviceObjType.get()


def library_path() -> str:
    """The file of torch's C extension, through which its OpenMP runtime can be found."""
    return str(_C.__file__)
