"""Compiling Numba kernels, with a disk cache that many processes can share."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Kernels allocate nothing, and without reference counts their loops are free of atomics.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def transient(function: Kernel) -> Kernel:
    """Compile a kernel on first use, for this process only."""
    return cast(Kernel, numba.njit(**_OPTIONS)(function))


def helper(function: Kernel, inlined: bool = True) -> Kernel:
    """Compile a function that only kernels call, and which is inlined into them."""
    options = {**_OPTIONS, "forceinline": inlined, "no_cpython_wrapper": True}
    return cast(Kernel, numba.njit(**options)(function))


def subroutine(function: Kernel) -> Kernel:
    """A helper that is so long that inlining it would gain nothing, and be slow to compile."""
    return helper(function, inlined=False)


def cpu_features() -> str:
    return str(cpu_target.target_context.codegen().magic_tuple()[2])


@cache
def register_bytes() -> int:
    return 64 if "+avx512f" in cpu_features() else 32


@cache
def _environment() -> bytes:
    # Numba notices a change to a kernel's own file, but not to the helpers that it inlines.
    folder = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("cpu/*.py")))
    machine = cpu_target.target_context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
    return sha256(sources + repr(machine).encode()).digest()


def kernel(function: Kernel, *variant: object) -> Kernel:
    """Compile a kernel on first use. `variant` must tell apart all its constants and array types.

    Each variant gets a cache file of its own, because processes that add different variants to
    one file at the same time can leave its index pointing at the wrong code.
    """
    digest = sha256(_environment() + repr(variant).encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    compiled: Any = transient(function)
    with suppress(RuntimeError):  # raised where no folder is writable
        compiled.enable_caching()
    return cast(Kernel, compiled)
