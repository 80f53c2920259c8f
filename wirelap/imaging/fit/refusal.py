"""Refusing frames that plainly contradict a map, such as those of another detector.

`project`, `image` and training call this before their work. Unlike `check`, it must cost little and
never blame right frames, so it looks at coarse slices of time, finds the noise level itself, and
passes whatever leaves a doubt.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from wirelap.data import Frame
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats
from wirelap.imaging.fit.score import FITS, Hits, Matcher, Score
from wirelap.projection import Projector

_GO_ON = "To go on all the same, give --no-check"
_MOST_EVENTS = 8
_SLICE = 4000.0  # ns, about the length of a pulse
_NOISE_SIGMAS = 5
_ENOUGH_SLICES = 40  # with charge, on each plane
_CONTRADICTS = 0.25  # the greatest excess; another detector's frames have about 0
_CONTINUOUS = 0.6  # the least excess of neighbouring hits that tells tracks from noise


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


@dataclass
class FitTest:
    """The evidence that the events so far give against one map.

    Attributes:
        done: whether they fit, or there have been enough of them.
    """

    done: bool = False
    _events: int = 0
    _score: Score | None = None
    _slices: Floats = field(default_factory=lambda: np.zeros(3))
    _continuous: Floats = field(default_factory=lambda: np.zeros(3))

    def add(self, cells: CellMap, frame: Frame, projector: Projector) -> None:
        """Weigh one more event, and raise an `InputError` once the contradiction is plain."""
        self._events += 1
        self.done = self._events >= _MOST_EVENTS
        charge, dead = _sliced(cells, frame)
        if not charge.any():
            return
        score = Matcher(cells, projector).score(Hits.of(charge, (charge > 0) | dead))
        self._score = score = score + self._score if self._score else score
        for plane in range(3):
            own = charge[cells.planes == plane]
            self._slices[plane] += own.any(axis=0).sum()
            self._continuous[plane] += _continuous_charge(own)
        tracks = (self._slices >= _ENOUGH_SLICES) & (self._continuous >= _CONTINUOUS * score.total)
        for plane, name in enumerate("UVW"):
            ids = cells.channel_ids[cells.planes == plane]
            if tracks.any() and not score.total[plane] and np.isin(ids, frame.absent).all():
                raise _refusal(
                    f"they hold tracks, but none of its {name} channels, {ids.min()} to {ids.max()}"
                )
        if not tracks.all():
            return
        best = max(score.excess.max(initial=-1), score.shared.excess.max(initial=-1))
        self.done |= best >= FITS
        if len(score.excess) and best < _CONTRADICTS:
            raise _refusal(
                f"only {score.in_mp3.mean():.0%} of their charge lies where hits of all three "
                f"planes cross, and chance alone puts {score.chance.mean():.0%} there"
            )


def _refusal(why: str) -> InputError:
    return InputError(
        f"the frames do not fit the map: {why}. Is it of the same detector and anode? "
        f"`wirelap check` looks for the cause. {_GO_ON}"
    )


def _sliced(cells: CellMap, frame: Frame) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """`(C, slices)`: each slice's peak where that stands out of the noise, and what is dead."""
    starts = np.arange(0, frame.data.shape[1], max(round(_SLICE / frame.tick), 1))
    if not len(starts):
        return frame.data, frame.dead
    sample = np.nan_to_num(frame.data[:, :: max(frame.data.shape[1] // 64, 1)])
    baseline = np.median(sample, axis=1, keepdims=True)
    peaks = np.maximum.reduceat(frame.data, starts, axis=1) - baseline
    for plane in range(3):
        own = cells.planes == plane
        # Signals are sparse, so the median size of a plane's samples is 0.6745 of its noise.
        noise = np.median(np.abs(sample[own] - baseline[own])) / 0.6745
        peaks[own] = np.where(peaks[own] > _NOISE_SIGMAS * noise, peaks[own], 0)
    dead = frame.dead[:, starts] | cells.dead[:, None]
    return np.where(dead | np.isinf(peaks), np.float32(0), peaks), dead


def _continuous_charge(charge: NDArray[np.float32]) -> float:
    """How much more of a plane's charge has a hit on the next row than on one far away."""
    near = np.pad(charge > 0, [(0, 0), (1, 1)])
    near = near[:, :-2] | near[:, 1:-1] | near[:, 2:]
    rows, columns = np.nonzero(charge)
    beside, far = (
        charge[rows, columns] @ (near[(rows + by) % len(near), columns] | near[rows - by, columns])
        for by in (1, len(near) // 3)
    )
    total = charge.sum()
    return float(total * (beside - far) / max(total - far, 0.1 * total)) if total else 0.0
