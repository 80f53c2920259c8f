"""Miswiring that leaves most of a frame's charge in MP3: reversed and swapped cables.

A cable is a run of consecutive channel IDs. `mistakes.diagnose` asks here once no mistake in whole
planes explains a frame. Each finding has to show in the tracks' continuity, or plainly in MP3.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from wirelap.geometry import CellMap
from wirelap.geometry.wires import Bools, Floats, Ints
from wirelap.imaging.fit.continuity import Continuity
from wirelap.imaging.fit.score import Hits, Matcher, Score, best_shift

_CABLES = (2, 4, 8, 16, 32, 48, 64)  # channels
_SURE = 3.5  # the significance at which continuity needs no help from MP3
_BREAKS = 8  # in each plane; every two are tried as the ends of a cable
_MOST_PLACES = 6
_LEAST_ROWS = 4  # that gain; a patch of noise on fewer can be moved to the end of a track

Rewiring = tuple[str, Ints]
"""A cause, and for each row the row where its signal belongs."""


def plane_rows(cells: CellMap, plane: int) -> Ints:
    """A plane's rows, by ascending channel ID."""
    rows = np.flatnonzero(cells.planes == plane)
    return rows[cells.channel_ids[rows].argsort()]


def reversed_cables(cells: CellMap, planes: list[int], size: int, start: int = 0) -> Rewiring:
    """Every cable of `size` channels reversed, from each plane's channel number `start` on."""
    moved = np.arange(len(cells.planes))
    for plane in planes:
        rows = plane_rows(cells, plane)[start:]
        cables = rows[: len(rows) - len(rows) % size].reshape(-1, size)
        moved[cables] = cables[:, ::-1]
    names = " and ".join(", ".join("UVW"[plane] for plane in planes).rsplit(", ", 1))
    return f"the {names} channels are reversed in groups of {size}", moved


def find_miswiring(
    matcher: Matcher, hits: Hits, score: Score, continuity: Continuity
) -> tuple[str, Score] | None:
    """What is miswired, throughout or in a few places, and the score once that is undone."""
    causes: list[str] = []
    if found := _throughout(matcher.cells, continuity):
        undone = replace(hits, rows=found[1][hits.rows])
        # Scattered hits light more cells, so in a busy frame MP3 may lose a little.
        if (after := matcher.score(undone)).in_mp3.mean() > score.in_mp3.mean() - 0.01:
            return (found[0], after) if after.fits else None
    while len(causes) < _MOST_PLACES and (place := _one_place(matcher, hits, score, continuity)):
        cause, hits, score = place
        causes.append(cause)
        continuity = Continuity(matcher.cells, hits)
    return (", and ".join(causes), score) if causes and score.fits else None


def _throughout(cells: CellMap, continuity: Continuity) -> Rewiring | None:
    """The size of cable, and the planes, whose reversal surely mends the most breaks."""
    best, most = None, 0.0
    for size in _CABLES:
        planes, moved = [], np.arange(len(cells.planes))
        for plane in range(3):
            rows = plane_rows(cells, plane)
            # Cables start with the plane, or at multiples of their size in the IDs or the rows.
            starts = {0, int(-cells.channel_ids[rows[0]] % size), int(-rows[0] % size)}
            orders = [reversed_cables(cells, [plane], size, start)[1] for start in sorted(starts)]
            sureness = [continuity.change(order).significance for order in orders]
            if max(sureness) > 1:
                planes.append(plane)
                moved[rows] = orders[np.argmax(sureness)][rows]
        if (change := continuity.change(moved)).significance >= _SURE and change.gain > most:
            best, most = (reversed_cables(cells, planes, size)[0], moved), change.gain
    return best


def _one_place(
    matcher: Matcher, hits: Hits, score: Score, continuity: Continuity
) -> tuple[str, Hits, Score] | None:
    """The reversed cable or swapped pair whose undoing puts the most charge in MP3, if any does."""
    cells, mp2, found = matcher.cells, matcher.mp2(hits), []
    matched = mp2[hits.rows, hits.columns]
    for plane in range(3):
        rows = plane_rows(cells, plane)
        spans = {*_from_breaks(rows, continuity), *_from_mp2(rows, hits, mp2)}
        for cause, moved in (_rewiring(cells, rows, span) for span in sorted(spans)):
            joined, parted = (side.sum() for side in continuity.change(moved))
            mends = joined >= max(2 * parted, parted + 0.4)
            if not mends and joined < parted - 0.2:
                continue
            # A plane's MP2 comes from the other two, so it rates this at a look-up's cost.
            own = np.flatnonzero(moved[hits.rows] != hits.rows)
            charge, now = hits.charge[own], mp2[moved[hits.rows[own]], hits.columns[own]]
            outside, left = charge @ ~matched[own], charge @ ~now
            if outside - left < (0.002 if mends else 0.03) * score.total.max():
                continue
            # A true cause puts most of what it moves in MP3; a lucky one moves noise too.
            if left > outside / (1.5 if mends else 4) or left > 0.3 * charge.sum():
                continue
            if len(np.unique(hits.rows[own[now & ~matched[own]]])) < _LEAST_ROWS:
                continue
            undone = replace(hits, rows=moved[hits.rows])
            gains = (after := matcher.score(undone)).matched - score.matched
            # Hits that merely land on other tracks' ghosts do nothing for the other planes.
            if gains.sum() > 0 if mends else gains.min() > 0.4 * gains.max() > 0:
                found.append((mends, gains.sum(), cause, undone, after))
    return max(found, key=lambda item: item[:2])[2:] if found else None


Span = tuple[int, int, int]
"""The first and the end of a cable in its plane, and how far on lies the cable that it is swapped
with; or 0 if it is reversed."""


def _rewiring(cells: CellMap, rows: Ints, span: Span) -> Rewiring:
    first, end, apart = span
    cable, other = rows[first:end], rows[first + apart : end + apart]
    moved, ids = np.arange(len(cells.planes)), cells.channel_ids
    cause = f"the {'UVW'[cells.planes[rows[0]]]} channels {ids[cable[0]]} to {ids[cable[-1]]}"
    if not apart:
        moved[cable] = cable[::-1]
        return f"{cause} are reversed", moved
    moved[cable], moved[other] = other, cable
    return f"{cause} are swapped with {ids[other[0]]} to {ids[other[-1]]}", moved


def _from_breaks(rows: Ints, continuity: Continuity) -> Iterator[Span]:
    """The cables whose ends are a plane's ends, or its sharpest breaks."""
    alike = np.pad(continuity.likeness(rows[:-1], rows[1:]), 1)
    # Beside a dead channel both links are weak, so that is no break.
    depth = np.minimum(alike[:-2], alike[2:]) - alike[1:-1]
    breaks = [int(link) + 1 for link in np.argsort(-depth)[:_BREAKS] if depth[link] > 0.15]
    cables = list(combinations(sorted({0, len(rows), *breaks}), 2))
    yield from ((first, end, 0) for first, end in cables if 2 < end - first < len(rows))
    for (first, end), (start, stop) in combinations(cables, 2):
        if end <= start and end - first == stop - start > 2:
            yield first, end, start - first


def _from_mp2(rows: Ints, hits: Hits, mp2: Bools) -> Iterator[Span]:
    """The reversal and the swap that would put most of a plane's stray hits in MP2."""
    count, place = len(rows), np.full(hits.shape[0], -1)
    place[rows] = np.arange(count)
    own = np.flatnonzero(place[hits.rows] >= 0)
    at, columns, charge = place[hits.rows[own]], hits.columns[own], hits.charge[own]
    lit = mp2[rows]
    stray_rows, stray_columns = hits.sample((place[hits.rows] >= 0) & ~mp2[hits.rows, hits.columns])
    if not len(stray_rows):
        return
    by_tick = np.ascontiguousarray(lit.T)

    def gains(to: Ints) -> Floats:
        """For each row, the charge that enters MP2 if its hits go to these places."""
        inside = (to >= 0) & (to < count)
        change = (inside & lit[to.clip(0, count - 1), columns]).astype(int) - lit[at, columns]
        return np.bincount(at, charge * change, count).astype(float)

    # A reversal takes row r to `mirror - r`. It reaches as far from its middle as pays.
    mirror = count - 1 + best_shift(stray_columns, count - 1 - place[stray_rows], by_tick)[0]
    gain, firsts = gains(mirror - at), np.arange((mirror - 1) // 2, max(mirror - count, -1), -1)
    if len(firsts):
        first = int(firsts[np.cumsum(gain[firsts] + gain[mirror - firsts]).argmax()])
        yield first, mirror - first + 1, 0
    if apart := abs(best_shift(stray_columns, place[stray_rows], by_tick)[0]):
        sums = np.cumsum(np.r_[0, gains(at + apart)[:-apart] + gains(at - apart)[apart:]])
        end = int((sums - np.minimum.accumulate(sums)).argmax())
        first = end - int(sums[max(end - apart, 0) : end + 1][::-1].argmin())
        if end - first > 2:
            yield first, end, apart
