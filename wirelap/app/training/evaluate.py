"""`wirelap evaluate`: scoring a network on events, and writing the scores and plots."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from torch.utils.data import DataLoader

from wirelap.app.devices import choose_device
from wirelap.app.plots import training as plots
from wirelap.app.plots.frames import save
from wirelap.app.progress import note, progress
from wirelap.app.training.events import by_anode, file_events, run_events
from wirelap.app.training.scores import summary, table
from wirelap.app.training.setup import configured, count_workers, loader_options
from wirelap.data.anodes import Anodes
from wirelap.data.datasets import Events, Sample
from wirelap.errors import InputError, naming
from wirelap.files import replacing, scratch_folder
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.metrics import Scores
from wirelap.models.prediction import probabilities
from wirelap.models.runs import Checkpoint


class Request(NamedTuple):
    """What to score: the events of `frames`, or else the held-out ones.

    `reading` has keys of the [data] table that are to differ for `frames`; None changes nothing.
    """

    frames: list[Path]
    truth: list[Path]
    reading: dict[str, Any]
    events: int | None
    purity: float
    displays: int
    check: bool


def evaluate_run(
    run: Path,
    model: str | None,
    detector: str | None,
    request: Request,
    output: Path | None,
    as_json: bool,
    device: str,
) -> None:
    """Print the scores, and write them and their plots."""
    checkpoint, chosen = Checkpoint.load(run), choose_device(device)
    files = {"files": request.frames, "truth_files": request.truth, **request.reading}
    config = configured(checkpoint.config, detector, data=files if request.frames else None)
    anodes = Anodes.of(config, others=bool(request.frames))
    networks = checkpoint.networks(anodes, model).to(chosen)
    output = output or checkpoint.path.parent / "evaluation"
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        events: Events
        if request.frames:
            cache = stack.enter_context(scratch_folder(output))
            try:
                events = file_events(anodes, config.data, cache, request.check)
            except InputError as error:
                # The config lies in the checkpoint, so advise the options that replace its keys.
                keys = "|".join(request.reading)
                raise InputError(re.sub(rf"\bdata\.({keys})\b( =)?", r"--\1", str(error))) from None
        else:
            folder = checkpoint.path.parent
            events = run_events(anodes, config, folder, checkpoint, request.check)[1]
        for text in (f"Scoring step {checkpoint.step} on {events}", *events.warnings):
            note(text)
        count = min(len(events), request.events or len(events))
        advance = stack.enter_context(progress("Scoring"))
        own: dict[str, Scores] = {}
        counts: dict[str, int] = {}
        results = predictions(networks, events, count_workers(config.training, chosen.type))
        for number, (sample, probability) in enumerate(islice(results, count)):
            if sample.anode not in own:
                own[sample.anode] = Scores(anodes.cells(sample.anode))
            add_to(own[sample.anode], sample, probability)
            counts[sample.anode] = counts.get(sample.anode, 0) + 1
            if number < request.displays:
                cells = anodes.cells(sample.anode)
                figure = plots.event_figure(sample, probability, cells, config.data.inputs)
                save(figure, output / f"event-{number}.png")
            advance(number + 1, count)

    scores, *others = own.values()
    for other in others:
        scores.counts += other.counts
    report: dict[str, Any] = {"step": checkpoint.step, "events": count, "anodes": counts}
    report |= summary(scores, request.purity)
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
    if len(counts) > 1:
        note(f"Events by anode, {by_anode(counts)}")
    note(f"The scores of {count} event(s), and their plots, are in {output}")


def predictions(
    networks: AnodeNetworks, events: Events, workers: int = 0
) -> Iterator[tuple[Sample, NDArray[np.float32]]]:
    """Each whole event, with the network's probabilities for it, `(C, T)`."""
    for sample in DataLoader(events, batch_size=None, collate_fn=_as_is, **loader_options(workers)):
        with naming(sample.name):
            probability = probabilities(networks, sample.anode, sample.frame)
        yield sample, probability


def _as_is(sample: Any) -> Any:
    return sample


def add_to(scores: Scores, sample: Sample, probability: NDArray[np.float32]) -> None:
    signal, live = (torch.from_numpy(pixels[0]) for pixels in (sample.signal, sample.live))
    angle = torch.from_numpy(sample.angle[0]) if sample.angle.size else None
    scores.add(torch.from_numpy(probability), signal, live, angle)
