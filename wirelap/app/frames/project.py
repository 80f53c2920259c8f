"""The work of `wirelap project`: each event's MP2 and MP3, written as frames."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from wirelap.app.frames.inputs import Event
from wirelap.app.frames.many_files import Job
from wirelap.app.progress import counted
from wirelap.data import Frame, write_frames


def write_coincidences(
    job: Job,
    events: Iterator[Event],
    threshold: float,
    rebin: int,
    dead_as_hit: bool,
    scale: float,
    exclusive: bool,
) -> str:
    """Write one file's output, and sum it up in a line. A detector's tags end in the anode."""
    idents, pixels = set(), np.zeros(2, int)

    def projected(event: Event) -> Frame:
        frame, hits = event.hits(threshold, rebin, dead_as_hit)
        lit = torch.from_numpy(hits).to(event.device)
        data = np.empty((2, *hits.shape), np.float32)
        for index, result in enumerate(event.projector.coincidence(lit, exclusive=exclusive)):
            layer = result.cpu().numpy()
            pixels[index] += np.count_nonzero(layer)
            np.multiply(layer, np.float32(scale), out=data[index])
        idents.add(frame.ident)
        anode = "" if event.anode is None else event.anode
        return replace(frame, data=data, tags=(f"mp2_roi{anode}", f"mp3_roi{anode}"))

    write_frames(job.output, map(projected, events))
    return (
        f"{job.output}: {counted(len(idents), 'event')}, "
        f"{pixels[0]:,} pixels in mp2_roi and {pixels[1]:,} in mp3_roi"
    )
