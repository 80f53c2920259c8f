"""The picture of a frame."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from wirelap.app.plots.notebook import NotebookFigure
from wirelap.app.terminal import printable
from wirelap.data import Frame
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry import CellMap

Array = NDArray[Any]
_PIXELS = 600  # along the longest side of a view


def save(figure: Figure, path: Path, dpi: int = 100) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=dpi)


def plot_frame(frame: Frame, cells: CellMap | None = None) -> Figure:
    """Draw a frame's channels against its ticks, with the dead ones in grey.

    Each tag gets a row of panels, and with `cells` each plane a column. A notebook shows the
    figure; `savefig` writes it.
    """
    if not isinstance(frame, Frame) or not isinstance(cells, CellMap | None):
        given = f"{type(frame).__name__} and {type(cells).__name__}"
        raise InputError(f"plot_frame takes a Frame, and perhaps its CellMap, not {given}")
    panels = {"": np.arange(len(frame.channel_ids))}
    if cells is not None:
        frame = frame.on_rows(cells.channel_ids)
        panels = {f"{name} ": np.flatnonzero(cells.planes == k) for k, name in enumerate("UVW")}
    if not frame.data.size:
        raise InputError(f"there is nothing to draw in {frame!r}")
    layers = frame.data.reshape(-1, *frame.dead.shape)
    figure = NotebookFigure(figsize=(12, 1 + 4 * len(layers)), layout="constrained")
    figure.suptitle(f"Event {frame.ident}")
    grid = figure.subplots(len(layers), len(panels), sharey=True, squeeze=False)
    ticks = (frame.first_tick - 0.5, frame.first_tick + layers.shape[2] - 0.5)
    for row, tag, layer in zip(grid, frame.tags, layers, strict=False):
        pictures = [_shrunk(layer[rows], frame.dead[rows]) for rows in panels.values()]
        values = np.concatenate([picture[picture != 0].compressed() for picture in pictures])
        top = np.percentile(np.abs(values), 99) if len(values) else 1
        signed = values.min(initial=0) < -0.1 * top
        colours = colormaps["RdBu_r" if signed else "magma_r"].with_extremes(bad="0.8")
        for axes, (name, rows), picture in zip(row, panels.items(), pictures, strict=True):
            drawn = axes.imshow(
                picture.T,
                colours,
                Normalize(-top * signed, top),
                aspect="auto",
                origin="lower",
                extent=(-0.5, len(rows) - 0.5, *ticks),
            )
            # IDs may have gaps, so the axis counts rows and is labelled with their IDs.
            marks = np.unique(np.linspace(0, len(rows), 4, endpoint=False).astype(int))
            axes.set_xticks(marks, frame.channel_ids[rows[marks]])
            axes.set_xlabel(f"{name}channel")
        row[0].set_ylabel("tick")
        figure.colorbar(drawn, ax=row).set_label(printable(tag), parse_math=False)
    return figure


def _shrunk(values: Array, dead: Array) -> np.ma.MaskedArray[Any, Any]:
    """`(C, T)` with each block's largest value, of either sign. A mean would fade thin tracks."""
    high = low = np.nan_to_num(values, posinf=0, neginf=0)
    for axis, length in enumerate(values.shape):
        starts = np.arange(0, length, -(-length // _PIXELS))
        high, low = np.maximum.reduceat(high, starts, axis), np.minimum.reduceat(low, starts, axis)
        dead = np.logical_or.reduceat(dead, starts, axis)
    largest = np.where(high >= -low, high, low)
    return np.ma.MaskedArray(largest, dead & (largest == 0))
