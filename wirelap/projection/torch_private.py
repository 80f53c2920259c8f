"""Every name of torch's that is not part of its public interface, behind a name of our own.

The rest of `projection/` asks here which of torch's transforms are watching a call. `cellwise` also
asks how operators and autograd's graph are built, and `models.export` writes TorchScript. So a new
version of torch should break no other file. The one exception is `PersistentIndex._apply`,
which overrides a method of `nn.Module`.

Each name is looked for once, by `has`. If one has gone, the feature that needs it gives way to a
plainer one with the same results, and a warning says so. A new name must join one of those lists.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import hooks as torch_hooks


def has(library: object, names: str, cost: str) -> bool:
    """Whether a module or object has all these dotted names. If not, warn of what that costs."""
    gone = []
    for name in names.split():
        try:
            attrgetter(name)(library)
        except AttributeError:
            gone.append(name)
    if gone:
        owner = library.__name__ if type(library) is type(sys) else type(library).__name__
        lacking = ", ".join(f"{owner}.{name}" for name in gone)
        warnings.warn(f"wirelap cannot find {lacking} in this version, so {cost}", stacklevel=2)
    return not gone


# Without these, every call is treated as if a transform were watching it.
_CAN_TELL = has(
    torch,
    "autograd.forward_ad._current_level _C._are_functorch_transforms_active _C._is_tracing "
    "_C._len_torch_dispatch_stack _C._has_storage Tensor._is_zerotensor",
    "its calls are slower, and cellwise holds the tensors of all the cells at once",
)
# Without these, `cellwise` calls its function once, on all the cells, with ordinary autograd.
CAN_TAPE = _CAN_TELL and has(
    torch,
    "utils._python_dispatch.TorchDispatchMode _C._get_dispatch_mode _C._TorchDispatchModeKey.FAKE "
    "_C._TorchDispatchModeKey.PROXY _C._TorchDispatchModeKey.FUNCTIONAL Tensor._version "
    "Tensor._backward_hooks ops.aten.add.Tensor._schema ops.aten.add.Tensor._overloadname "
    "_C._autograd._get_sequence_nr autograd.graph.Node._sequence_nr "
    "autograd.Function._backward_cls._forward_cls utils.hooks.RemovableHandle.next_id "
    "_C._autograd._top_saved_tensors_default_hooks",
    "cellwise is slower, and holds the tensors of all the cells at once",
)
_CAN_MAP = has(torch, "_higher_order_ops.map", "torch.export unrolls its loops, which is slow")

# torch is removing TorchScript. A version that lacks these three has no tracer to ask about.
is_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", bool)
is_scripting: Callable[[], bool] = getattr(torch.jit, "is_scripting", bool)
script_if_tracing: Any = getattr(torch.jit, "script_if_tracing", lambda function: function)

_ORDINARY = Tensor, torch.nn.Parameter


def mapped(function: Callable[..., Tensor], tensor: Tensor, *shared: Tensor) -> Tensor:
    """`map` over a tensor's first axis, as a loop that `torch.export` keeps a loop."""
    if not _CAN_MAP:
        return torch.stack([function(part, *shared) for part in tensor.unbind(0)])
    loop: Callable[..., Tensor] = torch._higher_order_ops.map
    return loop(function, tensor, *shared)


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be running."""
    if is_compiling():
        return False
    if not _CAN_TELL:
        return not tracing()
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
    return not is_compiling() and is_tracing()


def plain(arguments: Iterable[Any]) -> bool:
    """Whether the tensors among the arguments are ordinary memory, and nothing is tracing."""
    if is_compiling() or not _CAN_TELL or _C._is_tracing():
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
        elif item is not None and issubclass(kind, Tensor):
            return False
    return True


@cache
def _twin(function: Any) -> Any:
    """The same `Function` with no `setup_context`, which only transforms need."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = function.forward(*arguments)
        function.setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    members = methods | {"__module__": function.__module__}  # which `author` reads
    return type(function.__name__, (torch.autograd.Function,), members)


def applied(function: Any, *arguments: Any) -> Any:
    """`function.apply`, less its binding of default arguments, a third of a small call."""
    return (_twin(function) if plain(arguments) else function).apply(*arguments)


def nodes_made() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return int(_C._autograd._get_sequence_nr())


def hooks_made() -> int:
    """A count of the hooks that any thread has registered from Python."""
    return torch_hooks.RemovableHandle.next_id


def unpacker() -> object:
    """The function that will unpack what autograd saves now; or None."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[1]


def author(node: Any) -> str:
    """The package whose Function an autograd node belongs to; "" for an operator of torch's."""
    if function := getattr(node, "_forward_cls", None):
        return str(function.__module__.partition(".")[0])
    return "C++" if "CppNode" in node.name() else ""


def number_of(node: Any) -> int:
    """What `nodes_made` gave just before an autograd node was made."""
    return int(node._sequence_nr())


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


if TYPE_CHECKING or CAN_TAPE:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = object


class OperatorMode(TorchDispatchMode):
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


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    with suppress(ImportError):
        import_module("torch._decomp")  # which is slow to import
    found = has(torch, "_decomp.decomposition_table", "cellwise fuses less")
    return torch._decomp.decomposition_table if found else {}


def decomposition(name: str, overload: str) -> Callable[..., Any] | None:
    """Torch's own statement of an ATen operator in simpler ones, if it has one."""
    return _decompositions().get(getattr(getattr(torch.ops.aten, name, None), overload, None))


def tracer() -> Callable[..., Any] | None:
    """What was `torch.jit.trace` until torch 2.16 took that name away; or None."""
    found = has(torch, "jit._trace.trace", "it cannot write TorchScript")
    return torch.jit._trace.trace if found else None


def inline_calls(graph: Any) -> None:
    """Replace each call in a TorchScript graph by the nodes of what it calls."""
    if has(torch, "_C._jit_pass_inline", "this file runs only on the device that it is made on"):
        _C._jit_pass_inline(graph)


def library_path() -> str:
    """The file of torch's C extension, through which its OpenMP runtime can be found."""
    return str(_C.__file__)
