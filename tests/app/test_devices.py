import pytest
import torch

from wirelap import InputError
from wirelap.app.devices import choose_device


def test_the_default_is_a_gpu_where_there_is_one():
    assert choose_device().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert choose_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize(("gpus", "local_rank", "index"), [(4, 2, 2), (1, 2, 0), (2, 3, 1)])
def test_each_task_takes_its_own_gpu(gpus, local_rank, index, monkeypatch):
    current = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for name, value in {"RANK": 4 + local_rank, "WORLD_SIZE": 8, "LOCAL_RANK": local_rank}.items():
        monkeypatch.setenv(name, str(value))
    assert choose_device("cuda") == torch.device("cuda", index) and current == [f"cuda:{index}"]
    assert choose_device("cuda:0").index == 0


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_a_device_that_is_not_there_lists_those_that_are(name):
    with pytest.raises(InputError, match=f"--device {name}: torch finds only cpu"):
        choose_device(name)
