"""The wires of a config that names a wires file and changes some of its parameters.

A plane that is only moved, or left alone, keeps its own wires. One with a new pitch, angle, size
or count is drawn afresh as a `Grid`, and the channel IDs after it shift to make room.
"""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wirelap.configs import PLANES, DetectorConfig
from wirelap.errors import InputError, naming
from wirelap.geometry.face import Face, measure_faces
from wirelap.geometry.limits import check_wires
from wirelap.geometry.sources.parametric import Grid, check_crossings, wrap
from wirelap.geometry.wires import FaceWires, Floats, Ints, Wires, by_anode, choose_anodes

_REDRAWING = {"pitch", "angle", "height", "width", "count"}
_MOVING = {"offset", "shift", "depth"}
_FRAME = 10.0  # mm between the W planes of an anode that gains a second face


class Redrawn(NamedTuple):
    """Wires whose channels count from 0, and the IDs of the wires that they replace."""

    old_channels: Ints
    wires: list[Wires]


def vary(faces: list[FaceWires], config: DetectorConfig) -> list[FaceWires]:
    """Apply the geometry keys of `config` to the faces of its wires file."""
    if not config.model_fields_set & {"height", "width", "wrapped", "planes", "anodes"}:
        return faces
    _check_keys(config, faces)
    measured = measure_faces(faces)
    size = np.ptp(measured[0].region, axis=0)
    stretch = np.array([config.height or size[0], config.width or size[1]]) / size
    redrawn: list[Redrawn] = []
    varied, count = [], 0
    for ident, members in groupby(measured, lambda face: face.source.anode):
        with naming(f"anode {ident}"):
            anode = _Anode(list(members), measured[0], config, stretch)
            varied += anode.vary(redrawn)
        check_wires(count := count + sum(len(p.ends) for p in varied[-1].planes))
    return _renumber(varied, redrawn)


def _check_keys(config: DetectorConfig, faces: list[FaceWires]) -> None:
    refused = [
        f"planes.{name}.{key}"
        for k, name in enumerate(PLANES)
        for key in sorted(config.planes[k].model_fields_set - _REDRAWING - _MOVING)
    ]
    anodes = by_anode(faces)
    for anode in config.anodes or ():
        choose_anodes(anodes, anode.ident)
        refused += [
            f"anodes.{key}" for key in sorted(anode.model_fields_set - {"ident", "position"})
        ]
    if refused:
        raise InputError(f"{refused[0]} comes from the wires file; extend a preset to change it")


class _Anode:
    """One anode of the file, and what the config makes of it."""

    def __init__(self, faces: list[Face], first: Face, config: DetectorConfig, stretch: Floats):
        self.faces, self.first, self.config, self.stretch = faces, first, config, stretch
        self.front = front = faces[0]
        self.two_sided = len(faces) == 2 and faces[1].side != front.side
        self.rewrapped = config.wrapped is not None and config.wrapped != self._wraps(0)
        if self.rewrapped and len(faces) > 1 + self.two_sided:
            raise InputError("wrapped: its faces are not the two sides of one frame")
        self.origin = np.zeros(3)
        self.origin[front.axes] = stretch * np.mean([face.region for face in faces], axis=(0, 1))
        self.origin[front.axis] = np.mean([face.depths[2] for face in faces])
        if self.rewrapped and len(faces) == 1:
            self.origin[front.axis] -= front.side * _FRAME / 2

    def vary(self, redrawn: list[Redrawn]) -> list[FaceWires]:
        """The new faces. Each plane that is drawn afresh is added to `redrawn`."""
        sources = [face.source for face in self.faces]
        sides = [face.side for face in self.faces]
        if self.rewrapped:
            back = replace(sources[0], ident=int(sources[0].ident == 0))
            sources = [*sources, back][: 2 if self.config.wrapped else 1]
            sides = [self.front.side, -self.front.side][: len(sources)]
        check_crossings([self._grid(self.front, k) for k in range(3)])
        planes = []
        for k, name in enumerate(PLANES):
            with naming(f"planes.{name}"):
                wires = self._plane(k, len(sources), redrawn)
            for f, side in enumerate(sides):
                wires[f].ends[...] += self._move(k, side, wires[f])
            planes.append(wires)
        return [
            replace(s, planes=p) for s, p in zip(sources, zip(*planes, strict=True), strict=True)
        ]

    def _wraps(self, k: int) -> bool:
        front, back = self.front.planes[k], self.faces[-1].planes[k]
        return self.two_sided and bool(np.isin(front.channels, back.channels).any())

    def _plane(self, k: int, count: int, redrawn: list[Redrawn]) -> list[Wires]:
        """Plane k on each of the `count` faces that the anode ends with."""
        old = [face.source.planes[k] for face in self.faces]
        resized = self.config.height or self.config.width
        changed = resized or self.config.planes[k].model_fields_set & _REDRAWING
        if not (changed or self.rewrapped):
            return [Wires(wires.ends.copy(), wires.channels) for wires in old]
        axis = self.front.axis
        wraps = (bool(self.config.wrapped) and k < 2) if self.rewrapped else self._wraps(k)
        if wraps or count != len(old):
            grid = self._grid(self.front, k)
            grids = [grid, grid.turned(self.origin[self.front.axes[1]])][:count]
            depths = self.front.depths[k], 2 * self.origin[axis] - self.front.depths[k]
            ends = [g.ends(axis, depth) for g, depth in zip(grids, depths, strict=False)]
            numbers = (
                wrap(grid) if wraps else list(np.arange(count * grid.count).reshape(count, -1))
            )
            new = list(map(Wires, ends, numbers))
            redrawn.append(Redrawn(np.concatenate([wires.channels for wires in old]), new))
            return new
        new = []
        for face in self.faces:
            plane = face.planes[k]
            if plane.split or len(np.unique(plane.channels)) < len(plane.channels):
                raise InputError("its wires are split or joined, so they cannot be drawn afresh")
            drawn = self._grid(face, k).ends(axis, face.depths[k])
            step = 1 if plane.channels[0] < plane.channels[-1] else -1
            new.append(Wires(drawn, np.arange(len(drawn))[::step]))
            redrawn.append(Redrawn(plane.channels, new[-1:]))
        return new

    def _grid(self, face: Face, k: int) -> Grid:
        plane, changes = face.planes[k], self.config.planes[k]
        height, width = np.ptp(plane.box, axis=0) * self.stretch
        angle = max(round(plane.angle, 4), -90)
        if changes.angle is not None:
            # The angle is the first face's, and a face that mirrors that one keeps doing so.
            lean = plane.direction.prod() * self.first.planes[k].direction.prod()
            mirrored = lean < 0 if abs(lean) > 1e-6 else face.side != self.first.side
            angle = -changes.angle if mirrored else changes.angle
        size = (changes.height or height, changes.width or width)
        y, z = plane.box.mean(axis=0) * self.stretch
        return Grid(changes.pitch or plane.pitch, angle, size, (y, z), given_count=changes.count)

    def _move(self, k: int, side: int, wires: Wires) -> Floats:
        """(3,) how far plane k moves on the face that looks towards `side`."""
        front, changes = self.front, self.config.planes[k]
        move = np.zeros(3)
        along_pitch = changes.shift * self._grid(front, k).direction
        move[front.axes] = (changes.offset + along_pitch) * [1, side * front.side]
        if changes.depth is not None:
            depth = wires.ends[..., front.axis].mean() - self.origin[front.axis]
            move[front.axis] = side * changes.depth - depth
        for anode in self.config.anodes or ():
            if anode.ident == front.source.anode and anode.position is not None:
                move += anode.position - self.origin
        return move


def _renumber(faces: list[FaceWires], redrawn: list[Redrawn]) -> list[FaceWires]:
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
