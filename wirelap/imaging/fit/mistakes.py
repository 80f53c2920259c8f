"""The usual reasons why a frame does not fit its map, and which of them explain a given frame."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, product

import numpy as np
from numpy.typing import NDArray

from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.rows import named_order, rows_of
from wirelap.geometry.wires import Ints
from wirelap.imaging.fit.continuity import Continuity
from wirelap.imaging.fit.miswiring import find_miswiring, reversed_cables
from wirelap.imaging.fit.score import Hits, Matcher, Score, best_shift

CLEAN = 0.95
"""With this excess on every plane, no mistake in whole planes is sought. Some are near symmetries
of a detector: a ProtoDUNE frame with its W rows reversed still reaches 0.89."""

Rows = Ints


@dataclass(frozen=True)
class Mistake:
    """What is wrong, and the score once it is undone."""

    cause: str
    score: Score


def diagnose(matcher: Matcher, hits: Hits, score: Score) -> list[Mistake]:
    """The mistakes whose undoing fits, and at least halves the charge outside MP3.

    The best comes first, and then any that do nearly as well. Failing those, miswired cables.
    """
    continuity = Continuity(matcher.cells, hits)
    trials = _trials(matcher, hits, continuity) if score.excess.min(initial=1) < CLEAN else ()
    mistakes = [Mistake(cause, matcher.score(trial)) for cause, trial in trials]
    # Where noise lights most cells, a wrong order may gain a point or two by luck.
    goal = min(_outside(score) / 2, _outside(score) - 0.03 * score.fits)
    found = [m for m in mistakes if m.score.fits and _outside(m.score) < goal]
    if not found and (miswiring := find_miswiring(matcher, hits, score, continuity)):
        return [Mistake(*miswiring)]
    found.sort(key=lambda mistake: _outside(mistake.score))
    return [m for m in found if _outside(m.score) <= 2 * _outside(found[0].score) + 0.01]


def _outside(score: Score) -> float:
    return float(1 - score.in_mp3.mean())


def _trials(matcher: Matcher, hits: Hits, continuity: Continuity) -> Iterator[tuple[str, Hits]]:
    """Each cause that is worth projecting, and the hits with it undone.

    A plane's MP2 comes from the other two, so it rates a change to that plane at a look-up's cost.
    """
    cells, mp2 = matcher.cells, matcher.mp2(hits)
    owns = [cells.planes[hits.rows] == plane for plane in range(3)]
    samples = [hits.sample(own) for own in owns]
    # A quarter of the way from what the plane has now to all of its charge.
    needed = [(3 * mp2[rows, columns].sum() + len(rows)) / 4 for rows, columns in samples]

    offsets = (_row_offset(cells, plane, *samples[plane], mp2) for plane in range(3))
    seen = {np.arange(len(cells.planes)).tobytes()}
    for cause, plane, old, new in chain(_row_mistakes(cells), offsets):
        moved = np.arange(len(cells.planes))
        moved[old] = new
        if moved.tobytes() not in seen and (
            plane is None or mp2[moved[samples[plane][0]], samples[plane][1]].sum() > needed[plane]
        ):
            seen.add(moved.tobytes())
            if continuity.change(moved).significance > -2:  # or it would tear the tracks apart
                yield cause, replace(hits, rows=moved[hits.rows])
    for plane, name in enumerate("UVW"):
        shift, count = best_shift(*samples[plane], mp2)
        if count > needed[plane]:
            cause = f"the {name} plane is {abs(shift)} ticks {'early' if shift > 0 else 'late'}"
            yield cause, hits.shifted(shift * owns[plane])


def _plane_mistakes(cells: CellMap, plane: int) -> Iterator[tuple[str, Rows, Rows]]:
    """Each cause, with the rows where the data is and the rows where it belongs."""
    name, rows = "UVW"[plane], np.flatnonzero(cells.planes == plane)
    yield f"the {name} rows are reversed", rows, rows[::-1]
    groups = [np.sort(group) for group in cells.groups if cells.planes[group[0]] == plane]
    two_faces = len({anode for anode, _ in cells.faces}) < len(cells.faces)
    if two_faces and len(groups) < len(cells.faces):
        # A wrapped plane starts half of its channels on each face.
        groups = [half for group in groups for half in np.array_split(group, 2)]
    groups = sorted(filter(len, groups), key=lambda group: int(group[0]))
    old, flipped = np.concatenate(groups), np.concatenate([group[::-1] for group in groups])
    yield f"the {name} rows are reversed within each face", old, flipped
    if len(groups) % 2 == 0:
        swapped = np.concatenate([groups[index ^ 1] for index in range(len(groups))])
        yield f"the faces of {name} are swapped", old, swapped


def _row_mistakes(cells: CellMap) -> Iterator[tuple[str, int | None, Rows, Rows]]:
    """As `_plane_mistakes`, for the whole map, and with the plane if only one is concerned."""
    for plane in range(3):
        yield from ((cause, plane, old, new) for cause, old, new in _plane_mistakes(cells, plane))
    for a, b in combinations(range(3), 2):
        first, second = (np.flatnonzero(cells.planes == plane) for plane in (a, b))
        if len(first) == len(second):
            swap = f"the {'UVW'[a]} and {'UVW'[b]} planes are swapped"
            yield swap, None, np.r_[first, second], np.r_[second, first]
            # With the third plane reversed too, that is a mirror image, which may nearly fit.
            for cause, old, new in islice(_plane_mistakes(cells, 3 - a - b), 2):
                both = f"{swap}, and {cause}"
                yield both, None, np.r_[first, second, old], np.r_[second, first, new]
    for size, planes in product((8, 16), ([0], [1], [2], [0, 1], [0, 1, 2])):
        cause, moved = reversed_cables(cells, planes, size)
        yield cause, planes[0] if len(planes) == 1 else None, np.arange(len(moved)), moved
    with suppress(InputError):
        belong = rows_of(cells.channel_ids, named_order("spng", cells.channel_ids, cells.planes))
        yield "the rows are in SPNG's order", None, np.argsort(cells.channel_ids), belong


def _row_offset(
    cells: CellMap, plane: int, rows: Rows, columns: Rows, mp2: NDArray[np.bool_]
) -> tuple[str, int, Rows, Rows]:
    """As `_row_mistakes`, for the shift of a plane's rows that suits these of its hits best."""
    own = np.flatnonzero(cells.planes == plane)
    shift, _ = best_shift(columns, np.searchsorted(own, rows), mp2[own].T)
    cause = f"the {'UVW'[plane]} rows are {abs(shift)} too {'low' if shift > 0 else 'high'}"
    return cause, plane, own, np.roll(own, -shift)
