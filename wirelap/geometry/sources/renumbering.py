"""Channel IDs for planes that were drawn afresh in a wires file."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.wires import FaceWires, Ints, Wires


class Redrawn(NamedTuple):
    """Wires whose channels count from 0, and the IDs of the wires that they replace."""

    old_channels: Ints
    wires: list[Wires]


def renumber(faces: list[FaceWires], redrawn: list[Redrawn]) -> list[FaceWires]:
    """Start each new plane at its old first ID, and move later IDs by what it grew or shrank."""
    if not redrawn:
        return faces
    old: dict[int, Ints] = {}
    counts: dict[int, int] = {}
    start_of: dict[Wires, int] = {}
    for item in redrawn:
        ids = np.unique(item.old_channels)
        start, count = int(ids[0]), max(int(w.channels.max(initial=0)) for w in item.wires) + 1
        if len(old.setdefault(start, ids)) != len(ids) or counts.setdefault(start, count) != count:
            raise _shared(start)
        start_of |= dict.fromkeys(item.wires, start)
    every = np.sort(np.concatenate(list(old.values())))
    for channel in every[1:][np.diff(every) == 0][:1]:
        raise _shared(channel)
    starts = np.array(sorted(old))
    # Only the IDs that follow the first without a gap are sure to be free for reuse.
    freed = [np.count_nonzero(old[s] - s == np.arange(len(old[s]))) for s in starts]
    growth = np.r_[0, np.cumsum(np.array([counts[s] for s in starts]) - freed)]

    def numbered(wires: Wires) -> Wires:
        anchor = start_of.get(wires, wires.channels)
        ids = anchor + growth[starts.searchsorted(anchor)]
        return Wires(wires.ends, ids + wires.channels if wires in start_of else ids)

    return [replace(face, planes=tuple(map(numbered, face.planes))) for face in faces]


def _shared(channel: int) -> InputError:
    return InputError(
        f"channel {channel} joins wires of different faces, in a way that is not wrapping, "
        "so its plane cannot be drawn afresh"
    )
