"""Pictures of frames and of the cells that they light."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from wirelap.app.plots.notebook import NotebookFigure
from wirelap.app.terminal import printable
from wirelap.data import Frame
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry import CellMap

Array = NDArray[Any]
_CHARGE: dict[str, Any] = {"cmap": "inferno_r", "interpolation": "nearest"}
_HITS: dict[str, Any] = {"cmap": ListedColormap(["#1b2a55"]), "interpolation": "nearest"}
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


def _brightest(axes: Axes, xy: Array, values: Array, box: Array, **style: Any) -> AxesImage:
    """Draw the greatest value in each pixel: a million markers would take many seconds.

    `xy` is `(n, 2)`, and `box` the `(2, 2)` lowest and highest corner.
    """
    size = box[1] - box[0]
    shape = np.ceil(size / size.max() * style.pop("pixels", _PIXELS)).astype(int)
    x, y = (
        ((xy[:, k] - box[0, k]) * (shape[k] / size[k])).astype(int).clip(0, shape[k] - 1)
        for k in range(2)
    )
    picture = np.full(shape.prod(), -np.inf, np.float32)
    np.maximum.at(picture, y * shape[0] + x, values.astype(np.float32))
    extent = (box[0, 0], box[1, 0], box[0, 1], box[1, 1])
    return axes.imshow(picture.reshape(shape[::-1]), origin="lower", extent=extent, **style)


def _charge_scale(charge: Array) -> LogNorm:
    known = charge[np.isfinite(charge) & (charge > 0)]
    top = np.percentile(known, 99.5) if len(known) else 1
    return LogNorm(top / 30, top, clip=True)


def points_figure(cells: CellMap, points: Array, charge: Array, title: str) -> Figure:
    """`(n, 3)` points from three sides, coloured by the least of their `(n, 3)` charges."""
    corners = np.zeros((len(cells.layout), 2, 3))
    for corner, face in zip(corners, cells.layout, strict=True):
        corner[:, face.axes], corner[:, face.axis] = face.region, face.depths[2]
    ends = [
        [function(column) for column in points.T] for function in (np.min, np.max) if len(points)
    ]
    everything = np.vstack([corners.reshape(-1, 3), *ends])
    box = np.stack([everything.min(axis=0), everything.max(axis=0)]) / 1000
    box += np.array([[-0.02], [0.02]]) * (box[1] - box[0]).max()
    size = box[1] - box[0]

    # A cell holds no more charge than its weakest wire saw, which dims most ambiguous cells.
    least = np.nan_to_num(charge.min(axis=1))
    scale = _charge_scale(least)
    least = least.clip(scale.vmin)
    views = ((0, 1), (2, 1), (0, 2))
    width, height = size[0] + size[2], size[1] + size[2]
    inches = 9 / max(width, height)
    figure = Figure(figsize=(width * inches + 2.5, height * inches + 1.5), layout="constrained")
    grid = figure.add_gridspec(2, 2, width_ratios=size[[0, 2]], height_ratios=size[[1, 2]])
    for place, view in zip((grid[0, 0], grid[0, 1], grid[1, 0]), map(list, views), strict=True):
        axes = figure.add_subplot(place)
        pixels = _PIXELS * size[view].max() / size.max()
        drawn = _brightest(
            axes, points[:, view] / 1000, least, box[:, view], norm=scale, pixels=pixels, **_CHARGE
        )
        for (a0, b0), (a1, b1) in corners[:, :, view] / 1000:
            axes.plot([a0, a1, a1, a0, a0], [b0, b0, b1, b1, b0], color="0.5", linewidth=0.7)
        axes.set(xlabel=f"{'xyz'[view[0]]} (m)", ylabel=f"{'xyz'[view[1]]} (m)")
    figure.colorbar(drawn, ax=figure.axes, shrink=0.5, label="least charge of the three channels")
    figure.suptitle(f"{printable(title)}\n{len(points):,} points", parse_math=False)
    return figure


def demo_figure(cells: CellMap, hits: Array, mp3: Array, cell: Array, tick: Array) -> Figure:
    """From the hits of a `(C, T)` frame to the lit (`cell`, `tick`) pairs, and back to MP3."""
    figure = Figure(figsize=(15, 6.6), layout="constrained")
    grid = figure.add_gridspec(1, 3, width_ratios=(1, 1.3, 1))
    left, middle, right = (figure.add_subfigure(grid[k]) for k in range(3))
    left.suptitle(f"Wires: {hits.sum():,} hits, with noise", fontsize="x-large")
    right.suptitle(f"Back on the wires: {mp3.sum():,} hits in MP3", fontsize="x-large")
    for part, lit in ((left, hits), (right, mp3)):
        for plane, axes in enumerate(part.subplots(3)):
            rows = np.flatnonzero(cells.planes == plane)
            row, column = np.nonzero(lit[rows])
            box = np.array([[rows[0], 0], [rows[-1] + 1, lit.shape[1]]])
            xy = np.stack([rows[row], column], axis=1)
            _brightest(axes, xy, np.ones(len(xy)), box, pixels=380, aspect="auto", **_HITS)
            axes.set(ylabel="tick", xlabel=f"{'UVW'[plane]} channel")

    middle.suptitle(f"Cells: {len(cell):,} lit (cell, tick) pairs", fontsize="x-large")
    times = Normalize(0, hits.shape[1])
    for index, axes in enumerate(middle.subplots(1, len(cells.layout), sharey=True)):
        own, region = cells.face[cell] == index, cells.layout[index].region[:, ::-1] / 1000
        zy = cells.centers[cell[own]][:, [2, 1]] / 1000
        drawn = _brightest(axes, zy, tick[own], region, norm=times, interpolation="nearest")
        axes.set(title=f"face {cells.faces[index][1]}", xlabel="z (m)", ylabel="y (m)")
        axes.label_outer()
    middle.colorbar(drawn, ax=middle.axes, shrink=0.6, label="tick")
    return figure
