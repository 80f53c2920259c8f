import ctypes
import itertools
import os
import runpy
import sys
import threading

import pytest
import torch

from wirelap.projection.backends.cpu import threads


@pytest.fixture(params=[2, 8], ids=["torch's threads", "our own"])
def members(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_tasks_run_at_the_same_time(members):
    barrier, done = threading.Barrier(2, timeout=30), []
    threads.run(lambda task: (barrier.wait(), done.append(task)), "ab")
    assert sorted(done) == ["a", "b"]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", "ab")
def test_an_error_in_any_task_is_raised(members, error, failing):
    def work(task):
        if task == failing:
            raise error

    with pytest.raises(error):
        threads.run(work, "ab")


def test_every_task_runs_once(members):
    done = []
    threads.run(done.append, range(200))
    assert sorted(done) == list(range(200))


def test_ctrl_c_is_never_lost(members):
    """Python handles a signal on entering a function, so interrupt each entry in its turn."""
    threads.run(abs, [1, 2])
    for nth in itertools.count():
        entered = itertools.count()

        def interrupt(frame, event, _, nth=nth, entered=entered):
            if frame.f_globals is vars(threads) and event == "call" and next(entered) == nth:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            threads.run(abs, [1, 2])
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
        break
    assert 2 < next(entered) <= nth, "the call returned although it was interrupted"


def test_without_fork_or_openmp(monkeypatch):
    """As on Windows."""

    def no_library(name):
        raise OSError(name)

    for name in ("register_at_fork", "sysconf"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(ctypes, "CDLL", no_library)
    done = []
    runpy.run_path(threads.__file__)["run"](done.append, range(20))
    assert sorted(done) == list(range(20))
