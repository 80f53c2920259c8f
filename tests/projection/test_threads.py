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
