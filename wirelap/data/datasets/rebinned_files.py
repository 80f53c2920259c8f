"""Frame files read once, checked, rebinned, and kept in a form that is quick to read at random.

A compressed archive has to be read from its start to reach an event, and a fault in the last event
of the last file should show before training starts, not hours in.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training import DataConfig
from wirelap.data.datasets.samples import rebinned
from wirelap.data.frame import Frame
from wirelap.data.frames.events import matching
from wirelap.data.frames.reader import list_frames, read_frames
from wirelap.errors import InputError
from wirelap.files import replacing

Anodes = Mapping[str, NDArray[np.int64]]
"""The channel ID of each row, by the anode's name."""

_VERSION = 1


@dataclass(frozen=True)
class RebinnedFile:
    """Some tags of one frame file. It keeps nothing open, so it is safe in any worker.

    Attributes:
        source: the frame file.
        path: the rebinned copy.
        tags: the tags that were asked for.
        stored: the tags that the source has, for each event's ident.
        anodes: the names of the anodes that the source has channels of.
        clocks: for each event that has one of the tags, the time of tick 0 and the tick's length.
        longest: the most rebinned ticks in an event.
    """

    source: Path
    path: Path
    tags: tuple[str, ...]
    stored: dict[int, list[str]]
    anodes: list[str]
    clocks: dict[int, list[float]]
    longest: int

    @classmethod
    def of(
        cls,
        source: Path,
        tags: Sequence[str],
        anodes: Anodes,
        config: DataConfig,
        folder: Path,
        shift: int = 0,
        stored: dict[int, list[str]] | None = None,
    ) -> "RebinnedFile":
        """Use the copy in `folder`, or make it if there is none or the source has changed.

        `shift` is added to every tick, and `stored` saves listing the source again.
        """
        ids = {name: rows.tolist() for name, rows in anodes.items()}
        settings = (os.fspath(source), tags, ids, shift, config.rebin, config.ticks)
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        path, status = folder / f"{digest[:24]}.h5", source.stat()
        stamp = [_VERSION, status.st_size, status.st_mtime_ns, config.orientation]
        try:
            with h5py.File(path, "r", locking=False) as file:
                index = json.loads(file["index"][()])
        except (OSError, KeyError):
            index = None
        if index is None or index["stamp"] != stamp:
            stored = stored or list_frames(source)
            with replacing(path) as draft, h5py.File(draft, "w", locking=False) as file:
                index = _convert(source, tags, stored, anodes, config, shift, file)
                index["stamp"] = stamp
                file["index"] = json.dumps(index)
        stored, clocks = dict(index["stored"]), dict(index["clocks"])
        return cls(source, path, tuple(tags), stored, index["anodes"], clocks, index["longest"])

    def has(self, ident: int, tag: str) -> bool:
        return bool(matching(tag, self.stored[ident]))

    def read(self, ident: int, anode: str, channel_ids: NDArray[np.int64]) -> Frame:
        """One event on one anode, as `(tags, C, T)`."""
        with h5py.File(self.path, "r", locking=False) as file:
            if (group := file.get(f"{ident}/{anode}")) is not None:
                data, dead, first = group["data"][()], group["dead"][()], group.attrs["first"]
            else:
                data = np.zeros((len(self.tags), len(channel_ids), 0), np.float32)
                dead, first = data[0].astype(bool), 0
        return Frame(ident, data, channel_ids, dead, first_tick=int(first), tags=self.tags)


def _anodes_in(source: Path, tags: list[str], anodes: Anodes, config: DataConfig) -> Anodes:
    if len(anodes) == 1:
        return anodes
    seen: set[int] = set()
    for frame in read_frames(source, tags, ticks=(0, 0), orientation=config.orientation):
        seen.update(frame.channel_ids.tolist())
    # With none, the reader is left to name both ranges of IDs.
    return {name: ids for name, ids in anodes.items() if seen.intersection(ids.tolist())} or anodes


def _convert(
    source: Path,
    tags: Sequence[str],
    stored: dict[int, list[str]],
    anodes: Anodes,
    config: DataConfig,
    shift: int,
    file: h5py.File,
) -> dict[str, object]:
    """Write each event's rebinned arrays, and return the index of the file."""
    if not stored:
        raise InputError(f"{source}: it holds no frames")
    index: dict[str, object] = {
        "stored": list(stored.items()),
        "anodes": [],
        "clocks": [],
        "longest": 0,
    }
    present = [tag for tag in tags if any(matching(tag, names) for names in stored.values())]
    if not present:
        return index
    anodes = _anodes_in(source, present, anodes, config)
    ids = np.unique(np.concatenate(list(anodes.values())))
    window = config.ticks and (config.ticks[0] - shift, config.ticks[1] - shift)
    clocks, longest = [], 0
    for frame in read_frames(source, present, ids, window, orientation=config.orientation):
        if any(matching(tag, stored[frame.ident]) for tag in present):
            clocks.append((frame.ident, [frame.time, frame.tick]))
        small = rebinned(replace(frame, first_tick=frame.first_tick + shift), config)
        if len(faults := np.argwhere(~np.isfinite(small.data) & ~small.dead)):
            layer, row, _ = faults[0]
            raise InputError(
                f"{source}: event {frame.ident}: tag {present[layer]!r} holds NaN or infinity "
                f"on channel {ids[row]}"
            )
        small.data[:, small.dead] = 0
        longest = max(longest, small.data.shape[-1])
        for name, channel_ids in anodes.items():
            rows = np.searchsorted(ids, channel_ids)
            data = np.zeros((len(tags), len(rows), small.data.shape[-1]), np.float32)
            data[[tags.index(tag) for tag in present]] = small.data[:, rows]
            group = file.create_group(f"{frame.ident}/{name}")
            group["data"], group["dead"] = data, small.dead[rows]
            group.attrs["first"] = small.first_tick
    return index | {"anodes": list(anodes), "clocks": clocks, "longest": longest}
