"""Reading a config's frames from one file, or from three that hold a plane each.

Some training sets store bare arrays, with no channel IDs, in one file a plane. A name with
`{plane}` in it stands for those three. The datasets and `wirelap predict` read through this.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from wirelap.configs.training import DataConfig
from wirelap.data.anodes import Anodes
from wirelap.data.datasets.file_pairs import plane_files
from wirelap.data.datasets.samples import on_ticks
from wirelap.data.frame import Frame
from wirelap.data.frames.events import matching
from wirelap.data.frames.reader import list_frames, read_frames
from wirelap.errors import InputError, naming
from wirelap.geometry.rows import named_order, rows_of
from wirelap.geometry.wires import Ints
from wirelap.memory import check_memory

_OPTION = re.compile(r"--(ticks|rows|orientation)\b( \(in Python[^)]*\))?")


@contextmanager
def naming_config_keys() -> Iterator[None]:
    """Where the reader's errors advise an option of `wirelap project`, advise the config's key."""
    try:
        yield
    except InputError as error:
        message = _OPTION.sub(r"data.\1", str(error))
        if message.endswith("data.rows"):
            message += ' = "spng" or "ascending"'
        if message.endswith(('"ascending"', " channels")) and "frame_" in message:
            message += '. If each file holds one plane, name them as in "rec-{plane}.h5"'
        raise InputError(message) from None


@dataclass(frozen=True)
class FrameSource:
    """One set of events.

    Attributes:
        path: the name as the config has it.
        files: each file, with the ID of each of its stored rows in case it lists none.
    """

    path: Path
    files: dict[Path, Ints | None]
    orientation: str | None

    @classmethod
    def of(cls, path: Path, anodes: Anodes, config: DataConfig) -> Self:
        """A file without channel IDs cannot tell its anode, and is taken for the first."""
        files = plane_files(path)
        if config.rows is None:
            return cls(path, dict.fromkeys(files), config.orientation)
        cells = anodes.cells(anodes.first)
        ids = cells.channel_ids
        if config.rows != "map":
            ids = named_order(config.rows, ids, cells.planes)
        planes = cells.planes[rows_of(cells.channel_ids, ids)]
        rows = [ids] if len(files) == 1 else [ids[planes == plane] for plane in range(3)]
        return cls(path, dict(zip(files, rows, strict=True)), config.orientation)

    def stored(self) -> dict[int, list[str]]:
        """The ident of each event, with its tags as they are stored."""
        return _all_tags({file: list_frames(file) for file in self.files})

    def frames(
        self,
        tags: Sequence[str],
        channel_ids: Ints | None = None,
        ticks: tuple[int, int] | None = None,
        ident: int | None = None,
        require_ticks: bool = False,
    ) -> Iterator[Frame]:
        """As `read_frames` gives them: `(tags, C, T)`, on `channel_ids` or their own channels."""
        read = partial(
            read_frames, ticks=ticks, orientation=self.orientation, require_ticks=require_ticks
        )
        if len(self.files) == 1:
            yield from read(self.path, tags, channel_ids, ident=ident, rows=self.files[self.path])
            return
        listed = {file: list_frames(file) for file in self.files}
        for event in _all_tags(listed) if ident is None else [ident]:
            planes: list[Frame] = []
            for file, rows in self.files.items():
                # Wire-Cell does not write a tag that has no trace on this plane.
                if own := [tag for tag in tags if matching(tag, listed[file].get(event, []))]:
                    planes += read(file, own, ident=event, rows=rows)
            if not planes:  # The reader tells an empty event from a wrong tag or ident.
                planes += read(file, tags, ident=event, rows=rows)
            with naming(f"{self.path}: event {event}"):
                frame = _joined(planes, tags)
            yield frame if channel_ids is None else frame.on_rows(channel_ids)


def _all_tags(listed: dict[Path, dict[int, list[str]]]) -> dict[int, list[str]]:
    """The tags that any of the files has, for each event. Each file must have every event."""
    idents = dict.fromkeys(ident for events in listed.values() for ident in events)
    for file, events in listed.items():
        for ident in sorted(idents.keys() - events.keys()):
            raise InputError(f"{file}: it lacks event {ident}, which another plane's file has")
    return {i: sorted({tag for events in listed.values() for tag in events[i]}) for i in idents}


def _joined(planes: list[Frame], tags: Sequence[str]) -> Frame:
    """One frame on all the channels and ticks of frames that have some of the tags each."""
    ids, uses = np.unique(np.concatenate([p.channel_ids for p in planes]), return_counts=True)
    for shared in ids[uses > 1][:1]:
        raise InputError(f"channel {shared} is in the files of two planes")
    for a, b in pairwise(planes):
        if a.tick != b.tick or abs(a.time - b.time) >= a.tick / 2:
            raise InputError(
                f"one plane has ticks of {a.tick:g} ns from {a.time:g} ns, "
                f"and another of {b.tick:g} ns from {b.time:g} ns"
            )
    ends = [plane.first_tick + plane.data.shape[-1] for plane in planes]
    ticks = range(min(plane.first_tick for plane in planes), max(ends))
    size = (4 * len(tags) + 1) * len(ids) * len(ticks)
    check_memory(2 * size, f"joining the planes on ticks {ticks.start} to {ticks.stop}")
    data = np.zeros((len(tags), len(ids), len(ticks)), np.float32)
    dead = np.zeros(data.shape[1:], bool)
    for plane in (on_ticks(plane, ticks) for plane in planes):
        rows = np.searchsorted(ids, plane.channel_ids)
        for tag, layer in zip(plane.tags, plane.data, strict=True):
            data[tags.index(tag), rows] = layer
        dead[rows] = plane.dead
    return replace(plane, data=data, channel_ids=ids, dead=dead, tags=tuple(tags), absent=())
