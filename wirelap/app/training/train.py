"""`wirelap train`: starting or resuming a run, and telling how it goes."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric

from wirelap.app.devices import choose_device
from wirelap.app.progress import note, progress
from wirelap.app.terminal import printable
from wirelap.app.training.events import by_anode, run_events
from wirelap.app.training.folder import Logs, locked
from wirelap.app.training.launch import launched, together
from wirelap.app.training.loop import train
from wirelap.app.training.setup import configured
from wirelap.configs.training import TrainingConfig, is_own, training_presets
from wirelap.data.anodes import Anodes
from wirelap.data.datasets import FileEvents
from wirelap.data.datasets.file_pairs import pair_files
from wirelap.errors import InputError, naming
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.loss import build_loss
from wirelap.models.runs import CHECKPOINT, Checkpoint, load_weights


def train_run(
    source: str | None,
    changes: dict[str, Any],
    run: Path,
    resume: bool,
    device: str,
    detector: str | None = None,
    check: bool = True,
) -> None:
    """Train by the config `source`, or else by that of the checkpoint, or else by `toy`."""
    if run.is_file():
        raise InputError(f"{run}: it is a file, and a run is a folder")
    if source and source not in training_presets() and Path(source, CHECKPOINT).exists():
        raise InputError(f"{source}: it is a run, not a config; to go on, give -o RUN --resume")
    stored = _stored_config(run, changes) if resume and source is None else None
    config = _with_files_listed(configured(source or stored or "toy", detector, **changes))
    with launched(config.training, choose_device(device)) as fabric, ExitStack() as stack:
        _check_one_run(fabric, config, run)
        with together(fabric):
            if fabric.is_global_zero:
                stack.enter_context(locked(run))
        # Only now, under the lock, is it known what the folder holds.
        if (run / CHECKPOINT).exists() and not resume:
            raise InputError(f"{run}: it holds a run; add --resume, or name another with -o")
        _train(fabric, config, run, check)


def _stored_config(run: Path, changes: dict[str, Any]) -> TrainingConfig:
    """The checkpoint's own config, unless to follow it would import a class that it names."""
    if not (run / CHECKPOINT).exists():
        raise InputError(f"{run}: it holds no checkpoint to resume; name a config to start from")
    config = Checkpoint.load(run).config
    kind = "" if changes.get("model", {}).get("kind") else config.model.kind
    for own in filter(is_own, [kind, config.training.loss or ""]):
        raise InputError(
            f"{run}: it was trained with the class {own}, and a checkpoint never runs code by "
            "itself; to resume, name the config too"
        )
    return config


def _train(fabric: Fabric, config: TrainingConfig, run: Path, check: bool) -> None:
    say, steps = note if fabric.is_global_zero else lambda text: None, config.training.steps
    resumed = Checkpoint.load(run) if (run / CHECKPOINT).exists() else None
    # The classes come before the files, which may take an hour to read.
    anodes, criterion = Anodes.of(config), build_loss(config.training, fabric.device)
    if resumed:
        _check_same(config, resumed)
        start = replace(resumed, config=config)
        networks = start.networks(anodes, config.model.kind)
        if resumed.step >= steps:
            if fabric.is_global_zero:
                print(printable(f"{run}: already at step {resumed.step}; --steps trains further"))
            return
    else:
        start = Checkpoint(run / CHECKPOINT, config, anodes.fingerprint(anodes.first), 0, {})
        networks = AnodeNetworks(anodes, config)
        if config.training.init:
            with naming("training.init"):
                load_weights(networks.first, config.training.init)
    with together(fabric):
        logs = Logs(run, config.training.loggers if fabric.is_global_zero else (), start.step)
    with together(fabric):
        events = run_events(anodes, config, run, resumed, check)
    used = list(events[0].anodes | events[1].anodes)
    start = replace(start, others=[anodes.fingerprint(anode) for anode in used])

    kind, detector = Path(config.model.kind).name, anodes.cells(used[-1]).source
    place = f"{fabric.world_size} x {fabric.device.type}"
    say(f"Training {kind} for {detector} (anode {', '.join(used)}) on {place}")
    for what, part in zip(("Training on", "Holding out"), events, strict=True):
        several = len(used) > 1 and isinstance(part, FileEvents)
        say(f"{what} {part}" + several * f"; by anode, {by_anode(part.anodes)}")
    for text in events[0].warnings:
        say(text)
    if resumed:
        say(f"Resuming from step {resumed.step}")
    started = time.perf_counter()
    with logs, progress("Training", fabric.is_global_zero) as advance:

        def report(step: int, loss: float, held_out: float | None) -> None:
            advance(step, steps)
            if held_out is not None:
                say(f"step {step}: loss {loss:.4f}, held-out loss {held_out:.4f}")

        drawn = train(fabric, start, networks, criterion, events, logs, report)
    if fabric.is_global_zero:
        if len(used) > 1:
            print(f"Samples in steps {start.step + 1} to {steps}, by anode, {by_anode(drawn)}")
        model = ["--model", config.model.kind] if is_own(config.model.kind) else []
        command = shlex.join(["wirelap", "evaluate", str(run), *model])
        print(printable(f"Trained in {time.perf_counter() - started:.0f} s. Next: {command}"))


def _with_files_listed(config: TrainingConfig) -> TrainingConfig:
    """Patterns replaced by today's files, so that new ones cannot change what was held out."""
    pairs = pair_files(config.data.files, config.data.truth_files)
    truths = [truth for _, truth in pairs] if config.data.truth_files else []
    return configured(config, data={"files": [path for path, _ in pairs], "truth_files": truths})


def _keys(config: TrainingConfig) -> dict[str, Any]:
    """The settings of the network and the events. Files may move, so they count by name."""

    def name(value: Any) -> Any:
        if isinstance(value, tuple):
            return [name(item) for item in value]
        return value.name if isinstance(value, Path) else value

    tables = config.model_dump(include={"model", "data", "simulation"})
    flat = {f"{t}.{key}": name(value) for t in tables for key, value in tables[t].items()}
    flat["model.kind"] = Path(config.model.kind).name
    return {"seed": config.seed, "anodes": name(config.anodes), **flat}


def _check_one_run(fabric: Fabric, config: TrainingConfig, run: Path) -> None:
    """Refuse tasks that were each given a run of their own: all but the first would be lost."""
    loop = config.training.model_dump(exclude={"init", "loss", "workers"})
    own = _keys(config) | {f"training.{key}": loop[key] for key in loop}
    own["the folder"] = run.resolve().name
    first = fabric.broadcast(own)
    with together(fabric):
        for key in (key for key in own if own[key] != first[key]):
            raise InputError(
                f"{key} is {first[key]!r:.200} in task 0 and {own[key]!r:.200} in task "
                f"{fabric.global_rank}, but the tasks of one srun or torchrun train one network; "
                "start each run with an srun of its own"
            )


def _check_same(config: TrainingConfig, resumed: Checkpoint) -> None:
    """The [training] table may change; the network and the events may not."""
    before, now = _keys(resumed.config), _keys(config)
    for key in now:
        if now[key] != before[key]:
            raise InputError(
                f"{resumed.path}: it was trained with {key} = {before[key]!r:.200}, not "
                f"{now[key]!r:.200}; resume it as it was, or start another run from its weights "
                "with --init"
            )
