"""The events that `check`, `project` and `image` work on, each with its map.

torch is imported only once the first file is being read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wirelap.app.devices import choose_device
from wirelap.app.frames.anodes import Anodes, Part
from wirelap.app.frames.many_files import Job, each_file
from wirelap.app.startup import importing_torch
from wirelap.data import Frame
from wirelap.data.frames.reader import read_parts
from wirelap.errors import InputError, naming
from wirelap.geometry import CellMap
from wirelap.geometry.rows import named_order

if TYPE_CHECKING:
    import torch

    from wirelap.projection import Projector


@dataclass(frozen=True)
class Event:
    """One event on the rows of one map. With a detector, each anode of an event is an `Event`."""

    frame: Frame
    part: Part
    _source: "FrameInput"

    @property
    def anode(self) -> int | None:
        """The ident of the detector's anode; None with a map file."""
        return self.part.anode

    @property
    def place(self) -> str:
        """What to call it in a message."""
        return f"event {self.frame.ident}" + ("" if self.anode is None else f", anode {self.anode}")

    @property
    def cells(self) -> CellMap:
        return self._source.anodes.cells(self.part)

    @property
    def device(self) -> "torch.device":
        return self._source.device

    @property
    def projector(self) -> "Projector":
        return self.prepared(self._source.plan)

    def prepared[Made](self, make: Callable[[CellMap], Made]) -> Made:
        """`make(cells)`, called once for each map and dropped with it."""
        return self._source.anodes.prepared(self.part, make)

    def hits(
        self, threshold: float, rebin: int = 1, dead_as_hit: bool = False
    ) -> tuple[Frame, NDArray[np.bool_]]:
        """The rebinned frame and its `(C, T)` hits. Refuses a threshold that nearly all pass."""
        from wirelap.imaging.fit import find_hits, require_sparse

        frame = self.frame.rebinned(rebin)
        if not self._source.no_check:
            with naming(self.place):
                require_sparse(frame, threshold)
        return frame, find_hits(self.cells, frame, threshold, dead_as_hit)


@dataclass(eq=False)
class FrameInput:
    """A command's map or detector, and its options for reading frames."""

    map_or_detector: str
    device_name: str
    no_check: bool
    tag: str
    ident: int | None
    ticks: tuple[int, int] | None
    orientation: str | None
    row_order: str | None
    anodes: Anodes = field(init=False)

    def __post_init__(self) -> None:
        if self.ticks and self.ticks[0] >= self.ticks[1]:
            raise InputError(f"--ticks {self.ticks[0]} {self.ticks[1]}: END must be above FIRST")
        self.anodes = Anodes(self.map_or_detector)

    @cached_property
    def device(self) -> "torch.device":
        with importing_torch():
            import wirelap.projection  # noqa: F401
        return choose_device(self.device_name)

    def plan(self, cells: CellMap) -> "Projector":
        from wirelap.projection import Projector

        return Projector(cells).to(self.device)

    def run(
        self,
        frames: Sequence[str],
        output: Path | None,
        endings: tuple[str, ...],
        resume: bool,
        work: Callable[[Job, Iterator[Event]], str],
    ) -> None:
        """Call `work` on the events of each file, as `each_file` does."""
        parts, rows = self.anodes.parts, self._stored_rows()
        ids = [part.channel_ids for part in parts]

        def read(path: Path) -> Iterator[Event]:
            found = read_parts(
                path,
                self.tag,
                ids,
                self.ticks,
                ident=self.ident,
                orientation=self.orientation,
                rows=rows,
                whole=parts[0].anode is not None and not self.no_check,
            )
            return (Event(frame, parts[index], self) for index, frame in found)

        def checked_work(job: Job, events: Iterator[Event]) -> str:
            return work(job, events if self.no_check else _fitting(events))

        files = self.anodes.files
        each_file(frames, output, endings, resume, read, checked_work, files, lambda: self.device)

    def _stored_rows(self) -> NDArray[np.integer] | None:
        """The channel ID of each row of a file that lists none."""
        if self.row_order is None:
            return None
        part, *others = self.anodes.parts
        if others:
            raise InputError(
                "--rows: a file that lists no channels does not tell its anode; "
                "give that anode's map in place of the detector"
            )
        if self.row_order == "map":
            return part.channel_ids
        return named_order(self.row_order, part.channel_ids, self.anodes.cells(part).planes)


def _fitting(events: Iterator[Event]) -> Iterator[Event]:
    """The events of one file, until those of an anode plainly contradict its map."""
    from wirelap.imaging.fit import FitTest

    tests: dict[int | None, FitTest] = {}
    for event in events:
        test = tests.setdefault(event.anode, FitTest())
        if not test.done:
            with naming(event.place):
                test.add(event.cells, event.frame, event.projector)
        yield event
