"""The training loop, on Lightning Fabric.

The samples and the learning rate of a step follow from its number alone, which is why a resumed run
and a run on several devices repeat a plain one.
"""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from wirelap.app.training.setup import count_workers
from wirelap.configs.training import LoopConfig, TrainingConfig
from wirelap.data.datasets import Crops, Events, Sample
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.models.loss import SignalLoss
from wirelap.models.networks import build_network
from wirelap.models.runs import CHECKPOINT, Checkpoint, open_log

_MAX_GRADIENT_NORM = 1.0
_WARM_UP = 0.05  # of the steps


def learning_rate(config: LoopConfig, step: int) -> float:
    """A short linear rise, then half a cosine down to zero. Steps count from 0."""
    rise = min(1.0, (step + 1) / (_WARM_UP * config.steps))
    return config.learning_rate * rise * (1 + math.cos(math.pi * step / config.steps)) / 2


def batches(
    events: Events,
    config: TrainingConfig,
    workers: int,
    start: int = 0,
    rank: int = 0,
    world: int = 1,
) -> DataLoader[Sample]:
    """This process's share of the batches of every step from `start` on."""
    size = config.training.batch
    firsts = range(
        (start * world + rank) * size, config.training.steps * world * size, world * size
    )
    return DataLoader(
        Crops(events, config.seed),
        batch_sampler=(list(range(first, first + size)) for first in firsts),
        num_workers=workers,
        pin_memory=torch.cuda.is_initialized(),
    )


def train(
    fabric: Fabric,
    config: TrainingConfig,
    cells: CellMap,
    events: tuple[Events, Events],
    run: Path,
    resumed: Checkpoint | None = None,
    report: Callable[[int, float, float | None], object] = lambda step, loss, held_out: None,
) -> None:
    """Train on the first of `events`, validate on the second, and keep a checkpoint in `run`."""
    loop, start = config.training, resumed.step if resumed else 0
    torch.manual_seed(config.seed)
    if resumed:
        network = resumed.network(cells).train()
    else:
        network = build_network(cells, len(config.data.inputs), config.model)
    adam = torch.optim.Adam(network.parameters(), foreach=True)
    model, optimizer = fabric.setup(network, adam)
    scaler = fabric.strategy.precision
    if resumed:
        adam.load_state_dict(resumed.state["optimizer"])
        if resumed.state["scaler"]:
            scaler.load_state_dict(resumed.state["scaler"])
    criterion = SignalLoss(loop.pos_weight)
    held_out = Subset(events[1], range(min(len(events[1]), loop.validation_events)))
    workers = count_workers(loop, fabric.device.type)
    validation = DataLoader(held_out, num_workers=min(workers, len(held_out)))
    loader = batches(events[0], config, workers, start, fabric.global_rank, fabric.world_size)

    def losses(module: nn.Module, batch: Any) -> Tensor:
        frame, signal, live = (t.to(fabric.device, non_blocking=True) for t in batch[:3])
        result: Tensor = criterion(module(frame), signal, live)
        for name, value in zip(batch.name, result.tolist(), strict=True):
            if not math.isfinite(value):
                raise InputError(_diverged(f"{name}: the loss is {value}", step, run))
        return result

    with open_log(run, start) if fabric.is_global_zero else Path(os.devnull).open("w") as log:
        clock = time.perf_counter()
        for step, batch in enumerate(loader, start + 1):
            rate = adam.param_groups[0]["lr"] = learning_rate(loop, step - 1)
            loss = losses(model, batch).mean()
            fabric.backward(loss)
            fabric.clip_gradients(
                model, optimizer, max_norm=_MAX_GRADIENT_NORM, error_if_nonfinite=False
            )
            optimizer.step()
            optimizer.zero_grad()
            mean, check = float(fabric.strategy.all_reduce(loss.detach(), None, "mean")), None
            if step % loop.checkpoint_every == 0 or step == loop.steps:
                if not all(weights.isfinite().all() for weights in network.parameters()):
                    place = f"{batch.name[0]}: the weights are not finite"
                    raise InputError(_diverged(place, step, run))
                with torch.no_grad(), fabric.autocast():
                    check = float(torch.cat([losses(network, b) for b in validation]).mean())
            seconds, clock = time.perf_counter() - clock, time.perf_counter()
            row = (step, mean, check, rate, seconds)
            print(*("" if x is None else f"{x:.9g}" for x in row), sep=",", file=log, flush=True)
            if check is not None and fabric.is_global_zero:
                parts = {"network": network, "optimizer": adam, "scaler": scaler}
                state = {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
                Checkpoint(run / CHECKPOINT, config, cells.fingerprint, step, state).save()
            report(step, mean, check)


def _diverged(what: str, step: int, run: Path) -> str:
    kept = f"; {run / CHECKPOINT} is from before this" if (run / CHECKPOINT).exists() else ""
    return f"{what} at step {step}; is training.learning_rate too high?{kept}"
