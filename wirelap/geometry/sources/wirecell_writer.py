"""Writing faces as a Wire-Cell wires file."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from pydantic_core import to_json

from wirelap.files import replacing
from wirelap.geometry.face import Face
from wirelap.geometry.sources.wires_file import open_packed
from wirelap.geometry.wires import Wires

Store = dict[str, list[dict[str, Any]]]


def write_wires(faces: Sequence[Face], path: str | os.PathLike[str]) -> None:
    """Write `CellMap.layout` as `.json`, `.json.gz` or `.json.bz2`, in mm."""
    store: Store = {name: [] for name in ("anodes", "faces", "planes", "wires", "points")}
    for ident, members in groupby(faces, lambda face: face.source.anode):
        first_wire = len(store["wires"])
        _add(store, "Anode", ident=ident, faces=[_add_face(store, face) for face in members])
        _number_segments(store, first_wire)
    with replacing(path) as draft, open_packed(draft, "wb") as file:
        file.write(to_json({"Store": store}))


def _add(store: Store, kind: str, **fields: object) -> int:
    items = store[f"{kind.lower()}s"]
    items.append({kind: fields})
    return len(items) - 1


def _add_face(store: Store, face: Face) -> int:
    planes = []
    for k in range(3):
        wires = _ordered(face, k)
        indices = []
        for i, (channel, ends) in enumerate(
            zip(wires.channels.tolist(), wires.ends.tolist(), strict=True)
        ):
            tail, head = (_add(store, "Point", x=x, y=y, z=z) for x, y, z in ends)
            indices.append(_add(store, "Wire", ident=i, channel=channel, tail=tail, head=head))
        planes.append(_add(store, "Plane", ident=k, wires=indices))
    return _add(store, "Face", ident=face.source.ident, planes=planes)


def _ordered(face: Face, k: int) -> Wires:
    """Wire-Cell expects wires in pitch order, each with its head at the top (or the least z)."""
    wires, plane = face.source.planes[k], face.planes[k]
    flat = wires.ends[..., face.axes]
    backward = (flat[:, 1] - flat[:, 0]) @ plane.along < 0
    ends = np.where(backward[:, None, None], wires.ends[:, ::-1], wires.ends)
    order = (flat.mean(axis=1) @ plane.direction).argsort(kind="stable")
    return Wires(ends[order], wires.channels[order])


def _number_segments(store: Store, first_wire: int) -> None:
    """Count each channel's wires from the top: Wire-Cell finds a channel by its segment 0."""
    wires = [item["Wire"] for item in store["wires"][first_wire:]]
    seen: Counter[int] = Counter()
    for wire in sorted(wires, key=lambda wire: -store["points"][wire["head"]]["Point"]["y"]):
        wire["segment"] = seen[wire["channel"]]
        seen[wire["channel"]] += 1
