import pytest
import torch

from wirelap import InputError
from wirelap.app.devices import choose_device


def test_the_default_is_a_gpu_where_there_is_one():
    assert choose_device().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert choose_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_a_device_that_is_not_there_lists_those_that_are(name):
    with pytest.raises(InputError, match=f"--device {name}: torch finds only cpu"):
        choose_device(name)
