"""How much memory this process may still take. Every layer asks here."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from wirelap.errors import InputError


def check_memory(size: float, what: str) -> None:
    """Refuse `what` if its `size` in bytes is more than this process can still have."""
    if size > (available := available_memory()):
        raise InputError(
            f"{what} needs {size / 1e9:.1f} GB, over the limit of the memory available "
            f"({available / 1e9:.1f} GB)"
        )


def available_memory() -> float:
    """Bytes left by the machine, the container and `ulimit -v`; infinite where unknown."""
    if sys.platform != "linux":
        return float("inf")
    in_use = _number("/proc/self/status", r"VmSize:\s+(\d+)", 0) * 1024
    return min(
        _number("/proc/meminfo", r"MemAvailable:\s+(\d+)") * 1024,
        _number("/proc/self/limits", r"Max address space\s+(\d+)") - in_use,
        _number("/sys/fs/cgroup/memory.max", r"(\d+)")
        - _number("/sys/fs/cgroup/memory.stat", r"\banon (\d+)", 0),
    )


def _number(path: str, pattern: str, default: float = float("inf")) -> float:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace")):
            return float(found[1])
    return default
