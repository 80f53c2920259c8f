"""Rows: the channels of a map, their planes, their groups and their named orders."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from wirelap.configs import PLANES
from wirelap.errors import InputError
from wirelap.geometry.face import Face
from wirelap.geometry.strips import Strips
from wirelap.geometry.wires import Ints

_SPNG_PLANES = np.repeat([0, 1, 2], [800, 800, 960])
_SPNG_ORDER = np.r_[0:800, 1199:799:-1, 1599:1199:-1, 2080:2560, 1600:2080]


def list_channels(faces: Sequence[Face]) -> tuple[Ints, Ints]:
    """(C,) ascending channel IDs, and the plane of each."""
    ids = [np.unique(np.concatenate([f.planes[k].channels for f in faces])) for k in range(3)]
    order = np.concatenate(ids).argsort(kind="stable")
    channel_ids = np.concatenate(ids)[order]
    planes = np.repeat(np.arange(3), [len(part) for part in ids])[order]
    for row in np.flatnonzero(np.diff(channel_ids) == 0)[:1]:
        a, b = (PLANES[k] for k in planes[row : row + 2])
        raise InputError(f"channel {channel_ids[row]} has wires in both plane {a} and plane {b}")
    return channel_ids, planes


def rows_of(channel_ids: Ints, wanted: Ints) -> Ints:
    """The position in `channel_ids` of each wanted ID, or -1."""
    order = channel_ids.argsort()
    rows = order[channel_ids[order].searchsorted(wanted).clip(max=len(order) - 1)]
    return np.where(channel_ids[rows] == wanted, rows, -1)


def find_groups(faces: Sequence[Face], channel_ids: Ints) -> list[Ints]:
    """The rows of each run of adjacent channels, by plane and then by lowest ID."""
    groups = []
    for k in range(3):
        runs = sorted(_runs([face.planes[k] for face in faces]), key=min)
        rows = rows_of(channel_ids, np.concatenate(runs))
        groups += np.split(rows, np.cumsum([len(run) for run in runs[:-1]], dtype=int))
    return groups


def named_order(name: str, channel_ids: Ints, planes: Ints) -> Ints:
    """The channel IDs in the row order called `name`."""
    if name == "ascending":
        return np.sort(channel_ids)
    if name != "spng":
        raise InputError(f"no row order named {name!r}; give 'ascending', 'spng' or channel IDs")
    rows = channel_ids.argsort()
    if len(rows) % 2560 or (planes[rows].reshape(-1, 2560) != _SPNG_PLANES).any():
        raise InputError("the row order 'spng' is for anodes of 800 U, 800 V and 960 W channels")
    return channel_ids[rows].reshape(-1, 2560)[:, _SPNG_ORDER].ravel()


def _neighbours(plane: Strips) -> list[tuple[int, int]]:
    """The channel of each wire, with that of the wire beside its middle in the next strip."""
    wire = np.flatnonzero(plane.strip < plane.strip[-1])
    beside = plane.wire_in(plane.strip[wire] + 1, plane.ends[wire].mean(axis=1) @ plane.along)
    return list(zip(plane.channels[wire].tolist(), plane.channels[beside].tolist(), strict=True))


def _runs(planes: list[Strips]) -> list[list[int]]:
    """Chain channels that lie side by side. Where a chain forks, the commoner pair wins."""
    pairs = Counter((min(pair), max(pair)) for plane in planes for pair in _neighbours(plane))
    links: dict[int, list[int]] = {c: [] for plane in planes for c in plane.channels.tolist()}
    for (a, b), _ in pairs.most_common():
        if a != b and len(links[a]) < 2 and len(links[b]) < 2:
            links[a].append(b)
            links[b].append(a)
    runs = []
    # An open run starts at its first wire along the pitch. A wrapped ring has no such wire,
    # so it starts at its lowest ID.
    for start in [c for c, linked in links.items() if len(linked) < 2] + sorted(links):
        run, following = [], [start] if start in links else []
        while following:
            run.append(min(following))
            following = [c for c in links.pop(run[-1]) if c in links]
        if run:
            runs.append(run)
    return runs
