"""`check`: score every event against a map, diagnose the worst, and give a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from wirelap.data import Frame
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats
from wirelap.imaging.fit.mistakes import CLEAN, Mistake, diagnose
from wirelap.imaging.fit.score import Hits, Matcher, Score, find_hits
from wirelap.projection import Projector

_LEAST_OVERLAP = 0.2  # below it, what the planes share may be mostly noise
_LEAST_FACE_HITS = 50  # on each plane
_LEAST_FACE_SHARE = 0.1  # of the charge that a plane would have there if all faces had the same


def check(
    cells: CellMap,
    frames: Frame | Iterable[Frame],
    threshold: float = 0.0,
    dead_as_hit: bool = False,
    device: torch.device | str = "cpu",
) -> "Verdict":
    """Test whether a map fits some frames, and if not, look for the cause.

    Args:
        frames: a `Frame` of one tag, or several. Rows are matched to the map's by channel ID.
        threshold: a hit is a value above this.
        dead_as_hit: count the map's and the frames' dead channels as hit.

    Raises:
        InputError: if the frames cannot tell, since they are empty, or mostly noise.
    """
    if not isinstance(cells, CellMap):
        raise InputError(f"cells must be a CellMap, not {type(cells).__name__}")
    matcher, evidence = (
        Matcher(cells, Projector(cells).to(device)),
        Evidence(threshold, dead_as_hit),
    )
    for frame in frames if isinstance(frames, Iterable) else [frames]:
        if not isinstance(frame, Frame) or frame.data.ndim != 2:
            raise InputError(
                f"frames must be Frames of one tag, as read_frames(path) gives, not {frame!r:.80}"
            )
        evidence.add(matcher, frame.on_rows(cells.channel_ids))
    return evidence.verdict(matcher)


class CannotTellError(InputError):
    """The frames say nothing for or against the map."""


def _by_plane(fractions: Floats) -> dict[str, float]:
    return dict(zip("UVW", fractions.tolist(), strict=True))


def _row(label: str, fractions: Floats) -> str:
    return f"{label:<16}" + "".join(f"{value:>8.1%}" for value in fractions)


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `check` found. It is true if the map fits, and `print` gives the whole report.

    Attributes:
        events, hits: how many there were.
        score: the charge of all events, and how much of it lies in MP3.
        worst: the ident of the event with the most charge outside MP3.
        mistakes: those that explain that event, the likeliest first. Each has a `cause`.
        untested: the (anode, face) idents of the faces that held too little charge to test.
    """

    events: int
    hits: int
    score: Score
    worst: int
    mistakes: list[Mistake]
    untested: list[tuple[int, int]]

    @property
    def fits(self) -> bool:
        return self.score.fits and not self.mistakes

    @property
    def charge_in_mp3(self) -> dict[str, float]:
        """The share of the charge of U, V and W that lies in MP3."""
        return _by_plane(self.score.in_mp3)

    @property
    def chance(self) -> dict[str, float]:
        """The share that would lie there by chance."""
        return _by_plane(self.score.chance)

    def __bool__(self) -> bool:
        return self.fits

    def __repr__(self) -> str:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in self.charge_in_mp3.items())
        cause = f"; {self.mistakes[0].cause}" if self.mistakes else ""
        return f"Verdict({'fits' if self.fits else 'does not fit'}{cause}; in MP3: {shares})"

    def as_dict(self) -> dict[str, Any]:
        """What `wirelap check --json` prints."""
        mistakes = [
            {"cause": m.cause, "event": self.worst, "charge_in_mp3": _by_plane(m.score.in_mp3)}
            for m in self.mistakes
        ]
        return {
            "fits": self.fits,
            "events": self.events,
            "hits": self.hits,
            "charge_in_mp3": self.charge_in_mp3,
            "chance": self.chance,
            "mistakes": mistakes,
            "untested_faces": [{"anode": anode, "face": face} for anode, face in self.untested],
        }

    def __str__(self) -> str:
        lines = [
            f"{self.hits:,} hits in {self.events:,} event{'s' * (self.events != 1)}",
            f"{'':<16}{'U':>8}{'V':>8}{'W':>8}",
            _row("charge in MP3", self.score.in_mp3),
            _row("by chance", self.score.chance),
            f"The map {'fits' if self.fits else 'does not fit'} these frames.",
        ]
        for index, mistake in enumerate(self.mistakes):
            lines.append(
                f"{'Or' if index else 'Likely cause'}: {mistake.cause}. "
                f"With that undone, event {self.worst} has"
            )
            lines.append(_row("charge in MP3", mistake.score.in_mp3))
        if empty := [name for name, total in _by_plane(self.score.total).items() if not total]:
            lines.append(f"They have no charge on {' or '.join(empty)}, and MP3 takes all three.")
        elif not self.fits and not self.mistakes:
            lines.append(
                "No reversed rows, swapped planes, faces or cables, or offset explains it. Is the "
                "map of the same detector, wires version and anode? If the frames hold noise, "
                "raise --threshold."
            )
        elif self.fits and self.score.excess.min(initial=1) < CLEAN:
            lines.append(
                "Charge outside MP3 may be noise (--threshold), may lie across dead channels "
                "(--dead-as-hit), or may come from an anode that is not in the map."
            )
        if self.untested:
            faces = "; ".join(f"anode {anode}, face {face}" for anode, face in self.untested)
            lines.append(f"Not tested, for too little charge: {faces}.")
        return "\n".join(lines)


@dataclass
class Evidence:
    """What the events so far say about one map. It holds neither the map nor the frames."""

    threshold: float
    dead_as_hit: bool
    _scores: list[Score] = field(default_factory=list)
    _worst: tuple[int, Hits, Score] | None = None
    _lit: int = 0
    _by_row: Any = 0  # (2, C): the number of hits that hold charge, and their charge

    def add(self, matcher: Matcher, frame: Frame) -> None:
        """Score one more event, on the map's rows."""
        hits = Hits.of(
            frame.data, find_hits(matcher.cells, frame, self.threshold, self.dead_as_hit)
        )
        self._scores.append(score := matcher.score(hits))
        self._lit += len(hits.rows)
        weights = (hits.charge > 0, hits.charge)
        sums = [np.bincount(hits.rows, weight, hits.shape[0]) for weight in weights]
        self._by_row += np.array(sums, float)
        if self._worst is None or score.unmatched > self._worst[2].unmatched:
            self._worst = frame.ident, hits, score

    def verdict(self, matcher: Matcher) -> Verdict:
        if self._worst is None or not any(score.total.any() for score in self._scores):
            raise CannotTellError(
                f"no charge on the map's channels is above --threshold {self.threshold:g}, "
                "so there is nothing to check"
            )
        total = sum(self._scores[1:], self._scores[0])
        for tally in (total, total.shared):
            if not len(tally.excess):
                raise CannotTellError(
                    f"chance alone puts {tally.chance.min():.0%} of the charge in MP3, so these "
                    "frames cannot test a map; raise --threshold above the noise, or add ticks"
                )
        ident, hits, score = self._worst
        mistakes = diagnose(matcher, hits, score)
        if not (total.fits or mistakes) and total.total.all() and total.overlap < _LEAST_OVERLAP:
            raise CannotTellError(
                f"the three planes see only {total.overlap:.0%} of the charge at the same ticks, "
                "so these frames cannot test a map; give more events, or another --tag"
            )
        untested = self._untested(matcher.cells)
        return Verdict(len(self._scores), self._lit, total, ident, mistakes, untested)

    def _untested(self, cells: CellMap) -> list[tuple[int, int]]:
        """The faces on which some plane saw next to nothing."""
        untested = []
        for index, face in enumerate(cells.faces):
            rows = [np.unique(cells.wire_rows(index, plane)) for plane in range(3)]
            hits, charge = np.transpose([self._by_row[:, own].sum(axis=1) for own in rows])
            even = np.bincount(cells.planes, self._by_row[1], 3) / len(cells.faces)
            if hits.min() < _LEAST_FACE_HITS or (charge < _LEAST_FACE_SHARE * even).any():
                untested.append(face)
        return untested
