"""Opening the events of `train` and `evaluate`, and refusing frames of another detector."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from wirelap.app.progress import note, progress
from wirelap.configs.training import DataConfig, TrainingConfig
from wirelap.data.anodes import Anodes
from wirelap.data.datasets import Events, FileEvents, open_events
from wirelap.errors import InputError, naming
from wirelap.imaging.fit import require_fit
from wirelap.models.runs import CACHE, Checkpoint
from wirelap.projection import Projector

_TESTED_FILES = 8  # for each anode, spread over the list


def run_events(
    anodes: Anodes, config: TrainingConfig, run: Path, trained: Checkpoint | None, check: bool
) -> tuple[Events, Events]:
    """A run's events to train on, and those that it holds out."""
    if not config.data.files:
        return open_events(anodes, config, run / CACHE)
    events = file_events(anodes, config.data, run / CACHE, check)
    if trained:
        # Further anodes would move the split, and so mix the held-out events with the others.
        known = {trained.fingerprint, *trained.others}
        if new := [anode for anode in events.anodes if anodes.fingerprint(anode) not in known]:
            events = events.only(events.anodes.keys() - new)
            if not len(events):
                raise InputError(f"{trained.path}: it was not trained on the files' anodes")
            note(f"Leaving out anode {', '.join(new)}: the run was trained on none wired like it")
    return events.split()


def file_events(
    anodes: Anodes, config: DataConfig, cache: str | os.PathLike[str], check: bool
) -> FileEvents:
    """The events of the config's files. With `check`, they must not contradict their maps."""
    with progress("Reading files") as advance:
        events = FileEvents.open(anodes, config, cache, advance)
    if check:
        for key in events.keys:
            if why := key.inputs.contradiction or key.truth.contradiction:
                raise contradiction(anodes, why, key.inputs.source)
        for anode in events.anodes:
            _require_fit(events.only([anode]), anodes, anode)
    return events


def contradiction(anodes: Anodes, why: str, source: Path) -> InputError:
    """The error for a file whose channels the detector does not have."""
    return InputError(
        f"{source}: {why}. The config's `detector` is {anodes.cells(anodes.first).source}. "
        "To go on all the same, give --no-check"
    )


def _require_fit(events: FileEvents, anodes: Anodes, anode: str) -> None:
    """Test the truth, which has no noise, as the cache holds it."""
    cells, keys = anodes.cells(anode), sorted(events.keys, key=lambda key: key.truth.source)
    projector, sources = Projector(cells), [key.truth.source for key in keys]
    starts = [i for i, source in enumerate(sources) if i == 0 or source != sources[i - 1]]
    for start in starts[:: -(-len(starts) // _TESTED_FILES)]:
        # A file may hold too few events to tell, so the test runs on into the next.
        truths = (key.truth.read(key.ident, anode, cells.channel_ids) for key in keys[start:])
        with naming(f"{sources[start]}, on anode {anode} of the detector {cells.source}"):
            require_fit(cells, (replace(t, data=t.data[0]) for t in truths), projector)


def by_anode(counts: Mapping[str, int]) -> str:
    """`0: 12, 1: 9`."""
    return ", ".join(f"{anode}: {count:,}" for anode, count in counts.items())
