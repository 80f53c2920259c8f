"""Starting Lightning Fabric: alone, under torchrun, or under SLURM."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy

from wirelap.configs.training import LoopConfig


@contextmanager
def launched(config: LoopConfig, device: torch.device) -> Iterator[Fabric]:
    """One process on `device`, or this one's place among those that torchrun or SLURM started."""
    options: dict[str, Any] = {
        "devices": [device.index] if device.index is not None and device.type == "cuda" else 1,
        "plugins": [LightningEnvironment()],
    }
    cluster: ClusterEnvironment | None = None
    if TorchElasticEnvironment.detect():
        cluster, local = TorchElasticEnvironment(), int(os.environ["LOCAL_WORLD_SIZE"])
    # A batch script sees SLURM_NTASKS too, but only srun starts the other tasks, as a step.
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in os.environ:
        cluster = SLURMEnvironment()
        local = cluster.world_size() // int(os.environ["SLURM_NNODES"])
    if cluster and cluster.world_size() > 1:
        options = {
            "devices": local,
            "num_nodes": cluster.world_size() // local,
            "strategy": DDPStrategy(broadcast_buffers=False),
            "plugins": [cluster],
        }
    precision = config.precision
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if fast else "32-true"
    fabric = Fabric(accelerator=device.type, precision=precision, **options)
    fabric.launch()
    try:
        yield fabric
    finally:
        if fabric.world_size > 1:
            torch.distributed.destroy_process_group()
