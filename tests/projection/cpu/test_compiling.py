"""The compile cache: whatever state it is in, a kernel gives the right result."""

import errno
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numba
import pytest
from filelock import FileLock

from wirelap.projection.backends import compiling, cpu, runs


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path / "wirelap"


def call(factor=2, value=21):
    """As in a new process: the result, and whether the kernel came from the cache."""

    def scale(x):
        return factor * x

    function = compiling.kernel(scale, factor, module=runs.__name__)
    return function(value), bool(function.stats.cache_hits)


def test_each_variant_and_type_is_stored_once(folder):
    for cached in (False, True):
        assert [call(), call(3), call(2, 0.25)] == [(42, cached), (63, cached), (0.5, cached)]
    assert gc.isenabled()


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:-100], lambda code: code[:999] + bytes(64) + code[1063:]],
    ids=["empty", "cut short", "a hole"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    call()
    (path,) = folder.glob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [call(), call()] == [(42, False), (42, True)]


@pytest.mark.parametrize("refused", ["pathlib.Path.write_bytes", "filelock.FileLock.acquire"])
def test_a_full_quota_only_costs_time(folder, monkeypatch, refused):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(refused, refuse)
    assert call() == (42, False)


def test_a_kernel_that_another_process_is_compiling_is_awaited(folder, monkeypatch):
    call()
    (path,) = folder.glob("*.nbc")
    code = path.read_bytes()
    path.unlink()
    with ThreadPoolExecutor() as pool, FileLock(path.with_suffix(".lock")):
        second = pool.submit(call)
        assert wait([second], 0.2).not_done
        path.write_bytes(code)
    assert second.result() == (42, True)

    path.unlink()
    monkeypatch.setattr(compiling, "PATIENCE", 0.05)
    with FileLock(path.with_suffix(".lock")):  # That process hangs.
        assert call() == (42, False)


def test_an_edited_source_is_compiled_again(folder, monkeypatch):
    call()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p).replace(b"LONGEST = 4", b"L = 5"))
    monkeypatch.setattr(compiling, "_environment", compiling._environment.__wrapped__)
    assert call() == (42, False)


def test_a_kernel_depends_on_the_sources_that_it_imports_and_no_others():
    def names(module):
        found = compiling.sources(f"{cpu.__name__}.{module}")
        return {name.removeprefix(f"{compiling.__package__}.") for name in found}

    sums, gather = names("coincidence.sums"), names("cells.gather")
    assert {"runs", "compiling", "cpu.simd", "cpu.coincidence.tables"} <= sums
    assert {"cpu.simd", "cpu.tiles", "cpu.cells.sweep"} <= gather
    assert not [name for name in gather if "coincidence" in name or name == "runs"]
    assert "cpu.cells.sweep" not in sums


def test_no_kernel_uses_a_constant_of_a_package():
    """`sources` leaves out every `__init__.py`."""
    constants = {name for name in vars(sys.modules[compiling.__package__]) if name.isupper()}
    for path in Path(cpu.__file__).parent.rglob("*.py"):
        text = path.read_text()
        for line in text.splitlines() if re.search(r"import.* (kernel|helper)\b", text) else ():
            if line.startswith(f"from {compiling.__package__} import"):
                assert not constants & set(line.replace(",", " ").split()), path
