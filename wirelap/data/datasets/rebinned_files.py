"""Frame files read once, checked, rebinned, and kept in a form that is quick to read at random.

A compressed archive has to be read from its start to reach an event, and a fault in the last event
of the last file should show before training starts, not hours in.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training import DataConfig
from wirelap.data.anodes import Anodes
from wirelap.data.datasets.frame_sources import FrameSource
from wirelap.data.datasets.samples import check_finite, rebinned
from wirelap.data.frame import Frame
from wirelap.data.frames.events import matching
from wirelap.errors import InputError, naming
from wirelap.files import replacing
from wirelap.hdf5 import create_hdf5

_VERSION = 2  # of the copies; those of another are made again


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
        contradiction: why its channels are plainly of another detector, if they are.
    """

    source: Path
    path: Path
    tags: tuple[str, ...]
    stored: dict[int, list[str]]
    anodes: list[str]
    clocks: dict[int, list[float]]
    longest: int
    contradiction: str | None

    @classmethod
    def of(
        cls,
        source: FrameSource,
        tags: Sequence[str],
        anodes: Anodes,
        config: DataConfig,
        folder: Path,
        inputs: "RebinnedFile | None" = None,
    ) -> "RebinnedFile":
        """Use the copy in `folder`, or make it if there is none or the source has changed.

        For the truth, `inputs` is the copy of the frames that it goes with.
        """
        truth = inputs and (inputs.anodes, config.truth_offset)
        settings = (os.fspath(source.path), tags, truth, config.rebin, config.ticks)
        digest = hashlib.sha256(json.dumps((settings, list(anodes.rows), anodes.whole)).encode())
        for rows in anodes.rows.values():
            digest.update(rows.channel_ids.tobytes())
        path = folder / f"{digest.hexdigest()[:24]}.h5"
        changes = [[status.st_size, status.st_mtime_ns] for status in map(os.stat, source.files)]
        stamp = [_VERSION, changes, config.orientation, config.rows]
        try:
            with h5py.File(path, "r", locking=False) as file:
                index = json.loads(file["index"][()])
        except (OSError, KeyError, ValueError):
            index = None
        if index is None or index["stamp"] != stamp:
            stored = inputs.stored if inputs and inputs.source == source.path else source.stored()
            with replacing(path) as draft, create_hdf5(draft) as file:
                index = _convert(source, tags, stored, anodes, config, inputs, file)
                index["stamp"] = stamp
                file["index"] = json.dumps(index)
        del index["stamp"]
        index |= {key: dict(index[key]) for key in ("stored", "clocks")}
        return cls(source.path, path, tuple(tags), **index)

    def has(self, ident: int, tag: str) -> bool:
        return bool(matching(tag, self.stored[ident]))

    def read(self, ident: int, anode: str, channel_ids: NDArray[np.int64]) -> Frame:
        """One event on one anode, as `(tags, C, T)`."""
        with h5py.File(self.path, "r", locking=False) as file:
            if (group := file.get(f"{ident}/{anode}")) is None:
                data = np.zeros((len(self.tags), len(channel_ids), 0), np.float32)
                return Frame(ident, data, channel_ids, data[0].astype(bool), tags=self.tags)
            data, dead, absent = (group[name][()] for name in ("data", "dead", "absent"))
            tick, first = float(group.attrs["tick"]), int(group.attrs["first"])
        frame = Frame(ident, data, channel_ids, dead, tick=tick, first_tick=first, tags=self.tags)
        return replace(frame, absent=tuple(absent.tolist()))


def _listed_channels(source: FrameSource, tags: list[str], every: bool) -> NDArray[np.int64]:
    """The channel IDs that the source lists in every event, or only in its first."""
    seen = np.zeros(0, np.int64)
    for frame in islice(source.frames(tags, ticks=(0, 0)), None if every else 1):
        seen = np.union1d(seen, frame.channel_ids)
    return seen


def _convert(
    source: FrameSource,
    tags: Sequence[str],
    stored: dict[int, list[str]],
    anodes: Anodes,
    config: DataConfig,
    inputs: RebinnedFile | None,
    file: h5py.File,
) -> dict[str, object]:
    """Write each event's rebinned arrays, and return the index of the file."""
    if not stored:
        raise InputError(f"{source.path}: it holds no frames")
    index: dict[str, object] = {"stored": list(stored.items()), "contradiction": None}
    present = [tag for tag in tags if any(matching(tag, names) for names in stored.values())]
    if not present:
        return index | {"anodes": [], "clocks": [], "longest": 0}
    names = inputs.anodes if inputs else []
    if not names and (anodes.whole or len(anodes.rows) > 1):
        listed = _listed_channels(source, present, every=len(anodes.rows) > 1)
        names, index["contradiction"] = anodes.holding(listed), anodes.contradiction(listed)
    # With none in the file, the reader is left to name both ranges of IDs.
    names = names or list(anodes.rows)
    shift = (config.truth_offset or 0) if inputs else 0
    window = config.ticks and (config.ticks[0] - shift, config.ticks[1] - shift)
    clocks, longest = [], 0
    # The truth may be sparse, and so have nothing in a window that is right.
    for frame in source.frames(present, anodes.channel_ids(names), window, None, not inputs):
        if any(matching(tag, stored[frame.ident]) for tag in present):
            clocks.append((frame.ident, [frame.time, frame.tick]))
        small = rebinned(replace(frame, first_tick=frame.first_tick + shift), config)
        with naming(source.path):
            check_finite(small)
        small.data[:, small.dead] = 0
        longest = max(longest, small.data.shape[-1])
        event = file.create_group(str(frame.ident))
        for name in names:
            own = small.on_rows(anodes.rows[name].channel_ids)
            data = np.zeros((len(tags), *own.dead.shape), np.float32)
            data[[tags.index(tag) for tag in present]] = own.data
            group = event.create_group(name)
            group["data"], group["dead"] = data, own.dead
            group["absent"] = np.array(own.absent, np.int64)
            group.attrs["first"], group.attrs["tick"] = own.first_tick, own.tick
    return index | {"anodes": names, "clocks": clocks, "longest": longest}
