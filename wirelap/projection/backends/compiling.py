"""Turns Python functions into Numba kernels, and keeps the machine code on disk.

`cpu/` and `runs.py` compile everything through here. A kernel is called from Python, and a helper
only from kernels. Kernels are closures over their constants, such as the width of a tile, so one
function has many variants. Each is compiled on first use, which takes seconds, and then stored.

Much of this needs names of Numba's that are not public. Where one has gone, Numba's own way serves.
"""

import gc
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numba

from wirelap.projection.torch_private import has

PATIENCE = 30  # seconds to wait for another process that is compiling the same kernel

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_HAS_TARGET = has(
    numba,
    "core.registry.cpu_target.options._nrt core.registry.cpu_target.target_context.codegen "
    "core.codegen.JITCPUCodegen.magic_tuple",
    "its CPU kernels are slower, and are compiled again in every process",
)
if _HAS_TARGET:  # Kernels allocate nothing, and without reference counts they need no atomics.
    _OPTIONS["_nrt"] = False
_CAN_DEFER = _HAS_TARGET and has(
    numba,
    "core.compiler.Compiler core.codegen.JITCodeLibrary._optimize_final_module "
    "core.codegen.JITCodeLibrary._finalize_final_module core.codegen.JITCodeLibrary._finalized",
    "its CPU kernels take twice as long to compile",
)
_UNSTORED = "its CPU kernels are compiled again in every process"
_CAN_STORE = (
    _HAS_TARGET
    and has(numba.njit(lambda: None), "_cache", _UNSTORED)
    and has(
        numba,
        "core.serialize.dumps core.caching.CompileResultCacheImpl.locator "
        "core.caching.CompileResultCacheImpl.check_cachable "
        "core.caching.CompileResultCacheImpl.reduce core.caching.CompileResultCacheImpl.rebuild",
        _UNSTORED,
    )
)


def transient[Kernel: Callable[..., Any]](function: Kernel) -> Kernel:
    """Compile a kernel on first use, for this process only."""
    return cast(Kernel, numba.njit(**_OPTIONS)(function))


_Library: Any = numba.core.codegen.JITCodeLibrary if _CAN_DEFER else object


class _HelperCode(_Library):
    """A helper's LLVM code. Numba would optimise it and make machine code of it, which nothing
    calls, since each kernel takes in a copy. A cold compile would take nearly twice as long."""

    codegen, optimised = SimpleNamespace(set_env=lambda *_: None), False

    def _optimize_final_module(self) -> None:
        if self.optimised:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def helper[Kernel: Callable[..., Any]](
    function: Kernel, optimised: bool = False, inlined: bool = True
) -> Kernel:
    """Compile a function that only kernels call, and which is inlined into them.

    One with an inner loop may run up to 15% faster if it is first `optimised` by itself.
    """
    options = {**_OPTIONS, "forceinline": inlined, "no_cpython_wrapper": True}
    if not _CAN_DEFER:
        return cast(Kernel, numba.njit(**options)(function))

    class HelperCompiler(numba.core.compiler.Compiler):
        def __init__(self, typing: Any, target: Any, _: None, *rest: Any) -> None:
            code = _HelperCode(target.codegen(), function.__name__)
            code.optimised = optimised
            super().__init__(typing, target, code, *rest)

    return cast(Kernel, numba.njit(pipeline_class=HelperCompiler, **options)(function))


def subroutine[Kernel: Callable[..., Any]](function: Kernel) -> Kernel:
    """A helper that is so long that inlining it would gain nothing, and be slow to compile."""
    return helper(function, optimised=True, inlined=False)


def _machine() -> Any:
    return numba.core.registry.cpu_target.target_context.codegen().magic_tuple()


def cpu_features() -> str:
    """The instruction sets that LLVM is known to compile for, such as "+avx2,-avx512f"."""
    return str(_machine()[2]) if _HAS_TARGET else ""


@cache
def register_bytes() -> int:
    return 64 if "+avx512f" in cpu_features() else 32


def sources(module: str) -> dict[str, bytes]:
    """The text of a module, and of every module of the backends that it imports, however
    indirectly. A package's `__init__.py` is left out, so a kernel must use nothing from one."""
    found, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        if name in found or not (name == module or name.startswith(f"{__package__}.")):
            continue
        if not hasattr(loaded := sys.modules[name], "__path__"):
            found[name] = Path(str(loaded.__file__)).read_bytes()
            waiting += re.findall(r"^from (\S+) import", found[name].decode(), re.MULTILINE)
            waiting += [m.__name__ for m in vars(loaded).values() if isinstance(m, ModuleType)]
    return found


def _digest(*things: object) -> str:
    return sha256(repr(things).encode()).hexdigest()[:16]


@cache
def _environment(module: str) -> str:
    """A digest of all that decides the machine code of a module's kernels, but their variants."""
    compiler = numba.__version__, sys.implementation.cache_tag, numba.config.BOUNDSCHECK
    return _digest(sorted(sources(module).items()), _machine(), compiler)


class _Cache:
    """In place of Numba's cache: one checksummed file for each variant and set of argument types.

    Numba's own files have a shared index, which concurrent processes can leave pointing at the
    wrong code, and it raises or crashes on a damaged file or a full disk. Here a file that cannot
    be read or written only means that the kernel is compiled again.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__
        self._impl = numba.core.caching.CompileResultCacheImpl(function)
        self.cache_path = self._impl.locator.get_cache_path()

    def path(self, signature: Any) -> Path:
        folder = Path(self.cache_path)
        if numba.config.CACHE_DIR and folder.parent == Path(numba.config.CACHE_DIR):
            folder = folder.with_name("wirelap")  # shared by all installations of the same source
        return folder / f"{self._name}-{_digest(signature)}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            stored = self.path(signature).read_bytes()
            checksum, code = stored[:32], stored[32:]
            if checksum == sha256(code).digest():
                context.refresh()
                return self._impl.rebuild(context, pickle.loads(code))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._impl.check_cachable(compiled):
            code, path = (
                numba.core.serialize.dumps(self._impl.reduce(compiled)),
                self.path(signature),
            )
            with suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(sha256(code).digest() + code)

    def in_turn(self, compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
        """Let one process compile a kernel, while others that need it wait and then load it."""
        with ExitStack() as stack:
            if not (path := self.path(signature)).exists():
                from filelock import FileLock  # which a warm start need not import

                # A timeout is an OSError too, and some file systems have no locks.
                with suppress(OSError, NotImplementedError):
                    stack.enter_context(FileLock(path.with_suffix(".lock"), PATIENCE))
                if gc.isenabled():  # Searching torch's many objects is an eighth of a compile.
                    gc.disable()
                    stack.callback(gc.enable)
            return compile_or_load(signature)


def kernel[Kernel: Callable[..., Any]](
    function: Kernel, *variant: object, module: str | None = None
) -> Kernel:
    """Compile a kernel on first use, or load it from the cache.

    `variant` must tell apart all the values that `function` closes over. It is compiled anew when
    any of the `sources` of `module`, by default its own, has changed.
    """
    if not _CAN_STORE:
        return transient(function)
    digest = _digest(_environment(module or function.__module__), variant)
    function.__qualname__ = f"{function.__name__}_{digest}"
    compiled: Any = transient(function)
    with suppress(RuntimeError):  # raised where no folder is writable
        compiled._cache = _Cache(function)
        compiled.compile = partial(compiled._cache.in_turn, compiled.compile)
    return cast(Kernel, compiled)
