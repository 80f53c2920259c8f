"""Makes the tag `gauss` from deconvolved waveforms, much as Wire-Cell's signal processing does.

An induction plane cannot measure slow changes, so its deconvolved waveform wanders. Wire-Cell keeps
only the regions of interest that stand out of a filtered copy, and subtracts from each the straight
line between its ends. This loses tracks along the drift, and the floor of a shower.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Waves = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]


def _grown(seeds: Mask, within: Mask, margin: int) -> Mask:
    """The runs of `within` along each row that hold a seed, and `margin` ticks at each end."""
    run = np.cumsum(~np.pad(within, ((0, 0), (1, 0)))).reshape(len(within), -1)[:, 1:]
    seeded = np.zeros(run.max() + 1, bool)
    seeded[run[seeds & within]] = True
    regions: Mask = seeded[run] & within
    for _ in range(margin):
        regions[:, 1:] |= regions[:, :-1].copy()
        regions[:, :-1] |= regions[:, 1:].copy()
    return regions


def keep_pulses(waves: Waves, seeds: Mask, within: Mask, margin: int, split: bool) -> Waves:
    """`(rows, ticks)` waves, above the line between the ends of each region, and zero elsewhere.

    With `split`, a region also ends at each of its valleys.
    """
    regions = _grown(seeds, within, margin)
    regions[:, [0, -1]] = False
    if split:
        falls = np.diff(waves) < 0
        regions[:, 1:-1] &= ~(falls[:, :-1] & ~falls[:, 1:])
    inside, ends, flat = np.flatnonzero(regions), np.flatnonzero(~regions), waves.ravel()
    pulses = np.zeros_like(flat)
    pulses[inside] = np.maximum(flat[inside] - np.interp(inside, ends, flat[ends]), 0)
    return pulses.reshape(waves.shape)
