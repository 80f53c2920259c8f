"""Efficiency and purity of pixels and of ROIs, by plane, threshold and track angle.

An ROI is a run of consecutive ticks on one channel. A true ROI is found if at least half of its
pixels are predicted, and a predicted ROI is right if at least half of its pixels are true, so
neither one stray pixel nor a whole lit channel scores.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from wirelap.geometry import CellMap
from wirelap.geometry.wires import Floats

FIGURES = ("pixel_efficiency", "pixel_purity", "roi_efficiency", "roi_purity")
ANGLE_EDGES = (0, 45, 70, 80, 85, 90)  # degrees; at 90 a track stays on one wire as it drifts in
THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-6, 6, 49)))  # even in the logit, with 0.5 among them
HALF = len(THRESHOLDS) // 2  # the index of 0.5, which is Wire-Cell's default
_REACH = (2, 8)  # channels and ticks within which a false pixel is laid to a track's account


class Scores:
    """Counts over events, from which efficiency and purity follow at every threshold."""

    def __init__(self, cells: CellMap) -> None:
        self._planes = cells.planes.astype(np.intp)
        self._groups = [torch.tensor(rows, dtype=torch.long) for rows in cells.groups]
        # (threshold, figure, passed or all, plane, angle bin); the last bin is for no angle
        self.counts = np.zeros((len(THRESHOLDS), len(FIGURES), 2, 3, len(ANGLE_EDGES)), np.int64)

    def add(
        self, probability: Tensor, signal: Tensor, live: Tensor, angle: Tensor | None = None
    ) -> None:
        """Count one event. All are `(C, T)`; `angle` is in degrees, and is read on signal only."""
        live = live.cpu()
        signal = signal.cpu() & live
        angles = (
            np.full(signal.shape, np.nan) if angle is None else self._spread(angle.cpu(), signal)
        )
        scores = probability.detach().float().cpu().where(live, 0.0).numpy().ravel()
        truth = signal.numpy().ravel()
        true, predicted = np.flatnonzero(truth), np.arange(len(scores))
        for counts, threshold in zip(self.counts, THRESHOLDS, strict=True):
            predicted = predicted[scores[predicted] > threshold]
            counts[0::2] += self._count(true, scores[true] > threshold, angles)
            counts[1::2] += self._count(predicted, truth[predicted], angles)

    def _spread(self, angle: Tensor, signal: Tensor) -> NDArray[np.float32]:
        """Give the pixels near a track its angle, and NaN to those near none."""
        angle = angle.float().where(signal, 0.0)
        near = torch.empty_like(angle)
        for rows in self._groups:
            sums = torch.stack([angle[rows], signal[rows].float()])
            sums = functional.pad(sums, (_REACH[1], _REACH[1], _REACH[0], _REACH[0]))
            for dim, reach in enumerate(_REACH, start=1):
                sums = sums.unfold(dim, 2 * reach + 1, 1).sum(-1)
            near[rows] = sums[0] / sums[1]
        return angle.where(signal, near).numpy()

    def _count(
        self, pixels: NDArray[np.intp], passed: NDArray[np.bool_], angles: NDArray[np.floating]
    ) -> NDArray[np.int64]:
        """(pixels or ROIs, passed or all, plane, angle bin), for ascending flat pixel indices."""
        rows, ticks = np.divmod(pixels, angles.shape[1])
        starts = (np.diff(pixels, prepend=-2) != 1) | (ticks == 0)
        roi = np.cumsum(starts) - 1
        angle = angles.ravel()[pixels]
        known = np.isfinite(angle)
        with np.errstate(invalid="ignore"):
            roi_angle = np.bincount(roi, np.where(known, angle, 0)) / np.bincount(roi, known)
        roi_passed = 2 * np.bincount(roi, passed) >= np.bincount(roi)
        return np.array(
            [self._tally(rows, angle, passed), self._tally(rows[starts], roi_angle, roi_passed)]
        )

    def _tally(
        self, rows: NDArray[np.intp], angle: NDArray[np.floating], passed: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        bins = len(ANGLE_EDGES)
        angle_bin = np.where(np.isnan(angle), bins - 1, np.digitize(angle, ANGLE_EDGES[1:-1]))
        keys = self._planes[rows] * bins + angle_bin
        tallies = [np.bincount(chosen, minlength=3 * bins) for chosen in (keys[passed], keys)]
        return np.reshape(tallies, (2, 3, bins))

    def _summed(self, planes: Sequence[int], angles: tuple[int, int] | None) -> NDArray[np.int64]:
        bins = slice(None) if angles is None else slice(*map(ANGLE_EDGES.index, angles))
        counts: NDArray[np.int64] = self.counts[:, :, :, list(planes), bins].sum((3, 4))
        return counts

    def true_rois(self, planes: Sequence[int], angles: tuple[int, int] | None = None) -> int:
        """How many true ROIs were counted. `angles` is a pair from `ANGLE_EDGES`."""
        return int(self._summed(planes, angles)[0, FIGURES.index("roi_efficiency"), 1])

    def curves(
        self, planes: Sequence[int], angles: tuple[int, int] | None = None
    ) -> dict[str, Floats]:
        """Each of `FIGURES` at each of `THRESHOLDS`; NaN where there was nothing to count."""
        counts = self._summed(planes, angles)
        with np.errstate(invalid="ignore"):
            return dict(zip(FIGURES, (counts[..., 0] / counts[..., 1]).T, strict=True))

    def efficiency_at(
        self,
        purity: float,
        planes: Sequence[int],
        angles: tuple[int, int] | None = None,
        local: bool = False,
    ) -> float:
        """ROI efficiency where the planes' ROI purity, over all angles, first reaches `purity`.

        With `local`, the purity is that of the ROIs predicted near tracks at those `angles`.
        The result is interpolated between thresholds, and NaN if that purity is never reached.
        """
        purities = self.curves(planes, angles if local else None)["roi_purity"]
        efficiencies = self.curves(planes, angles)["roi_efficiency"]
        reached = np.flatnonzero(purities >= purity)
        if not len(reached):
            return float("nan")
        around = slice(max(reached[0] - 1, 0), reached[0] + 1)
        return float(np.interp(purity, purities[around], efficiencies[around]))
