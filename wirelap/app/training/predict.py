"""`wirelap predict`: a run's probabilities for frame files, written as frames."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wirelap.app.frames.many_files import Job, each_file
from wirelap.app.progress import counted
from wirelap.app.training.events import contradiction
from wirelap.configs.training import DataConfig
from wirelap.data import Frame, write_frames
from wirelap.data.anodes import KEPT_MAPS
from wirelap.data.datasets.file_pairs import PLANE, find_files, plane_files
from wirelap.data.datasets.frame_sources import FrameSource
from wirelap.data.frames.writer import ENDINGS
from wirelap.errors import naming
from wirelap.imaging.fit import FitTest
from wirelap.models.prediction import ROI
from wirelap.models.runs import Run
from wirelap.projection import Projector

_CHARGE = "dnnsp"  # Wire-Cell's tag for the charge within a network's ROIs


class Request(NamedTuple):
    """What to read of each file, and what to write. `data` is the run's, with the options'."""

    data: DataConfig
    event: int | None
    ticks: tuple[int, int] | None
    charge: str | None
    threshold: float
    check: bool


def predict_files(run: Run, frames: list[str], output: Path, resume: bool, asked: Request) -> None:
    """Write one output for each of this task's files."""
    anodes, extra = run.networks.anodes, [] if asked.charge is None else [asked.charge]
    tags = list(dict.fromkeys([*asked.data.inputs, *extra]))
    # MP2 and MP3 are made by a map, and so are no test of one.
    tested = [tag for tag in [*extra, *tags] if not tag.startswith("mp")][:1]
    projector = lru_cache(KEPT_MAPS)(lambda anode: Projector(anodes.cells(anode)))

    def read(path: Path) -> Iterator[Frame]:
        source = FrameSource.of(path, anodes, asked.data)
        return source.frames(tags, None, asked.ticks, asked.event, require_ticks=True)

    def check(frame: Frame, path: Path, tests: dict[str, FitTest]) -> None:
        if why := anodes.contradiction(frame.channel_ids):
            raise contradiction(anodes, why, path)
        for tag in tested:
            charge = replace(frame, data=frame.data[tags.index(tag)])
            for anode in anodes.holding(frame.channel_ids):
                if tests[anode].done:
                    continue
                cells = anodes.cells(anode)
                with naming(f"on anode {anode} of the detector {cells.source}"):
                    tests[anode].add(cells, charge.on_rows(cells.channel_ids), projector(anode))

    def work(job: Job, events: Iterator[Frame]) -> str:
        shares: list[float] = []
        tests: dict[str, FitTest] = defaultdict(FitTest)

        def predicted(frame: Frame) -> Frame:
            if asked.check:
                check(frame, job.path, tests)
            roi = run.predict(frame)
            signal = roi.data > asked.threshold
            shares.append(signal.sum() / max(signal.size, 1))
            if asked.charge is None:
                return roi
            charge = np.where(signal, frame.data[tags.index(asked.charge)], np.float32(0))
            return replace(roi, data=np.stack([roi.data, charge]), tags=(ROI, _CHARGE))

        write_frames(job.output, map(predicted, events))
        return f"{job.output}: {counted(len(shares), 'event')}, {np.mean(shares):.2%} signal"

    names = [name for word in frames for name in _with_planes_found(word)]
    planes = [file for name in names if PLANE in name for file in plane_files(Path(name))]
    inputs = [run.path, Path(run.config.detector), *planes]
    each_file(names, output, ENDINGS, resume, read, work, inputs)


def _with_planes_found(word: str) -> list[str]:
    """`each_file` knows the other patterns, but not `{plane}`."""
    found = find_files(Path(word)).values() if PLANE in word else ()
    return [str(path) for path in found] or [word]
