"""`wirelap project` and `wirelap image`: project each event, write it, and give a summary."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from wirelap.app.devices import choose_device
from wirelap.app.frames.events import Event, FrameInput
from wirelap.app.progress import counted
from wirelap.data import Frame, write_frames
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.projection import Projector

Points = dict[str, NDArray[Any]]


def _summary(output: Path, events: int, contents: str) -> str:
    return f"{output}: {counted(events, 'event')}, {contents}"


def write_coincidences(
    source: FrameInput,
    events: Iterable[Event],
    output: Path,
    device_name: str,
    scale: float,
    exclusive: bool,
) -> str:
    device = choose_device(device_name)
    pixels: list[list[int]] = []

    def projected() -> Iterator[Frame]:
        projector = Projector(source.cells).to(device)
        for frame, hits in events:
            both = projector.coincidence(torch.from_numpy(hits).to(device), exclusive=exclusive)
            lit = [result.cpu().numpy() for result in both]
            pixels.append([int(np.count_nonzero(layer)) for layer in lit])
            data = np.empty((2, *hits.shape), np.float32)
            for layer, out in zip(lit, data, strict=True):
                np.multiply(layer, np.float32(scale), out=out)
            yield replace(frame, data=data, tags=("mp2_roi", "mp3_roi"))

    write_frames(output, projected())
    mp2, mp3 = np.sum(pixels, axis=0)
    return _summary(output, len(pixels), f"{mp2:,} pixels in mp2_roi and {mp3:,} in mp3_roi")


def write_image(
    source: FrameInput,
    events: Iterable[Event],
    output: Path,
    device_name: str,
    drift_speed: float,
    t0: float,
) -> str:
    """`drift_speed` is in mm/µs and `t0` in µs."""
    device = choose_device(device_name)
    projector = Projector(source.cells).to(device)

    def points(frame: Frame, hits: NDArray[np.bool_]) -> Points:
        try:
            active = projector.active(torch.from_numpy(hits).to(device))
        except InputError as error:
            place = f"{source.path}: event {frame.ident}"
            raise InputError(f"{place}: {error} (--threshold, --ticks, --rebin)") from error
        cell, column = active.cell.cpu().numpy(), active.tick.cpu().numpy()
        return {
            "points": active.points(drift_speed, frame.drift_times - t0).cpu().numpy(),
            "charge": frame.data[source.cells.cells_chans.take(cell, axis=1), column].T,
            "cell": cell.astype(np.int32),
            "tick": column + frame.first_tick,
        }

    if output.suffix.lower() == ".png":
        from wirelap.app.plots.frames import points_figure, save

        event = next(iter(events))
        arrays = points(*event)
        title = f"{source.path.name}, event {event.frame.ident}"
        save(points_figure(source.cells, arrays["points"], arrays["charge"], title), output)
        return f"{output}: {len(arrays['cell']):,} points of event {event.frame.ident}"
    counts: dict[int, int] = {}
    with replacing(output) as draft, h5py.File(draft, "w") as file:
        file.attrs.update(format_version=1, drift_speed=drift_speed, t0=t0, rebin=source.rebin)
        for event in events:
            group = file.create_group(str(event.frame.ident))
            group.update(points(*event))
            counts[event.frame.ident] = len(group["cell"])
    return _summary(output, len(counts), f"{sum(counts.values()):,} points")
