"""The wire model: every source of a detector is read into a list of `FaceWires`."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wirelap.errors import InputError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
Anodes = int | Iterable[int] | str | None


@dataclass(frozen=True, eq=False, repr=False)
class Wires:
    """The wires of one plane, in any order."""

    ends: Floats  # (n, 2, 3): both ends in detector x, y, z, in mm
    channels: Ints  # (n,): channel IDs

    def __repr__(self) -> str:
        return f"Wires({len(self.channels):,})"


@dataclass(frozen=True, eq=False, repr=False)
class FaceWires:
    """The U, V and W wires of one face."""

    anode: int
    ident: int
    planes: tuple[Wires, ...]

    def __str__(self) -> str:
        return f"anode {self.anode}, face {self.ident}"

    def __repr__(self) -> str:
        return f"FaceWires({self}, wires={[len(plane.channels) for plane in self.planes]})"


def by_anode(faces: list[FaceWires]) -> dict[Any, list[FaceWires]]:
    """The faces of each anode ident."""
    anodes: dict[Any, list[FaceWires]] = {}
    for face in faces:
        anodes.setdefault(face.anode, []).append(face)
    return anodes


def choose_anodes(anodes: dict[Any, list[FaceWires]], anode: Anodes) -> list[FaceWires]:
    """The faces of some anodes, in the order asked for; `None` is the first anode."""
    wanted: list[Any]
    if anode is None:
        wanted = list(anodes)[:1]
    elif isinstance(anode, str):
        wanted = list(anodes) if anode == "all" else [anode]
    else:
        wanted = list(anode) if isinstance(anode, Iterable) else [anode]
    for ident in wanted or [anode]:
        if not isinstance(ident, Integral) or ident not in anodes:
            known = ", ".join(map(str, anodes))
            raise InputError(f"no anode with ident {ident!r}; the idents are {known} (or 'all')")
    return [face for ident in dict.fromkeys(wanted) for face in anodes[ident]]


def ranges(first: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Expand the ranges `first[i]:stop[i]` into (the i of each value, the values)."""
    counts = np.maximum(stop - first, 0)
    owner = np.repeat(np.arange(len(first)), counts)
    return owner, np.arange(len(owner)) + (first + counts - np.cumsum(counts))[owner]
