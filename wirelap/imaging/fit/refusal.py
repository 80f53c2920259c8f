"""Refusing frames that plainly contradict a map, such as those of another detector.

`project`, `image` and training call this before their work. Unlike `check`, it must cost little and
never blame right frames, so it looks at coarse slices of time, finds the noise level itself, and
passes whatever leaves a doubt.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np

from wirelap.data import Frame
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.wires import Bools, Floats, Ints
from wirelap.imaging.fit.score import FITS, SATURATED, Hits, Matcher, Score
from wirelap.projection import Projector

_GO_ON = "To go on all the same, give --no-check"
_MOST_EVENTS = 16
_SLICE = 4000.0  # ns, about the length of a pulse
_NOISE_SIGMAS = 5
_ENOUGH_SLICES = 40  # with charge, on each plane
_CONTRADICTS = 0.25  # the greatest excess; another detector's frames have about 0
_ENOUGH_ALONE = 5  # slices in which U, and V, alone has signal
_FITS = 0.75  # the excess at which no more events are looked at
_CHAIN = 6  # the adjacent rows that make a track
_TOGETHER = 0.7  # the least correlation of two planes' sums over time


def require_fit(
    cells: CellMap, frames: Frame | Iterable[Frame], projector: Projector | None = None
) -> None:
    """Raise an `InputError` if `(C, T)` frames, on the map's rows, plainly contradict the map.

    Frames that cannot tell pass. No more events are read than it takes to tell.
    """
    test, projector = FitTest(), projector or Projector(cells)
    for frame in islice([frames] if isinstance(frames, Frame) else frames, _MOST_EVENTS):
        test.add(cells, frame, projector)
        if test.done:
            return


def require_sparse(frame: Frame, threshold: float) -> None:
    """Refuse a threshold under which nearly all cells would be lit: one below or in the noise."""
    sample = frame.data[..., :: max(frame.data.shape[-1] // 64, 1)]
    if not sample.size:
        return
    above, negative = (sample > threshold).mean(), (sample < 0).mean()
    if above > 0.9 or (above > 0.3 and negative > 0.3):
        raise InputError(
            f"{above:.0%} of the values are above --threshold {threshold:g}, so nearly everything "
            f"counts as a hit; raise it above the noise. {_GO_ON}"
        )


class _Sums(NamedTuple):
    """`(3,)` sums over the slices of all events, one for each plane."""

    peaks: Floats  # all of them, with the noise
    slices: Floats  # the slices in which the plane has signal
    alone: Floats  # those in which no other plane has
    beyond_w: Floats  # its signal beyond twice what W, which loses no track, saw in that slice


@dataclass
class FitTest:
    """The evidence that the events so far give against one map.

    Attributes:
        done: whether they fit, or there have been enough of them.
    """

    done: bool = False
    _events: int = 0
    _score: Score | None = None
    _sums: _Sums = field(default_factory=lambda: _Sums(*np.zeros((4, 3))))

    def add(self, cells: CellMap, frame: Frame, projector: Projector) -> None:
        """Weigh one more event, and raise an `InputError` once the contradiction is plain."""
        self._events += 1
        self.done = self._events >= _MOST_EVENTS
        if not frame.data.size:
            return
        peaks, dead = _sliced(cells, frame)
        signal = _signal(peaks, cells.planes)
        if not signal.any():
            return
        score = Matcher(cells, projector).score(Hits.of(signal, (peaks > 0) | dead))
        self._score = score = score + self._score if self._score else score
        charge, everything = _by_plane(signal, cells.planes), _by_plane(peaks, cells.planes)
        alone = (charge > 0) & (_widened(charge > 0).sum(axis=0) == 1)
        beyond_w = (charge - 2 * everything[2]).clip(0)
        sums = np.stack([everything, charge > 0, alone & (beyond_w > 0), beyond_w]).sum(axis=2)
        self._sums = _Sums(*(sums + self._sums))
        if why := self._absent_plane(cells, frame) or self._contradiction(score):
            raise InputError(
                f"the frames do not fit the map: {why}. Is it of the same detector and anode? "
                f"`wirelap check` looks for the cause. {_GO_ON}"
            )
        enough = self._sums.slices.min() >= _ENOUGH_SLICES
        self.done |= bool(enough and score.excess.max(initial=0) > _FITS)

    def _absent_plane(self, cells: CellMap, frame: Frame) -> str | None:
        # A file may list only the channels that have a trace, and W alone sees steep tracks.
        if (self._sums.slices / [1, 1, 4]).max() >= _ENOUGH_SLICES:
            for plane in np.flatnonzero(self._sums.peaks < 0.01 * self._sums.peaks.max()):
                ids = cells.channel_ids[cells.planes == plane]
                lacking = np.isin(ids, frame.absent).sum()
                # Some events may lie wholly in the other half of a split anode, but not all.
                if 2 * lacking > len(ids) and (self.done or not _is_split(cells, int(plane))):
                    return (
                        f"they hold tracks, but next to nothing on {'UVW'[plane]}, and lack "
                        f"{lacking:,} of its {len(ids):,} channels ({ids.min()} to {ids.max()})"
                    )
        return None

    def _contradiction(self, score: Score) -> str | None:
        _, slices, alone, beyond_w = self._sums
        if len(score.excess) < 3 or score.in_mp3.max() > SATURATED:
            return None
        best, shared = score.excess.max(), score.shared.excess.max(initial=-1)
        # An induction plane may lose a track, but not see one that both other planes miss.
        if best < FITS and (alone[:2] >= np.maximum(_ENOUGH_ALONE, slices[:2] / 4)).all():
            return "its U and V channels have tracks at times when no other plane has any"
        # If U lost one track and V another, nothing crosses on the right map either. But then
        # the planes have little charge in common, and W has all of it.
        lost = score.overlap < 0.5 and (beyond_w <= 0.03 * score.total).all()
        unmatched = best < _CONTRADICTS and shared < FITS and not lost
        # Scattered rows light so many cells that only the shared tally's chance is high enough.
        scattered = score.overlap > 0.7 and len(score.shared.excess) == 3 and shared < 0.1
        if slices.min() >= _ENOUGH_SLICES and (unmatched or scattered):
            tally = score if unmatched else score.shared
            return (
                f"{tally.in_mp3.mean():.0%} of their charge lies where hits of all three planes "
                f"cross, and chance alone puts {tally.chance.mean():.0%} there"
            )
        return None


def _is_split(cells: CellMap, plane: int) -> bool:
    """Whether both other planes run on into another anode, whose tracks this one cannot see."""
    used = np.bincount(cells.cells_chans.ravel(), minlength=len(cells.planes)) > 0
    return all(used[cells.planes == other].mean() < 0.9 for other in {0, 1, 2} - {plane})


def _by_plane(values: Floats, planes: Ints) -> Floats:
    """`(3, slices)`, the sum over each plane's rows."""
    return np.stack([values[planes == plane].sum(axis=0, dtype=float) for plane in range(3)])


def _sliced(cells: CellMap, frame: Frame) -> tuple[Floats, Bools]:
    """`(C, slices)`: each slice's peak where that stands out of the noise, and what is dead."""
    ticks = frame.data.shape[1]
    length = int(np.clip(round(_SLICE / frame.tick), 1, ticks))
    sample = np.sort(np.nan_to_num(frame.data[:, :: max(ticks // 32, 1)]), axis=1)
    baseline = sample[:, sample.shape[1] // 2, None]
    slices = frame.data[:, : ticks - ticks % length].reshape(len(sample), -1, length)
    listed = ~np.isin(cells.channel_ids, frame.absent)
    with np.errstate(invalid="ignore", over="ignore"):
        peaks = reduce(np.maximum, slices.transpose(2, 0, 1)) - baseline
        sizes = np.abs(sample - baseline)
        # Signals are sparse, so the median size of a plane's samples is 0.6745 of its noise.
        planes = (sizes[listed & (cells.planes == k)] for k in range(3))
        noise = np.array([np.median(own) / 0.6745 if own.size else 0 for own in planes])
    dead = frame.dead[:, ::length][:, : peaks.shape[1]] | cells.dead[:, None]
    hit = (peaks > _NOISE_SIGMAS * noise[cells.planes, None]) & np.isfinite(peaks) & ~dead
    return np.where(hit, peaks, 0), dead


def _signal(peaks: Floats, planes: Ints) -> Floats:
    """The peaks that are surely no noise, whatever the map. Noise would fit no map at all.

    They are those of tracks. If the planes' sums rise and fall together, they are all.
    """
    sums = _by_plane(peaks, planes)
    sums = sums[:, sums.all(axis=0)]
    varied = sums.shape[1] >= _ENOUGH_SLICES and np.ptp(sums, axis=1).all()
    if varied and np.corrcoef(sums).min() >= _TOGETHER:
        return peaks
    signal = np.zeros_like(peaks)
    for plane in range(3):
        own = peaks[planes == plane]
        track, chance = (_chained(own > 0, step) for step in (1, len(own) // 6))
        if track.sum() > 5 * chance.sum():
            signal[planes == plane] = own * track
    return signal


def _chained(hits: Bools, step: int) -> Bools:
    """The hits that end a chain over `_CHAIN` rows `step` apart, each near the last in time."""
    ends = hits
    for _ in range(_CHAIN - 1):
        ends = hits & np.roll(_widened(ends), step, axis=0)
    return ends


def _widened(hits: Bools) -> Bools:
    """With the slices before and after each."""
    padded = np.pad(hits, [(0, 0), (1, 1)])
    return padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
