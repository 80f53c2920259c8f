"""Fixtures that run a test over every backend.

Without a GPU, Triton's interpreter runs the CUDA kernels.
"""

import os
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from wirelap.projection import backends

GPU = torch.cuda.is_available()
if not GPU:  # Triton reads this when it is first imported, which torch's compiler may do.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def quicker_interpreter():
    """It patches `tl` anew for every call of a function, though the launch has done so; and it
    computes overflow checks whose results it reads only in debug mode."""
    with pytest.MonkeyPatch.context() as patch:
        if not GPU and find_spec("triton"):
            from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

            def call(self, *args, slowly=InterpretedFunction.__call__, **kwargs):
                ours = self.fn.__module__.startswith("wirelap")
                return self.rewrite()(*args, **kwargs) if ours else slowly(self, *args, **kwargs)

            patch.setattr(InterpretedFunction, "__call__", call)
            options = replace(interpreter_builder.options, sanitize_overflow=False)
            patch.setattr(interpreter_builder, "options", options)
        yield


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request, monkeypatch):
    """Choose a backend, and give the device that it runs on here."""
    if request.param == "cuda" and find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if request.param == "cuda":
        request.getfixturevalue("quicker_interpreter")
        # Most tests make a call only once, and would otherwise never see it replayed.
        monkeypatch.setattr("wirelap.projection.backends.cuda.replay.RECORD_FIRST", True)
    backend = import_module(f"wirelap.projection.backends.{request.param}")
    on_gpu = GPU and request.param == "cuda"
    if not on_gpu:
        monkeypatch.setitem(backends.CHOSEN, torch.device("cpu"), backend)
    if request.param == "reference":
        monkeypatch.setattr(backend, "BLOCK", 64)
    torch.manual_seed(0)
    return "cuda" if on_gpu else "cpu"


@pytest.fixture(params=[-2, -1], ids=["ticks-last", "ticks-first"])
def dim(request):
    return request.param
