"""The JSON of a Wire-Cell wires file, to faces and back, for `wires_file`.

It holds five lists: anodes, faces, planes, wires and points. An item refers to those of the next
list by index, as in `{"Wire": {"channel": 7, "tail": 0, "head": 1, ...}}`.
"""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from wirelap.errors import InputError
from wirelap.geometry.face import Face
from wirelap.geometry.limits import check_wires
from wirelap.geometry.wires import FaceWires, Ints, Wires
from wirelap.memory import check_memory

Store = dict[str, list[dict[str, Any]]]
_WHOLE: set[type] = {int}
_NUMBER: set[type] = {int, float}


@contextmanager
def _without_collection() -> Iterator[None]:
    """JSON has no cycles, and looking for them would take a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def parse_store(text: str) -> list[FaceWires]:
    """The faces in the text of a wires file, in the file's own units."""
    # Python's objects are many times the size of their JSON.
    check_memory(250 * (text.count("{") + text.count("[")) + 80 * text.count(","), "its JSON")
    try:
        document = from_json(text)
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    store = document.get("Store") if isinstance(document, dict) else None
    if not isinstance(store, dict):
        raise InputError('not a Wire-Cell wires file: the JSON has no "Store"')
    points = np.stack([_numbers(store, "Point", axis, _NUMBER) for axis in "xyz"], axis=1)
    channels = _numbers(store, "Wire", "channel")
    tails, heads = (_numbers(store, "Wire", end) for end in ("tail", "head"))
    ends = points[_checked(np.stack([tails, heads], axis=1), len(points), "wires", "points")]

    face_idents = _numbers(store, "Face", "ident")
    wires_of = _references(store, "Plane", "wires", len(channels))
    planes_of = _references(store, "Face", "planes", len(wires_of))
    faces_of = _references(store, "Anode", "faces", len(planes_of))
    check_wires(sum(map(len, wires_of)))
    planes = [Wires(ends[wires], channels[wires]) for wires in wires_of]
    anodes = _numbers(store, "Anode", "ident").tolist()
    for ident, uses in Counter(anodes).most_common(1):
        if uses > 1:
            raise InputError(f"anodes: {uses} have the ident {ident}")
    faces, wire_count = [], 0
    for anode, members in zip(anodes, faces_of, strict=True):
        for face in members:
            order = planes_of[face]
            check_wires(wire_count := wire_count + sum(len(wires_of[k]) + 1 for k in order))
            faces.append(FaceWires(anode, int(face_idents[face]), tuple(planes[k] for k in order)))
    return faces


def _column(store: dict[str, Any], kind: str, key: str) -> list[Any]:
    """One key of every item of a kind."""
    name = f"{kind.lower()}s"
    if not isinstance(store.get(name), list):
        raise InputError(f'the Store has no list "{name}"')
    column = []
    try:
        for item in store[name]:
            column.append(item[kind][key])
    except (KeyError, TypeError):
        raise InputError(f'{name}[{len(column)}] has no "{kind}" with a "{key}"') from None
    return column


def _array(values: Any, types: set[type], place: str) -> NDArray[Any]:
    wanted = "a whole number" if types == _WHOLE else "a number"
    if not isinstance(values, list):
        raise InputError(f"{place.format('')} is not a list")
    if not set(map(type, values)) <= types:
        for index, value in enumerate(values):
            if type(value) not in types and not (type(value) is float and value.is_integer()):
                raise InputError(f"{place.format(f'[{index}]')} is {value!r:.40}, not {wanted}")
    try:
        return np.array(values, np.int64 if types == _WHOLE else np.float64)
    except OverflowError:
        raise InputError(f"{place.format('')} has a number that is too large") from None


def _numbers(store: dict[str, Any], kind: str, key: str, types: set[type] = _WHOLE) -> NDArray[Any]:
    return _array(_column(store, kind, key), types, f"{kind.lower()}s{{}}.{key}")


def _references(store: dict[str, Any], kind: str, key: str, size: int) -> list[Ints]:
    """The list of indices that each item of a kind holds."""
    places = ((f"{kind.lower()}s[{i}].{key}", v) for i, v in enumerate(_column(store, kind, key)))
    return [_checked(_array(v, _WHOLE, place + "{}"), size, place, key) for place, v in places]


def _checked(indices: Ints, size: int, place: str, target: str) -> Ints:
    for bad in np.argwhere((indices < 0) | (indices >= size))[:1]:
        raise InputError(
            f"{place}[{bad[0]}] refers to index {indices[tuple(bad)]} of {size} {target}"
        )
    return indices


def format_store(faces: Sequence[Face]) -> bytes:
    """The JSON of a wires file that holds `faces`, in mm."""
    store: Store = {name: [] for name in ("anodes", "faces", "planes", "wires", "points")}
    for ident, members in groupby(faces, lambda face: face.source.anode):
        first_wire = len(store["wires"])
        _add(store, "Anode", ident=ident, faces=[_add_face(store, face) for face in members])
        _number_segments(store, first_wire)
    return to_json({"Store": store})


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
