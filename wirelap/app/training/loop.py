"""The training loop, on Lightning Fabric.

The samples, the learning rate and the random numbers of a step follow from its number alone, which
is why a resumed run and a run on several devices repeat a plain one.
"""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, default_collate

from wirelap.app.training.folder import Logs
from wirelap.app.training.launch import together
from wirelap.app.training.setup import count_workers, loader_options
from wirelap.configs.training import LoopConfig, TrainingConfig, is_own
from wirelap.data.datasets import Crops, Events, Sample
from wirelap.errors import InputError
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.loss import Loss
from wirelap.models.own_classes import running
from wirelap.models.runs import Checkpoint

Batch = dict[str, Any]
"""For each anode that has samples in the batch, those stacked into one `Sample` of tensors."""

_MAX_GRADIENT_NORM = 1.0
_WARM_UP = 0.05  # of the steps


def learning_rate(config: LoopConfig, step: int) -> float:
    """A short linear rise, then half a cosine down to zero. Steps count from 0."""
    rise = min(1.0, (step + 1) / (_WARM_UP * config.steps))
    return config.learning_rate * rise * (1 + math.cos(math.pi * step / config.steps)) / 2


def _stacked(samples: list[Sample]) -> Batch:
    anodes = dict.fromkeys(sample.anode for sample in samples)
    return {anode: default_collate([s for s in samples if s.anode == anode]) for anode in anodes}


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
        collate_fn=_stacked,
        pin_memory=torch.cuda.is_initialized(),
        **loader_options(workers),
    )


def train(
    fabric: Fabric,
    start: Checkpoint,
    networks: AnodeNetworks,
    criterion: Loss,
    events: tuple[Events, Events],
    logs: Logs,
    report: Callable[[int, float, float | None], object],
) -> dict[str, int]:
    """Train on the first of `events` and validate on the second, from `start` and into its file.

    Returns how many samples each anode gave, in all the processes.
    """
    config, loop = start.config, start.config.training
    own_code = is_own(config.model.kind) or loop.loss
    workers = count_workers(loop, fabric.device.type)
    held_out = Subset(events[1], range(min(len(events[1]), loop.validation_events)))
    validation = DataLoader(
        held_out, collate_fn=_stacked, **loader_options(min(workers, len(held_out)))
    )

    def losses(module: nn.Module, batch: Batch) -> Tensor:
        frame, signal, live = (
            {anode: own[part].to(fabric.device, non_blocking=True) for anode, own in batch.items()}
            for part in range(3)
        )
        logits = module(frame)
        return torch.cat([criterion(logits[a], signal[a], live[a]) for a in batch])

    def check_finite(values: Tensor, batch: Batch) -> Tensor:
        names = [name for own in batch.values() for name in own.name]
        for name, value in zip(names, values.tolist(), strict=True):
            if not math.isfinite(value):
                raise _diverged(f"{name}: the loss is {value}", step, start)
        return values

    def validate(held_out: Any) -> float:
        networks.eval()
        with torch.no_grad(), fabric.autocast():
            values = [check_finite(losses(networks, batch), batch) for batch in held_out]
        networks.train()
        return float(torch.cat(values).mean())

    step, drawn = start.step, dict.fromkeys(events[0].anodes, 0)
    networks.train().to(fabric.device)
    with together(fabric):
        # So that a user's class fails now, if it does, and not at the first checkpoint.
        if own_code:
            validate([_stacked([events[1][0]])])
        for anode in events[0].anodes | events[1].anodes:
            networks.on(anode)
    adam = torch.optim.Adam(networks.parameters(), foreach=True)
    model, optimizer = fabric.setup(networks, adam)
    scaler = fabric.strategy.precision
    _restore(start, adam, scaler)
    parts: dict[str, Any] = {"optimizer": adam, "scaler": scaler, "network": networks.first}

    loader = batches(events[0], config, workers, step, fabric.global_rank, fabric.world_size)
    clock = time.perf_counter()
    for step, batch in enumerate(loader, start.step + 1):
        rate = adam.param_groups[0]["lr"] = learning_rate(loop, step - 1)
        seeds = np.random.SeedSequence([config.seed, 2, step, fabric.global_rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))  # for dropout
        with together(fabric):
            loss = check_finite(losses(model, batch), batch).mean()
            if not loss.requires_grad:
                raise InputError("the loss has no gradient: is something in it detached?")
        if fabric.world_size > 1 and is_own(config.model.kind):
            # DDP waits for a gradient of every parameter, whether the network has used it or not.
            loss = loss + 0 * sum(weights.sum() for weights in networks.parameters())
        with running("the backward pass") if own_code else nullcontext():
            fabric.backward(loss)
        fabric.clip_gradients(
            model, optimizer, max_norm=_MAX_GRADIENT_NORM, error_if_nonfinite=False
        )
        optimizer.step()
        optimizer.zero_grad()
        mean, check = float(fabric.strategy.all_reduce(loss.detach(), None, "mean")), None
        for anode, own in batch.items():
            drawn[anode] += len(own.name)
        with together(fabric):
            if step % loop.checkpoint_every == 0 or step == loop.steps:
                if not all(weights.isfinite().all() for weights in networks.parameters()):
                    place = f"{next(iter(batch.values())).name[0]}: the weights are not finite"
                    raise _diverged(place, step, start)
                check = validate(validation)
            seconds, clock = time.perf_counter() - clock, time.perf_counter()
            logs.add(step, mean, check, rate, seconds)
            if check is not None and fabric.is_global_zero:
                state = {name: part.state_dict() for name, part in parts.items()}
                replace(start, step=step, state=state).save()
        report(step, mean, check)
    counts = torch.tensor(list(drawn.values()), device=fabric.device)
    return dict(zip(drawn, fabric.strategy.all_reduce(counts, None, "sum").tolist(), strict=True))


def _restore(start: Checkpoint, adam: torch.optim.Adam, scaler: Any) -> None:
    """Go on with a checkpoint's moments. torch matches them by position, and checks nothing."""
    try:
        if stored := start.state.get("optimizer"):
            adam.load_state_dict(adam.state_dict() | {"state": stored["state"]})
        for weights, own in adam.state.items():
            shapes = [own[name].shape for name in ("step", "exp_avg", "exp_avg_sq")]
            if shapes != [(), weights.shape, weights.shape] or own["step"] < 0:
                raise ValueError("its moments have other shapes than the parameters")
        if stored := start.state.get("scaler"):
            scaler.load_state_dict(stored)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{start.path}: its optimiser does not fit the network ({error}); "
            "start another run from its weights with --init"
        ) from error


def _diverged(what: str, step: int, start: Checkpoint) -> InputError:
    kept = f"; {start.path} is from before this" if start.path.exists() else ""
    return InputError(f"{what} at step {step}; is training.learning_rate too high?{kept}")
