"""Timing and peak memory of one call."""

import ctypes
import gc
import platform
import re
import time
from pathlib import Path

import torch


def _finish(device):
    if device == "cuda":
        torch.cuda.synchronize()


def once(call, device):
    """Seconds and result."""
    _finish(device)
    start = time.perf_counter()
    result = call()
    _finish(device)
    return time.perf_counter() - start, result


def best(call, device, budget=0.5, least=1, most=50):
    """The least of as many timings as fit the budget, for a call that is already warm."""
    times = []
    while len(times) < least or (sum(times) < budget and len(times) < most):
        times.append(once(call, device)[0])
    return min(times)


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak(call, device):
    """Seconds, result, and the bytes held at the call's peak above those before it (Linux)."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return *once(call, device), torch.cuda.max_memory_allocated() - before
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    return *once(call, device), _status("VmHWM") - before


def hardware(device):
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = model[1] if model else platform.machine()
        name += f" ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
