"""A plane's wires, sorted along the pitch, and the strip that each owns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.wires import Floats, Ints

COLLINEAR = 0.05  # mm along the pitch
_ALONG_AXIS = 1e-4  # radians: a smaller tilt from an axis is rounding in the source


@dataclass(frozen=True, eq=False, repr=False)
class Strips:
    """One plane with S strips and n >= S wires. Points are (..., 2), on the face's two axes.

    A strip holds several wires where collinear parts lie on different channels.
    """

    direction: Floats  # (2,) unit vector along the pitch
    positions: Floats  # (S,) pitch coordinate of each strip's wires, ascending
    edges: Floats  # (S + 1,) pitch coordinate of the strips' boundaries
    strip: Ints  # (n,) the strip of each wire, ascending
    reach: Floats  # (n, 2) the part of its strip that a wire owns, measured along `along`
    ends: Floats  # (n, 2, 2)
    channels: Ints  # (n,) IDs

    def __repr__(self) -> str:
        angle = round(self.angle, 4) + 0
        return f"Strips(wires={len(self.strip):,}, pitch={self.pitch:.6g}, angle={angle:g})"

    @property
    def along(self) -> Floats:
        """(2,) unit vector along the wires."""
        return _turned(self.direction)

    @cached_property
    def pitch(self) -> float:
        """The median distance between neighbouring strips, in mm."""
        return float(np.median(np.diff(self.positions)))

    @property
    def angle(self) -> float:
        """Degrees from the face's first axis (y, for a drift along x) towards its second (z)."""
        return float(np.degrees(np.arctan2(-self.direction[0], self.direction[1]))) + 0.0

    @property
    def split(self) -> bool:
        """Whether any strip holds more than one wire."""
        return len(self.strip) > len(self.positions)

    @cached_property
    def box(self) -> Floats:
        """(2, 2): the lowest and the highest corner of the plane's bounding box."""
        box = np.stack([self.ends.min(axis=(0, 1)), self.ends.max(axis=(0, 1))])
        if np.abs(self.direction).min() < _ALONG_AXIS:
            across = np.abs(self.direction).argmax()
            box[:, across] += self.edges[[0, -1]] - self.positions[[0, -1]]
        return box

    def strips_between(self, low: Floats, high: Floats) -> tuple[Ints, Ints]:
        """The range (first, stop) of strips that meet each interval of the pitch coordinate."""
        return self.edges[1:].searchsorted(low, "right"), self.edges[:-1].searchsorted(high)

    def wire_in(self, strip: Ints, distance: Floats) -> Ints:
        """The wire of each strip that owns a distance along the wires."""
        if not self.split:
            return strip
        low, span, starts = self._starts
        wire: Ints = starts.searchsorted(strip + np.clip((distance - low) / span, 0, 0.5), "right")
        return wire - 1

    def wires_at(self, points: Floats) -> Ints:
        """(P,) the wire whose strip holds each of (P, 2) points, or -1."""
        strip = self.edges.searchsorted(points @ self.direction, "right") - 1
        inside = (strip >= 0) & (strip < len(self.positions))
        return np.where(inside, self.wire_in(strip, points @ self.along), -1)

    @cached_property
    def _starts(self) -> tuple[float, float, Floats]:
        """Where each wire starts, as its strip plus a fraction: one sorted key for both."""
        distances = self.ends @ self.along
        low, span = float(distances.min()) - 1, 2 * (float(np.ptp(distances)) + 2)
        return low, span, np.maximum((self.reach[:, 0] - low) / span, 0) + self.strip.astype(float)


def find_strips(ends: Floats, channels: Ints) -> Strips:
    """Sort (n, 2, 2) wires along their pitch, and join collinear parts of one channel."""
    direction = _pitch_direction(ends)
    across, distance = ends @ direction, ends @ _turned(direction)
    middle = across.mean(axis=1)
    order = middle.argsort()
    strip = np.empty_like(order)
    strip[order] = np.cumsum(np.diff(middle[order], prepend=middle[order[0]]) > COLLINEAR)
    if strip.max() == 0:
        raise InputError(f"all its {len(ends)} wires coincide, so it has no pitch")
    positions = np.bincount(strip, middle) / np.bincount(strip)
    gaps = np.diff(positions)
    skew = np.abs(across[:, 1] - across[:, 0])
    if skew.max() > np.median(gaps) / 2:
        raise InputError(
            f"the wire of channel {channels[skew.argmax()]} is not parallel to the rest"
        )
    edges = np.r_[
        positions[0] - gaps[0] / 2, positions[:-1] + gaps / 2, positions[-1] + gaps[-1] / 2
    ]

    distance.sort(axis=1)
    order = np.lexsort((channels, distance.sum(axis=1), strip))
    strip, channels, distance = strip[order], channels[order], distance[order]
    first = np.flatnonzero(np.r_[True, (np.diff(strip) != 0) | (np.diff(channels) != 0)])
    strip, channels = strip[first], channels[first]
    low = np.minimum.reduceat(distance[:, 0], first)
    high = np.maximum.reduceat(distance[:, 1], first)
    # Keep the true ends, not their projections: a plane's box must not move by rounding.
    flipped = (ends[:, 1] - ends[:, 0]) @ _turned(direction) < 0
    ends = np.where(flipped[:, None, None], ends[:, ::-1], ends)[order]
    wire = np.repeat(np.arange(len(first)), np.diff(first, append=len(order)))
    lowest = np.lexsort((distance[:, 0], wire))[first]
    highest = np.lexsort((-distance[:, 1], wire))[first]
    ends = np.stack([ends[lowest, 0], ends[highest, 1]], axis=1)
    reach = _reach(strip, channels, low, high)
    return Strips(direction, positions, edges, strip, reach, ends, channels)


def _turned(direction: Floats) -> Floats:
    return np.array([direction[1], -direction[0]])


def _pitch_direction(ends: Floats) -> Floats:
    """Towards the second axis, or along the first if wires lie along the second."""
    spans = ends[:, 1] - ends[:, 0]
    if not spans.any():
        raise InputError("its wires have no length")
    # This weights each wire by its length squared: short ones have imprecise angles.
    direction: Floats = np.linalg.eigh(spans.T @ spans).eigenvectors[:, 0]
    lead = direction[1] if abs(direction[1]) > _ALONG_AXIS else direction[0]
    return direction if lead > 0 else -direction


def _reach(strip: Ints, channels: Ints, low: Floats, high: Floats) -> Floats:
    """Cut each strip midway between the facing ends of its wires."""
    reach = np.tile([-np.inf, np.inf], (len(strip), 1))
    cut = np.flatnonzero(np.diff(strip) == 0)
    length = high - low
    doubled = cut[high[cut] - low[cut + 1] > np.minimum(length[cut], length[cut + 1]) / 2]
    if len(doubled):
        a, b = channels[doubled[0] : doubled[0] + 2]
        raise InputError(f"the wires of channels {a} and {b} coincide")
    reach[cut, 1] = reach[cut + 1, 0] = (high[cut] + low[cut + 1]) / 2
    return reach
