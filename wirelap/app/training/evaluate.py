"""`wirelap evaluate`: scoring a network on events, and writing the scores and plots."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.data import DataLoader

from wirelap.app.devices import choose_device
from wirelap.app.plots import training as plots
from wirelap.app.plots.frames import save
from wirelap.app.progress import note, progress
from wirelap.app.training.scores import summary, table
from wirelap.app.training.setup import configured, count_workers, maps_of
from wirelap.data.datasets import Events, FileEvents, Sample, open_events
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.models.metrics import Scores
from wirelap.models.runs import CACHE, Checkpoint


class Request(NamedTuple):
    """What to score: the events of `frames`, or else the held-out ones."""

    frames: list[Path]
    truth: list[Path]
    events: int | None
    purity: float
    displays: int


def evaluate_run(
    run: Path,
    detector: str | None,
    request: Request,
    output: Path | None,
    as_json: bool,
    device: str,
) -> None:
    """Print the scores, and write them and their plots."""
    checkpoint, chosen = Checkpoint.load(run), choose_device(device)
    files = {"files": request.frames, "truth_files": request.truth}
    config = configured(checkpoint.config, detector, data=files if request.frames else None)
    maps = maps_of(config)
    network, scores = checkpoint.network(maps[0]), Scores(maps[0])
    output = output or checkpoint.path.parent / "evaluation"
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with progress("Reading files") as advance:
            events: Events
            if request.frames:
                cache = stack.enter_context(TemporaryDirectory(prefix=".wirelap-", dir=output))
                events = FileEvents.open(maps, config.data, cache, advance)
            else:
                events = open_events(maps, config, checkpoint.path.parent / CACHE, advance)[1]
        for text in (f"Scoring step {checkpoint.step} on {events}", *events.warnings):
            note(text)
        count = min(len(events), request.events or len(events))
        advance = stack.enter_context(progress("Scoring"))
        results = predictions(network, events, chosen, count_workers(config.training, chosen.type))
        for number, (sample, probability) in enumerate(islice(results, count)):
            add_to(scores, sample, probability)
            if number < request.displays:
                figure = plots.event_figure(
                    sample, probability.numpy(), maps[0], config.data.inputs
                )
                save(figure, output / f"event-{number}.png")
            advance(number + 1, count)

    report = {"step": checkpoint.step, "events": count, **summary(scores, request.purity)}
    with replacing(output / "scores.json") as draft:
        draft.write_text(json.dumps(report, indent=2) + "\n")
    save(plots.curves_figure(scores), output / "curves.png")
    if any(plane["by_angle"] for plane in report["planes"].values()):
        save(plots.angles_figure(scores), output / "angles.png")
    else:
        # That of an earlier call would pass for this one's.
        (output / "angles.png").unlink(missing_ok=True)
    if as_json:
        print(json.dumps(report))
    else:
        Console().print(table(report))
    note(f"The scores of {count} event(s), and their plots, are in {output}")


def predictions(
    network: nn.Module, events: Events, device: torch.device, workers: int = 0
) -> Iterator[tuple[Sample, Tensor]]:
    """Each whole event, with the network's probabilities for it, `(C, T)` on the CPU."""
    network = network.to(device).eval()
    for sample in DataLoader(events, batch_size=None, collate_fn=_as_is, num_workers=workers):
        with torch.no_grad():
            probability = network(torch.from_numpy(sample.frame)[None].to(device)).sigmoid().cpu()
        if probability.isnan().any():
            raise InputError(f"{sample.name}: the network gives NaN")
        yield sample, probability[0, 0]


def _as_is(sample: Any) -> Any:
    return sample


def add_to(scores: Scores, sample: Sample, probability: Tensor) -> None:
    signal, live = (torch.from_numpy(pixels[0]) for pixels in (sample.signal, sample.live))
    angle = torch.from_numpy(sample.angle[0]) if sample.angle.size else None
    scores.add(probability, signal, live, angle)
