import os
import subprocess
import sys

import pytest

from wirelap import InputError, memory

GB = 10**9
V1 = "40 36 0:36 {root} {folder} rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "46 36 0:42 {root} {folder} rw,relatime - cgroup2 cgroup2 rw\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stand in for /proc and /sys/fs/cgroup, on a machine with 64 GB free."""

    def make(group, mount, files, root="/"):
        files = {f"cgroup/{name}": text for name, text in files.items()} | {
            "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:   {64 * GB // 1024} kB\n",
            "proc/self/cgroup": f"3:cpu,cpuacct:/elsewhere\n{group}\n",
            "proc/self/mountinfo": mount.format(root=root, folder=tmp_path / "cgroup"),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
        return memory.available_memory()

    return make


def test_a_v2_limit_above_the_own_group_counts_less_what_cannot_be_dropped(machine):
    files = {
        "job/memory.max": 8 * GB,
        "job/memory.stat": f"anon_thp 7\nanon {2 * GB}\nfile {5 * GB}\nshmem {GB}",
        "job/step/memory.max": 7 * GB,
        "job/step/task/memory.max": "max",
        "other/memory.max": GB,
    }
    assert machine("0::/job/step/task", V2, files) == 5 * GB
    memory.check_memory(5 * GB, "this")
    with pytest.raises(InputError, match=r"that needs 6 GB, .* \(5 GB\)"):
        memory.check_memory(6 * GB, "that")


def test_a_nested_v1_limit(machine):
    files = {
        "memory.limit_in_bytes": 2**63 - 4096,
        "slurm/job/memory.limit_in_bytes": 4 * GB,
        "slurm/job/memory.stat": f"rss 0\ntotal_cache {GB}\ntotal_rss_huge 5\ntotal_rss {GB}",
        "slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
    }
    assert machine("4:memory:/slurm/job/step\n0::/", V1, files) == 3 * GB


def test_a_container_sees_its_own_group_at_the_top(machine):
    files = {"memory.limit_in_bytes": 2 * GB}
    assert machine("4:memory:/docker/abc", V1, files, root="/docker/abc") == 2 * GB


def test_without_limits_it_is_what_the_machine_has_free(machine):
    assert machine("0::/user", V2, {"user/memory.max": "max"}) == 64 * GB


def test_off_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}.get)
    assert memory.available_memory() == 4096000
    monkeypatch.delattr(os, "sysconf")
    assert memory.available_memory() == float("inf")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_ulimit(limit):
    code = (
        f"import resource, wirelap.memory as m; resource.setrlimit(resource.{limit}, (10**8,) * 2);"
        "print(m.available_memory())"
    )
    assert 1e7 < float(subprocess.check_output([sys.executable, "-c", code])) < 1e8
