"""The map and the events that a frame command works on. Importing this does not import torch."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from wirelap.data import Frame, read_frames
from wirelap.errors import InputError
from wirelap.files import check_output
from wirelap.geometry import CellMap, load
from wirelap.geometry.rows import named_order


class Event(NamedTuple):
    """A frame on the map's rows, and its `(C, T)` hits."""

    frame: Frame
    hits: NDArray[np.bool_]


def check_finite(option: str, value: float, positive: bool = False) -> None:
    """Refuse a number that float32 cannot hold, or with `positive` one that it holds as 0."""
    limits = np.finfo(np.float32)
    if not (float(limits.tiny) if positive else float(limits.min)) <= value <= float(limits.max):
        raise InputError(f"{option} must be a finite number{' above 0' * positive}, not {value}")


@dataclass
class FrameInput:
    """A command's two input files, and what counts as a hit."""

    map_file: Path
    path: Path
    threshold: float
    dead_as_hit: bool
    rebin: int = 1
    cells: CellMap = field(init=False)

    def __post_init__(self) -> None:
        check_finite("--threshold", self.threshold)
        self.cells = load(self.map_file)

    def check_output(self, output: Path, endings: tuple[str, ...]) -> None:
        for path in (self.map_file, self.path):
            check_output(output, endings, path)

    @contextmanager
    def read(
        self,
        tag: str,
        ident: int | None,
        ticks: tuple[int, int] | None,
        orientation: str | None,
        row_order: str | None,
    ) -> Iterator[Iterator[Event]]:
        """Start reading now, one event ahead: the first is decompressed while torch is imported."""
        ids = self.cells.channel_ids
        rows = {"ascending": np.sort(ids), "map": ids}.get(row_order or "")
        if row_order and rows is None:
            rows = named_order(row_order, ids, self.cells.planes)
        frames = read_frames(
            self.path, tag, ids, ticks, ident=ident, orientation=orientation, rows=rows
        )
        events = map(self._event, frames)

        def ahead(pending: Future[Event | None]) -> Iterator[Event]:
            count = 0
            while (event := pending.result()) is not None:
                pending, count = pool.submit(next, events, None), count + 1
                # A stream does not tell how many events there will be.
                status.update(f"event {event.frame.ident} ({count:,} read)")
                yield event

        with Console(stderr=True).status("reading") as status, ThreadPoolExecutor(1) as pool:
            yield ahead(pool.submit(next, events, None))

    def _event(self, frame: Frame) -> Event:
        frame = frame.rebinned(self.rebin)
        hits = frame.data > self.threshold
        if self.dead_as_hit:
            hits |= frame.dead
            hits[self.cells.dead] = True
        return Event(frame, hits)
