"""Pictures of how well a network finds signal."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from wirelap.app.terminal import printable
from wirelap.data.datasets.samples import Sample
from wirelap.geometry import CellMap
from wirelap.models.metrics import ANGLE_EDGES, FIGURES, HALF, Scores

_OUTCOMES = {"": "white", "false": "#e69f00", "missed": "#d00000", "found": "#0072b2"}
_DEAD = "0.85"


def _label(figure: str) -> str:
    return figure.replace("_", " ").replace("roi", "ROI")


def curves_figure(scores: Scores) -> Figure:
    """Efficiency against purity as the threshold varies, for pixels and for ROIs."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (y, x) in zip(figure.subplots(1, 2), (FIGURES[:2], FIGURES[2:]), strict=True):
        for plane, name in enumerate("UVW"):
            curves = scores.curves([plane])
            axes.plot(curves[x], curves[y], "o-", markevery=[HALF], label=name)
        axes.set(xlabel=_label(x), ylabel=_label(y), xlim=(0, 1.02), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        axes.legend(title="dot: threshold 0.5", loc="lower left")
    return figure


def angles_figure(scores: Scores) -> Figure:
    """Each figure at a threshold of 0.5, against the track's angle in that plane."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    bins = list(pairwise(ANGLE_EDGES))
    labels = [f"{low}-{high}" for low, high in bins]
    for axes, name in zip(figure.subplots(2, 2, sharex=True).flat, FIGURES, strict=True):
        for plane, letter in enumerate("UVW"):
            values = [scores.curves([plane], edges)[name][HALF] for edges in bins]
            axes.plot(labels, values, "o-", label=letter)
        axes.set(ylabel=_label(name), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.supxlabel("angle from the pitch direction towards the drift, in degrees")
    return figure


def event_figure(
    sample: Sample, probability: NDArray[np.float32], cells: CellMap, tags: Sequence[str]
) -> Figure:
    """For each plane: the first input, the probability, and what was found, missed or false."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    outcome = np.where(sample.live[0], 2 * sample.signal[0] + (probability > 0.5), 4)
    limit = max(float(np.quantile(np.abs(sample.frame[0]), 0.995)), 1e-6)
    colors = ListedColormap([*_OUTCOMES.values(), _DEAD])
    columns = [
        (f"{printable(tags[0])}, scaled", sample.frame[0], "RdBu_r", -limit, limit),
        ("probability", probability, "Greys", 0, 1),
        ("against the truth", outcome, colors, -0.5, 4.5),
    ]
    for plane, panels in enumerate(figure.subplots(3, 3, sharex=True, sharey="row")):
        rows = np.concatenate([rows for rows in cells.groups if cells.planes[rows[0]] == plane])
        panels[0].set_ylabel(f"{'UVW'[plane]} channels, in wire order")
        for axes, (title, image, cmap, low, high) in zip(panels, columns, strict=True):
            axes.imshow(
                image[rows],
                cmap,
                vmin=low,
                vmax=high,
                aspect="auto",
                origin="lower",
                interpolation_stage="rgba",
            )
            axes.set_title("" if plane else title, parse_math=False)
    keys = [Patch(color=c, label=name) for name, c in {**_OUTCOMES, "dead": _DEAD}.items() if name]
    figure.legend(handles=keys, loc="outside right upper")
    figure.suptitle(printable(sample.name.rpartition("/")[2]), parse_math=False)
    figure.supxlabel("rebinned ticks")
    return figure
