"""How much memory this process may still take: every layer asks here before a large allocation.

On a cluster the limit is seldom the machine's. SLURM, HTCondor and containers put a job into a
control group (cgroup), and Linux kills it, with no message, when that group or any group above it
passes its limit.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

from wirelap.errors import InputError

_PROC = Path("/proc")
_SMALL = 1 << 24  # bytes. Asking the kernel would take longer than working on less than this.


def check_memory(size: float, what: str) -> None:
    """Refuse `what` if its `size` in bytes is more than this process can still have."""
    if size > _SMALL and size > (available := available_memory()):
        raise InputError(
            f"{what} needs {size / 1e9:.3g} GB, over the limit of the memory available "
            f"({available / 1e9:.3g} GB)"
        )


def available_memory() -> float:
    """Bytes left by the machine, the job's cgroups (v1 or v2), `ulimit -v` and `ulimit -d`.

    Off Linux it is the machine's whole memory, or infinite where even that is unknown.
    """
    status, limits = _text(_PROC / "self/status"), _text(_PROC / "self/limits")
    left = [
        _number(_text(_PROC / "meminfo"), "MemAvailable:", _physical() / 1024) * 1024,
        _number(limits, "Max address space", inf) - _number(status, "VmSize:", 0) * 1024,
        _number(limits, "Max data size", inf) - _number(status, "VmData:", 0) * 1024,
    ]
    for file in _limit_files(_PROC):
        # v2 writes "max" for no limit, and v1 a number near 2**63.
        if (limit := _number(_text(file), "", inf)) < 2**62:
            # Cached files count towards a group's usage too, but the kernel drops those on demand.
            stat = _text(file.with_name("memory.stat"))
            held = ("anon", "shmem") if file.name == "memory.max" else ("total_rss", "total_shmem")
            left.append(limit - sum(_number(stat, name, 0) for name in held))
    return max(min(left), 0)


@cache
def _limit_files(proc: Path) -> tuple[Path, ...]:
    """The file with the memory limit of this process's cgroup, and of each cgroup above it."""
    groups = _text(proc / "self/cgroup")
    return (
        *_upwards(proc, re.search(r"(?m)^0::(.*)", groups), "cgroup2 ", "memory.max"),
        *_upwards(
            proc,
            re.search(r"(?m)^\d+:[^:]*\bmemory\b[^:]*:(.*)", groups),
            r"cgroup \S+ \S*\bmemory\b",
            "memory.limit_in_bytes",
        ),
    )


def _upwards(proc: Path, group: re.Match[str] | None, kind: str, name: str) -> Iterator[Path]:
    # A mount shows the tree of groups from `root` down. In a container, that is its own group.
    mounts = re.findall(
        rf"(?m)^(?:\S+ ){{3}}(\S+) (\S+) .* - {kind}", _text(proc / "self/mountinfo")
    )
    for root, folder in mounts:
        if group and Path(group[1]).is_relative_to(root):
            below = Path(group[1]).relative_to(root)
            yield from (Path(folder, part, name) for part in (below, *below.parents))


def _physical() -> float:
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return inf


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _number(text: str, label: str, default: float) -> float:
    found = re.search(rf"(?m)^{label}[ \t]*(\d+)", text)
    return float(found[1]) if found else default
