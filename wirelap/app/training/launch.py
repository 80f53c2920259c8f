"""Joining the tasks that torchrun or srun started into one training, on Lightning Fabric.

Lightning's own detection wants equal tasks on each node, all GPUs visible to each, and a job that
is not named `bash` or `interactive`. Here each task is instead a node with one device, which fits
however the tasks were laid out.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy

from wirelap.app.tasks import this_task
from wirelap.app.terminal import complaint
from wirelap.configs.training import LoopConfig
from wirelap.errors import InputError


class _TaskAsNode(LightningEnvironment):
    """Where the tasks meet: at MASTER_ADDR and MASTER_PORT, or else on srun's first node."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        nodes = os.getenv("SLURM_STEP_NODELIST", "127.0.0.1")
        return os.getenv("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        # Two steps of one job may share a node. The system hands out the ports from 32768 up.
        job, step = (int(os.getenv(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        return int(os.getenv("MASTER_PORT") or 15000 + (101 * job + step) % 15000)

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return this_task().rank


@contextmanager
def launched(config: LoopConfig, device: torch.device) -> Iterator[Fabric]:
    """This process's part in the training, on `device`. Alone, it is the whole of it."""
    precision, tasks = config.precision, this_task().count
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if fast else "32-true"
    fabric = Fabric(
        accelerator=device.type,
        devices=[device.index] if device.index is not None and device.type == "cuda" else 1,
        num_nodes=tasks,
        strategy=DDPStrategy(broadcast_buffers=False) if tasks > 1 else "auto",
        precision=precision,
        plugins=[_TaskAsNode()],
    )
    # torch 2.13 has a new name for it, which 2.11 does not know.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    fabric.launch()
    try:
        yield fabric
    finally:
        if tasks > 1:
            torch.distributed.destroy_process_group()


@contextmanager
def together(fabric: Fabric) -> Iterator[None]:
    """If bad input or a full disk stops one task within this block, all stop with its message.

    The others would otherwise wait for it, and end in a traceback.
    """
    failure = None
    try:
        yield
    except (InputError, OSError) as error:
        if fabric.world_size == 1:
            raise
        failure = complaint(error)
    if fabric.world_size > 1 and fabric.all_reduce(torch.tensor(float(bool(failure)))):
        messages: list[str | None] = [None] * fabric.world_size
        torch.distributed.all_gather_object(messages, failure)
        raise InputError(next(filter(None, messages)))
