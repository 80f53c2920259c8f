"""The `--device` option of every command that projects."""

from typing import TYPE_CHECKING, Annotated

import typer

from wirelap.app.tasks import this_task
from wirelap.errors import InputError

if TYPE_CHECKING:
    import torch

DeviceOption = Annotated[
    str, typer.Option(help="cpu, cuda or cuda:N. With auto, a CUDA GPU where there is one.")
]


def choose_device(name: str = "auto") -> "torch.device":
    """The device that `--device` names, if this machine has it.

    Among several tasks, `auto` and `cuda` are this task's own GPU. Tasks that outnumber the GPUs
    which they see take them in turn, so under `srun --gpus-per-task=1` each has its `cuda:0`.
    """
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"]
    if accelerator is not None:
        count = torch.accelerator.device_count()
        present += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if name not in present:
        raise InputError(f"--device {name}: torch finds only {', '.join(present)} on this machine")
    if name == "cuda" and (task := this_task()).count > 1:
        name = f"cuda:{task.local_rank % count}"
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)  # or every task would also take memory on GPU 0
    return torch.device(name)
