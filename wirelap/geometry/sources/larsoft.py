"""LArSoft wire dumps: lines of `channel tpc plane wire sx sy sz ex ey ez`."""

from array import array

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.limits import check_wires
from wirelap.geometry.wires import FaceWires, Floats, Ints, Wires

_COLUMNS = ["channel", "tpc", "plane", "wire", "sx", "sy", "sz", "ex", "ey", "ez"]
_MAX_TPCS = 10_000


def parse_dump(text: str) -> list[FaceWires]:
    """The faces in the text of a dump, in the file's own units."""
    table = _table(text)
    channel, tpc, plane = table[:, :3].T.astype(np.int64)
    ends = table[:, 4:].reshape(-1, 2, 3)
    anodes = _anodes(channel, tpc)
    idents = [members[0] // len(members) for members in anodes]
    if len(set(idents)) < len(idents):
        idents = list(range(len(anodes)))
    order = tpc.argsort(kind="stable")
    tpcs, starts = np.unique(tpc[order], return_index=True)
    lines_of = dict(zip(tpcs.tolist(), np.split(order, starts[1:]), strict=True))
    faces = []
    for anode, members in zip(idents, anodes, strict=True):
        # Wire-Cell's face 0 looks along +x, which in a pair is LArSoft's odd TPC.
        for ident, member in enumerate(members[::-1] if len(members) == 2 else members):
            lines = lines_of[member]
            parts = [lines[plane[lines] == k] for k in np.unique(plane[lines])[:16]]
            if len(members) == 1:
                ident = int(ends[parts[0][0], 0, 0] < ends[parts[-1][0], 0, 0])
            faces.append(FaceWires(anode, ident, tuple(Wires(ends[p], channel[p]) for p in parts)))
    return faces


def _table(text: str) -> Floats:
    """(n, 10): the numbers on the lines that are not comments."""
    check_wires(text.count("\n"))
    rows = array("d")
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.partition("#")[0].split(maxsplit=len(_COLUMNS))
        if not fields or (not rows and [field.lower() for field in fields] == _COLUMNS):
            continue
        try:
            row = [float(field) for field in fields]
        except ValueError:
            row = []
        if len(row) != len(_COLUMNS) or not all(x.is_integer() and abs(x) < 2**53 for x in row[:4]):
            raise InputError(
                f"line {number}: a LArSoft wire dump has the four whole numbers and six lengths "
                f"`{' '.join(_COLUMNS)}`, between spaces, not {line.strip()[:80]!r}"
            )
        rows.extend(row)
    if not rows:
        raise InputError("holds no wires")
    return np.array(rows).reshape(-1, len(_COLUMNS))


def _anodes(channel: Ints, tpc: Ints) -> list[list[int]]:
    """The sets of TPCs that share channels, each ascending."""
    anode_of = {member: {member} for member in np.unique(tpc).tolist()}
    if len(anode_of) > _MAX_TPCS:
        raise InputError(f"{len(anode_of):,} TPCs, over the limit of {_MAX_TPCS:,}")
    order = np.lexsort((tpc, channel))
    shared = np.flatnonzero(np.diff(channel[order]) == 0)
    for a, b in set(zip(tpc[order[shared]].tolist(), tpc[order[shared + 1]].tolist(), strict=True)):
        if anode_of[a] is not anode_of[b]:
            smaller, larger = sorted((anode_of[a], anode_of[b]), key=len)
            larger |= smaller
            anode_of.update(dict.fromkeys(smaller, larger))
    return sorted(sorted(members) for members in {id(s): s for s in anode_of.values()}.values())
