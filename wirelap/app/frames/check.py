"""`wirelap check`: score every event, diagnose the worst, and word the result."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from wirelap.app.devices import choose_device
from wirelap.app.frames.events import Event, FrameInput
from wirelap.app.progress import counted
from wirelap.errors import InputError
from wirelap.geometry.wires import Floats
from wirelap.imaging.fit import Hits, Matcher, Score
from wirelap.imaging.mistakes import CLEAN, Mistake, diagnose

_LEAST_OVERLAP = 0.2  # below it, what the planes share may be mostly noise


def _by_plane(fractions: Floats) -> dict[str, float]:
    return dict(zip("UVW", fractions.tolist(), strict=True))


def _row(label: str, fractions: Floats) -> str:
    return f"{label:<16}" + "".join(f"{value:>8.1%}" for value in fractions)


@dataclass(frozen=True)
class CheckResult:
    """`mistakes` are those of the event `worst`, which has the most charge outside MP3."""

    events: int
    hits: int
    score: Score
    worst: int
    mistakes: list[Mistake]

    @property
    def fits(self) -> bool:
        return self.score.fits and not self.mistakes

    def as_json(self) -> str:
        mistakes = [
            {"cause": m.cause, "event": self.worst, "charge_in_mp3": _by_plane(m.score.in_mp3)}
            for m in self.mistakes
        ]
        result = {
            "fits": self.fits,
            "events": self.events,
            "hits": self.hits,
            "charge_in_mp3": _by_plane(self.score.in_mp3),
            "chance": _by_plane(self.score.chance),
            "mistakes": mistakes,
        }
        return json.dumps(result, indent=2)

    def as_text(self) -> str:
        lines = [
            f"{self.hits:,} hits in {counted(self.events, 'event')}",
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
                "No reversed plane, swapped planes or faces, or offset explains it. Is the "
                "map of the same detector, wires version and anode? If the frames hold noise, "
                "raise --threshold."
            )
        elif self.fits and self.score.excess.min() < CLEAN:
            lines.append(
                "Charge outside MP3 may be noise (--threshold), may lie across dead channels "
                "(--dead-as-hit), or may come from an anode that is not in the map."
            )
        return "\n".join(lines)


def check_frames(source: FrameInput, events: Iterable[Event], device: str) -> CheckResult:
    matcher = Matcher(source.cells, choose_device(device))
    scores: list[Score] = []
    lit = 0
    worst: tuple[int, Hits, Score] | None = None
    for frame, above in events:
        hits = Hits.of(frame.data, above)
        score = matcher.score(hits)
        scores.append(score)
        lit += len(hits.rows)
        if worst is None or score.unmatched > worst[2].unmatched:
            worst = frame.ident, hits, score
    if worst is None or not any(score.total.any() for score in scores):
        raise InputError(
            f"{source.path}: no charge on the map's channels is above --threshold "
            f"{source.threshold:g}, so there is nothing to check"
        )
    total = sum(scores[1:], scores[0])
    for tally in (total, total.shared):
        if not len(tally.excess):
            raise InputError(
                f"{source.path}: chance alone puts {tally.chance.min():.0%} of the charge in MP3, "
                "so these frames cannot test a map; raise --threshold above the noise, or give "
                "more ticks"
            )
    mistakes = diagnose(matcher, *worst[1:])
    if not (total.fits or mistakes) and total.total.all() and total.overlap < _LEAST_OVERLAP:
        raise InputError(
            f"{source.path}: the three planes see only {total.overlap:.0%} of the charge at the "
            "same ticks, so these frames cannot test a map; give more events, or another --tag"
        )
    return CheckResult(len(scores), lit, total, worst[0], mistakes)
