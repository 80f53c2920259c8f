"""The work of `wirelap image`: each event's lit cells, written or drawn as 3D points."""

from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wirelap.app.frames.inputs import Event
from wirelap.app.frames.many_files import Job
from wirelap.app.progress import counted
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.hdf5 import create_hdf5


def write_image(
    job: Job,
    events: Iterator[Event],
    threshold: float,
    rebin: int,
    dead_as_hit: bool,
    drift_speed: float,
    t0: float,
) -> str:
    """`drift_speed` is in mm/µs and `t0` in µs."""

    def points(event: Event) -> dict[str, NDArray[Any]]:
        frame, hits = event.hits(threshold, rebin, dead_as_hit)
        try:
            active = event.projector.active(torch.from_numpy(hits).to(event.device))
        except InputError as error:
            raise InputError(f"{event.place}: {error} (--threshold, --ticks, --rebin)") from error
        cell, column = active.cell.cpu().numpy(), active.tick.cpu().numpy()
        arrays = {
            "points": active.points(drift_speed, frame.drift_times - t0).cpu().numpy(),
            "charge": frame.data[event.cells.cells_chans.take(cell, axis=1), column].T,
            "cell": cell.astype(np.int32),
            "tick": column + frame.first_tick,
        }
        if event.anode is not None:
            arrays["anode"] = np.full(len(cell), event.anode, np.int32)
        return arrays

    if job.output.suffix.lower() == ".png":
        from wirelap.app.plots.frames import points_figure, save

        first = next(events)
        ident, cells = first.frame.ident, first.cells
        rest = takewhile(lambda event: event.frame.ident == ident, events)
        parts = [points(event) for event in chain([first], () if first.anode is None else rest)]
        xyz, charge = (np.concatenate([p[name] for p in parts]) for name in ("points", "charge"))
        save(points_figure(cells, xyz, charge, f"{job.path.name}, event {ident}"), job.output)
        return f"{job.output}: {len(xyz):,} points of event {ident}"
    total = 0
    with replacing(job.output) as draft, create_hdf5(draft) as file:
        file.attrs.update(format_version=1, drift_speed=drift_speed, t0=t0, rebin=rebin)
        for event in events:
            name, arrays = str(event.frame.ident), points(event)
            group = file[name] if name in file else file.create_group(name)
            for key, array in arrays.items():
                _append(group, key, array)
            total += len(arrays["cell"])
        return f"{job.output}: {counted(len(file), 'event')}, {total:,} points"


def _append(group: Any, name: str, array: NDArray[Any]) -> None:
    if name not in group:
        rest = array.shape[1:]
        chunks = (int(np.clip(len(array), 256, 16384)), *rest)
        group.create_dataset(name, (0, *rest), array.dtype, maxshape=(None, *rest), chunks=chunks)
    start = len(group[name])
    group[name].resize(start + len(array), axis=0)
    group[name][start:] = array
