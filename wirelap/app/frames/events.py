"""The map and the events that a frame command works on. Importing this does not import torch."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.app.progress import progress
from wirelap.data import Frame, read_frames
from wirelap.errors import InputError
from wirelap.files import check_output
from wirelap.geometry import CellMap, load
from wirelap.geometry.rows import named_order

_FLOAT32 = np.finfo(np.float32)


class Event(NamedTuple):
    """A frame on the map's rows, and its `(C, T)` hits."""

    frame: Frame
    hits: NDArray[np.bool_]


def check_finite(
    option: str, value: float, positive: bool = False, most: float = float(_FLOAT32.max)
) -> None:
    """Refuse a number beyond `most`, or with `positive` one that float32 holds as 0 or less."""
    if not (float(_FLOAT32.tiny) if positive else -most) <= value <= most:
        span = f"{'above 0' if positive else f'from {-most:.2g}'} up to {most:.2g}"
        raise InputError(f"{option} must be a finite number {span}, not {value}")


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
        rows = ids if row_order else None
        if row_order and row_order != "map":
            rows = named_order(row_order, ids, self.cells.planes)
        frames = read_frames(
            self.path, tag, ids, ticks, ident=ident, orientation=orientation, rows=rows
        )
        events = map(self._event, frames)

        def ahead(pending: Future[Event | None]) -> Iterator[Event]:
            count = 0
            while (event := pending.result()) is not None:
                pending, count = pool.submit(next, events, None), count + 1
                advance(count, None)  # A stream does not tell how many events there will be.
                yield event

        with progress("Events") as advance, ThreadPoolExecutor(1) as pool:
            yield ahead(pool.submit(next, events, None))

    def _event(self, frame: Frame) -> Event:
        frame = frame.rebinned(self.rebin)
        hits = frame.data > self.threshold
        if self.dead_as_hit:
            hits |= frame.dead
            hits[self.cells.dead] = True
        return Event(frame, hits)
