"""The `--device` option of every command that projects."""

from typing import TYPE_CHECKING, Annotated

import typer

from wirelap.errors import InputError

if TYPE_CHECKING:
    import torch

DeviceOption = Annotated[
    str, typer.Option(help="cpu, cuda or cuda:N. With auto, a CUDA GPU where there is one.")
]


def choose_device(name: str = "auto") -> "torch.device":
    """The device that `--device` names, if this machine has it."""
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
    return torch.device(name)
