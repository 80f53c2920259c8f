"""`wirelap train`: starting or resuming a run, and telling how it goes."""

import shlex
import time
from pathlib import Path
from typing import Any

from wirelap.app.devices import choose_device
from wirelap.app.progress import note, progress
from wirelap.app.terminal import printable
from wirelap.app.training.launch import launched
from wirelap.app.training.loop import train
from wirelap.app.training.setup import configured, maps_of
from wirelap.configs.training import TrainingConfig, training_presets
from wirelap.data.datasets import open_events
from wirelap.data.datasets.file_pairs import pair_files
from wirelap.errors import InputError
from wirelap.models.runs import CACHE, CHECKPOINT, Checkpoint, logged_rows


def train_run(
    source: str | None,
    changes: dict[str, Any],
    run: Path,
    resume: bool,
    device: str,
    detector: str | None = None,
) -> None:
    """Train by the config `source`, or else by that of the checkpoint, or else by `toy`."""
    if run.is_file():
        raise InputError(f"{run}: it is a file, and a run is a folder")
    if source and source not in training_presets() and Path(source, CHECKPOINT).exists():
        raise InputError(f"{source}: it is a run, not a config; to go on, give -o RUN --resume")
    chosen, resumed = choose_device(device), None
    if (run / CHECKPOINT).exists():
        if not resume:
            raise InputError(f"{run}: it holds a run; add --resume, or name another with -o")
        resumed = Checkpoint.load(run)
    elif resume and source is None:
        raise InputError(f"{run}: it holds no checkpoint to resume; name a config to start from")
    logged_rows(run)
    config = configured(source or (resumed.config if resumed else "toy"), detector, **changes)
    config = _with_files_listed(config)
    maps = maps_of(config)
    if resumed:
        resumed.network(maps[0])
        _check_same(config, resumed)
        if resumed.step >= config.training.steps:
            print(f"{printable(str(run))}: already at step {resumed.step}; --steps trains further")
            return
    # Before the processes meet, since they would give up waiting for each other over large files.
    with progress("Reading files") as advance:
        events = open_events(maps, config, run / CACHE, advance)

    started, steps = time.perf_counter(), config.training.steps
    with launched(config.training, chosen) as fabric:
        say = note if fabric.is_global_zero else lambda text: None
        anodes = ", ".join(dict.fromkeys(str(a) for cells in maps for a, _ in cells.faces))
        place = f"{fabric.world_size} x {fabric.device.type}"
        say(f"Training {config.model.kind} for {maps[0].source} (anode {anodes}) on {place}")
        for text in (f"Training on {events[0]}", f"Holding out {events[1]}", *events[0].warnings):
            say(text)
        if resumed:
            say(f"Resuming from step {resumed.step}")
        with progress("Training", fabric.is_global_zero) as advance:

            def report(step: int, loss: float, held_out: float | None) -> None:
                advance(step, steps)
                if held_out is not None:
                    say(f"step {step}: loss {loss:.4f}, held-out loss {held_out:.4f}")

            train(fabric, config, maps[0], events, run, resumed, report)
        if fabric.is_global_zero:
            seconds, name = time.perf_counter() - started, shlex.quote(str(run))
            print(printable(f"Trained in {seconds:.0f} s. Next: wirelap evaluate {name}"))


def _with_files_listed(config: TrainingConfig) -> TrainingConfig:
    """Patterns replaced by today's files, so that new ones cannot change what was held out."""
    pairs = pair_files(config.data.files, config.data.truth_files)
    truths = [truth for _, truth in pairs] if config.data.truth_files else []
    return configured(config, data={"files": [path for path, _ in pairs], "truth_files": truths})


def _check_same(config: TrainingConfig, resumed: Checkpoint) -> None:
    """The [training] table may change, and files may move; the network and the events may not."""

    def keys(of: TrainingConfig) -> dict[str, Any]:
        def name(value: Any) -> Any:
            if isinstance(value, tuple):
                return [name(item) for item in value]
            return value.name if isinstance(value, Path) else value

        tables = of.model_dump(include={"model", "data", "simulation"})
        flat = {f"{t}.{key}": name(value) for t in tables for key, value in tables[t].items()}
        return {"seed": of.seed, "anodes": name(of.anodes), **flat}

    before, now = keys(resumed.config), keys(config)
    for key in now:
        if now[key] != before[key]:
            raise InputError(
                f"{resumed.path}: it was trained with {key} = {before[key]!r:.200}, not "
                f"{now[key]!r:.200}; leave out CONFIG to resume as it was, or start another run"
            )
