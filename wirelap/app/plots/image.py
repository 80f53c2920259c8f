"""Pictures of an image: from three sides, as a page to turn it in, and in the demo."""

import html
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from wirelap.app.terminal import printable
from wirelap.geometry import CellMap
from wirelap.imaging.imager import Image
from wirelap.projection import ActiveCells

Array = NDArray[Any]
_PIXELS = 600  # along the longest side of a view
_FINEST = 5.0  # mm; smaller pixels would show gaps between the cells
_MOST_MARKERS = 400_000  # with more, a browser turns the page's view in jerks
_CHARGE = ListedColormap(colormaps["inferno_r"](np.linspace(0.08, 1, 256)))


def _picture(xy: Array, values: Array, box: Array, pixel: Array | float, join: np.ufunc) -> Array:
    """Join the values in each pixel, as a million markers would take many seconds to draw.

    `xy` is `(n, 2)`, and `box` the `(2, 2)` lowest and highest corner. Empty pixels are NaN.
    """
    size = box[1] - box[0]
    shape = np.ceil(size / pixel).astype(int)
    x, y = ((xy - box[0]) * (shape / size)).astype(int).clip(0, shape - 1).T
    picture = np.full(shape[::-1], np.nan)
    picture[y, x] = 0
    join.at(picture.reshape(-1), y * shape[0] + x, values.astype(np.float64))
    return picture


def _show(axes: Axes, picture: Array, box: Array, **style: Any) -> AxesImage:
    extent = (box[0, 0], box[1, 0], box[0, 1], box[1, 1])
    return axes.imshow(picture, origin="lower", extent=extent, interpolation="nearest", **style)


def _bright(values: Array) -> float:
    """A value that few of the positive ones exceed."""
    return float(np.percentile(values[values > 0], 99)) if (values > 0).any() else 1.0


def _fitted(points: Array, electrons: Array) -> Array:
    """Which points to draw: all but a few specks that lie far from the rest of the charge."""
    if not electrons.any():
        return np.ones(len(points), bool)
    low, high = np.quantile(points, [0.01, 0.99], 0, weights=electrons, method="inverted_cdf")
    margin = 0.15 * (high - low).max() + 10 * _FINEST
    return np.asarray(((points >= low - margin) & (points <= high + margin)).all(axis=1))


def image_figure(points: Array, electrons: Array, title: str) -> Figure:
    """The sum of the electrons along x, y and z, in a box that fits the `(n, 3)` points in mm."""
    shown = _fitted(points, electrons)
    count = f"{len(points):,} points"
    if not shown.all():
        count += f"; {electrons[~shown].sum() / electrons.sum():.1%} of the charge is out of view"
    points, electrons = points[shown], electrons[shown]
    ends = np.stack([points.min(axis=0), points.max(axis=0)]) if len(points) else np.zeros((2, 3))
    size = np.ptp(ends.astype(np.float64), axis=0)
    size = np.maximum(size + 0.06 * size.max(), max(0.25 * size.max(), 10 * _FINEST))
    box = ends.mean(axis=0, dtype=np.float64) + np.outer([-0.5, 0.5], size)
    pixel, views = max(size.max() / _PIXELS, _FINEST), ([0, 1], [2, 1], [0, 2])
    pictures = [_picture(points[:, v], electrons, box[:, v], pixel, np.add) for v in views]
    top = _bright(np.concatenate([picture.ravel() for picture in pictures]))

    width, height = size[0] + size[2], size[1] + size[2]
    inches = 9 / max(width, height)
    figure = Figure(figsize=(width * inches + 2.5, height * inches + 1.5), layout="constrained")
    grid = figure.add_gridspec(2, 2, width_ratios=size[[0, 2]], height_ratios=size[[1, 2]])
    for place, view, picture in zip((0, 1, 2), views, pictures, strict=True):
        axes, scale = figure.add_subplot(grid[place]), LogNorm(top / 100, top)
        drawn = _show(axes, picture.clip(top / 100), box[:, view] / 1000, norm=scale, cmap=_CHARGE)
        axes.set(xlabel=f"{'xyz'[view[0]]} (m)", ylabel=f"{'xyz'[view[1]]} (m)")
    label = f"electrons in {pixel:.0f} x {pixel:.0f} mm"
    figure.colorbar(drawn, ax=figure.axes, shrink=0.5, label=label)
    figure.suptitle(f"{printable(title)}\n{count}", parse_math=False)
    return figure


def image_page(points: Array, electrons: Array, title: str) -> str:
    """One HTML page, which needs no network, in which to turn and zoom the `(n, 3)` points."""
    from plotly import graph_objects

    count = f"{len(points):,} points"
    if len(points) > _MOST_MARKERS:
        brightest = np.argpartition(electrons, -_MOST_MARKERS)[-_MOST_MARKERS:]
        points, electrons = points[brightest], electrons[brightest]
        count = f"the brightest {_MOST_MARKERS:,} of {count}"
    marker = {
        **{"size": 1.5, "color": electrons, "cmin": 0, "cmax": _bright(electrons)},
        **{"colorscale": "Turbo", "colorbar": {"title": "electrons", "len": 0.6}},
    }
    hover = "x %{x:.0f}, y %{y:.0f}, z %{z:.0f} mm<br>%{marker.color:,.0f} electrons<extra></extra>"
    x, y, z = points.T
    trace = graph_objects.Scatter3d(
        x=x, y=y, z=z, mode="markers", marker=marker, hovertemplate=hover
    )
    scene = {f"{axis}axis": {"title": f"{axis} (mm)"} for axis in "xyz"}
    camera = {"up": {"x": 0, "y": 1, "z": 0}, "eye": {"x": -2.2, "y": 0.8, "z": 1.6}}
    layout = {
        "title": f"{html.escape(printable(title), quote=False)}: {count}",  # plotly reads tags
        "scene": {**scene, "aspectmode": "data", "camera": camera, "dragmode": "orbit"},
        "template": "plotly_white",
        "margin": {"l": 0, "r": 0, "b": 0, "t": 50},
    }
    buttons = {"displaylogo": False, "showSendToCloud": False}
    page = graph_objects.Figure(trace, layout).to_html(buttons, div_id="image")
    return str(page)


def demo_figure(cells: CellMap, hits: Array, lit: ActiveCells, image: Image, rebin: int) -> Figure:
    """From the hits of a `(C, T)` frame to the pairs that they light, and on to its image."""
    figure = Figure(figsize=(15, 6.6), layout="constrained")
    grid = figure.add_gridspec(1, 3, width_ratios=(1, 1.1, 1.3))
    left, *others = (figure.add_subfigure(grid[k]) for k in range(3))
    left.suptitle(f"Wires: {hits.sum():,} hits", fontsize="x-large")
    for plane, axes in enumerate(left.subplots(3)):
        rows = np.flatnonzero(cells.planes == plane)
        box = np.array([[rows[0], 0], [rows[-1] + 1, hits.shape[1]]])
        xy = np.argwhere(hits[rows]) + box[0]
        picture = _picture(xy, np.ones(len(xy)), box, 2.5, np.maximum)
        _show(axes, picture, box, aspect="auto", cmap=ListedColormap(["#1b2a55"]))
        axes.set(ylabel="tick", xlabel=f"{'UVW'[plane]} channel")

    titles = f"Cells: {len(lit):,} lit pairs, with ghosts", f"The image: {len(image):,} points"
    for part, title, pairs, ticks in zip(
        others, titles, (lit, image.active), (1, rebin), strict=True
    ):
        part.suptitle(title, fontsize="x-large")
        cell, tick = pairs.cell.cpu().numpy(), pairs.tick.cpu().numpy() * ticks
        for index, axes in enumerate(part.subplots(1, len(cells.layout), sharey=True)):
            own, box = cells.face[cell] == index, cells.layout[index].region[:, ::-1] / 1000
            zy = cells.centers[cell[own]][:, [2, 1]] / 1000
            picture = _picture(zy, tick[own], box, 0.012, np.maximum)
            drawn = _show(axes, picture, box, norm=Normalize(0, hits.shape[1]))
            axes.set(title=f"face {cells.faces[index][1]}", xlabel="z (m)", ylabel="y (m)")
            axes.label_outer()
    part.colorbar(drawn, ax=part.axes, shrink=0.6, label="tick")
    return figure
