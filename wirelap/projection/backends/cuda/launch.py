"""Starts a Triton kernel, and finds out for `backend_for` whether Triton can serve a GPU at all."""

import os
from shutil import which
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from wirelap.projection.backends.cuda.replay import StandIn

# Annotations for the reader. Triton looks at them, and knows no `type` statement.
# ruff: noqa: UP040
Pointer: TypeAlias = tl.tensor  # to the first element of a tensor
Block: TypeAlias = tl.tensor  # a small array, which a program holds in its registers
Scalar: TypeAlias = tl.tensor


def fitted(columns: int, count: int) -> int:
    """Narrow a tile of `columns` to the least power of two that covers `count` of them."""
    return min(columns, 1 << (count - 1).bit_length())


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` cover `count`."""
    return -(-count // size)


class Launch:
    """Starts a kernel on a device, in its current stream, with arguments of one signature.

    Triton takes longer to choose among a kernel's compiled variants than to start one. So it is
    asked once, and that variant is kept.
    """

    def __init__(self, kernel: Any, programs: int, device: int, constants: dict[str, Any]) -> None:
        self.kernel, self.grid, self.device = kernel, (programs, 1, 1), device
        self.constants = constants
        self.chosen: tuple[Any, list[Any]] | None = None

    def run(self, *args: Any) -> None:
        with torch.cuda.device(self.device):
            if self.chosen is not None:
                start, rest = self.chosen
                start(*args, *rest)
                return
            compiled = self.kernel[self.grid](*args, **self.constants, enable_fp_fusion=True)
            if isinstance(compiled, CompiledKernel):  # Triton's interpreter has none.
                # It takes all the kernel's arguments in order, the compile-time ones too.
                rest = [self.constants[name] for name in self.kernel.arg_names[len(args) :]]
                self.chosen = compiled[self.grid], rest


def launch(kernel: Any, programs: int, like: Tensor, *args: Any, **constants: Any) -> None:
    """Run on `like`'s device, in its current stream; or record that, if `like` stands in."""
    run = Launch(kernel, programs, like.get_device(), constants).run
    if isinstance(like, StandIn):
        like.recording.note(None, run, *args)
    else:
        run(*args)


@triton.jit
def trial_kernel(out: Pointer) -> None:
    tl.store(out, 0)


def obstacle(device: torch.device) -> str:
    """Why Triton cannot run our kernels on a GPU; or "" if it can.

    It is settled once, on a kernel too simple to be at fault. So the failure of any other kernel is
    not caught: it is a bug of ours, or a lack of memory.
    """
    # AMD's compiler has no `maxnreg`, and cards before Volta lack the atomics of `table_kernel`.
    if torch.version.hip or torch.cuda.get_device_capability(device) < (7, 0):
        return "its kernels need an NVIDIA card of compute capability 7.0 or more"
    # The trial would miss this if another machine had left its result in a shared cache.
    if not any(map(which, [os.environ.get("CC", "gcc"), "clang"])):
        return "Triton needs a C compiler; install gcc or clang, or set CC"
    out = torch.empty(1, dtype=torch.int32, device=device)
    try:
        launch(trial_kernel, 1, out, out, maxnreg=128)
    except Exception as error:  # from a compiler, the linker or the driver, so of any type
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise
        return f"Triton cannot build a kernel ({type(error).__name__}: {error})"
    return ""
