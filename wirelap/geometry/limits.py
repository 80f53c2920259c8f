"""The limits on input, checked before the memory is taken."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from wirelap.errors import InputError

MAX_CELLS = 500_000_000
MAX_WIRES = 5_000_000
MAX_FILE_BYTES = 1 << 30
_BYTES_A_CELL = 70  # at the peak of a build


def check_cells(cells: float) -> None:
    """Refuse to build a map of about this many cells if it is too large."""
    if cells > MAX_CELLS:
        raise InputError(
            f"about {cells:,.0f} cells, over the limit of {MAX_CELLS // 10**6}M cells in one map; "
            "take fewer anodes or a wider pitch"
        )
    check_memory(cells * _BYTES_A_CELL, f"a map of about {cells:,.0f} cells")


def check_wires(wires: float) -> None:
    """Refuse a detector with too many wires."""
    if wires > MAX_WIRES:
        raise InputError(f"{wires:,.0f} wires, over the limit of {MAX_WIRES // 10**6}M wires")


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
