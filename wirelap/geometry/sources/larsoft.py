"""The faces in a LArSoft wire dump: lines of `channel tpc plane wire sx sy sz ex ey ez`.

A TPC is what we call a face. The file does not say which form an anode: those that share channels.
"""

from array import array

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.limits import check_wires
from wirelap.geometry.wires import FaceWires, Floats, Ints, Wires

_COLUMNS = ["channel", "tpc", "plane", "wire", "sx", "sy", "sz", "ex", "ey", "ez"]
_WITHOUT_TPC = [name for name in _COLUMNS if name != "tpc"]
_MAX_TPCS = 10_000


def parse_dump(text: str) -> list[FaceWires]:
    """The faces in the text of a dump, in the file's own units."""
    table = _table(text)
    channel, tpc, plane = table[:, :3].T.astype(np.int64)
    ends = table[:, 4:].reshape(-1, 2, 3)
    tpc = _one_face_each(tpc, plane, ends)
    anodes = _anodes(channel, tpc)
    idents = [members[0] // len(members) for members in anodes]
    if len(set(idents)) < len(idents):
        idents = list(range(len(anodes)))
    lines_of = _lines_of(tpc)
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
    """(n, 10): the numbers on the lines that are not comments. A missing `tpc` column is 0."""
    check_wires(text.count("\n"))
    rows, columns = array("d"), _COLUMNS
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.partition("#")[0].split(maxsplit=len(_COLUMNS))
        if not fields or (not rows and [f.lower() for f in fields] in (_COLUMNS, _WITHOUT_TPC)):
            continue
        try:
            row = [float(field) for field in fields]
        except ValueError:
            row = []
        if not rows and len(row) == len(_WITHOUT_TPC):
            columns = _WITHOUT_TPC
        if len(row) != len(columns) or not all(x.is_integer() and abs(x) < 2**53 for x in row[:-6]):
            raise InputError(
                f"line {number}: a LArSoft wire dump has the whole numbers and six lengths "
                f"`{' '.join(_COLUMNS)}`, between spaces, with `tpc` on every line or on none, "
                f"not {line.strip()[:80]!r}"
            )
        rows.extend(row)
    if not rows:
        raise InputError("holds no wires")
    table = np.array(rows).reshape(-1, len(columns))
    return table if columns is _COLUMNS else np.insert(table, 1, 0, axis=1)


def _lines_of(tpc: Ints) -> dict[int, Ints]:
    order = tpc.argsort(kind="stable")
    tpcs, starts = np.unique(tpc[order], return_index=True)
    if len(tpcs) > _MAX_TPCS:
        raise InputError(f"{len(tpcs):,} TPCs, over the limit of {_MAX_TPCS:,}")
    return dict(zip(tpcs.tolist(), np.split(order, starts[1:]), strict=True))


@np.errstate(all="ignore")  # an end that is not finite is refused with its face
def _one_face_each(tpc: Ints, plane: Ints, ends: Floats) -> Ints:
    """TPC numbers under which two faces that look opposite ways are 2n and 2n + 1, not both n."""
    # No wire runs along the drift.
    depth = ends[:, 0, np.abs(ends[:, 1] - ends[:, 0]).sum(axis=0).argmin()]
    upper = np.zeros(len(tpc), bool)
    for lines in _lines_of(tpc).values():
        x, k = depth[lines], plane[lines]
        above = x > (x.min() + x.max()) / 2
        u, w = k == k.min(), k == k.max()
        parts = [x[side & wires] for side in (above, ~above) for wires in (u, w)]
        if all(map(len, parts)):
            u_above, w_above, u_below, w_below = map(np.median, parts)
            mirrored = (u_above - w_above) * (u_below - w_below) < 0
            # Some dumps put the three planes of a face at one depth.
            flat = (u_above, u_below) == (w_above, w_below)
            apart = abs(w_above - w_below) > 1e-3 * np.ptp(ends[lines], axis=(0, 1)).max()
            upper[lines] = above & (mirrored or (flat and apart))
    return 2 * tpc + upper if upper.any() else tpc


def _anodes(channel: Ints, tpc: Ints) -> list[list[int]]:
    """The sets of TPCs that share channels, each ascending."""
    anode_of = {member: {member} for member in np.unique(tpc).tolist()}
    order = np.lexsort((tpc, channel))
    shared = np.flatnonzero(np.diff(channel[order]) == 0)
    for a, b in set(zip(tpc[order[shared]].tolist(), tpc[order[shared + 1]].tolist(), strict=True)):
        if anode_of[a] is not anode_of[b]:
            smaller, larger = sorted((anode_of[a], anode_of[b]), key=len)
            larger |= smaller
            anode_of.update(dict.fromkeys(smaller, larger))
    return sorted(sorted(members) for members in {id(s): s for s in anode_of.values()}.values())
