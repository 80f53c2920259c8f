"""Pictures of a map. A face's first axis (y, for a drift along x) points up."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from wirelap.app.plots.notebook import NotebookFigure
from wirelap.app.terminal import printable
from wirelap.configs import PLANES
from wirelap.errors import InputError
from wirelap.geometry import CellMap, Face
from wirelap.geometry.wires import Floats

_PLANE_COLOURS = ("#d55e00", "#0072b2", "#009e73")
_VIEWS = ("face", "zoom", "channel")
_HEIGHT = 6.0  # inches
_WIRES_SHOWN = 40  # of each plane, on a whole face
_ZOOM_PITCHES = 9
_MOST_POLYGONS = 200_000


def plot_map(
    cells: CellMap,
    views: Sequence[str] | str = _VIEWS,
    face: int = 0,
    zoom: tuple[float, float] | None = None,
    size: float | None = None,
    channel: int | None = None,
) -> Figure:
    """Draw a map, as `wirelap plot` does. A notebook shows the figure; `savefig` writes it.

    Args:
        views: a panel for each: "face" (the wires), "zoom" (cells) and "channel" (its cells).
        face: an index into `cells.faces`.
        zoom: the zoom's centre on the face's two axes, in mm. By default, the face's middle.
        size: the zoom's side in mm. By default, nine W pitches.
        channel: the ID whose cells to draw. By default, a U channel with the most wires.
    """
    if not isinstance(cells, CellMap):
        raise InputError(f"cells must be a CellMap, not {type(cells).__name__}")
    views = [views] if isinstance(views, str) else views
    if not views or not set(views) <= set(_VIEWS):
        raise InputError(f"views must be some of {', '.join(_VIEWS)}, not {views!r:.60}")
    if not 0 <= face < len(cells.faces):
        raise InputError(f"face {face}: the map's faces count from 0 to {len(cells.faces) - 1}")
    layout = cells.layout[face]
    window = _window(layout, zoom, size)
    height, width = np.ptp(layout.region, axis=0)
    shape = float(np.clip(width / height, 0.5, 1.5))
    widths = [(1.0 if view == "zoom" else shape) * (_HEIGHT - 1.2) for view in views]
    figure = NotebookFigure(figsize=(sum(widths) + len(views), _HEIGHT), layout="constrained")
    figure.suptitle(printable(cells.source), parse_math=False)
    panels = figure.subplots(1, len(views), width_ratios=widths, squeeze=False)[0]
    for axes, view in zip(panels, views, strict=True):
        if view == "face":
            _draw_face(axes, layout)
            if "zoom" in views:
                axes.add_patch(_rectangle(window, "black"))
        elif view == "zoom":
            _draw_zoom(axes, cells, face, window)
        else:
            _draw_channel(axes, cells, face, channel)
        up, across = (f"{'xyz'[axis]}, mm" for axis in layout.axes)
        axes.set(xlabel=across, ylabel=up, aspect="equal")
        axes.title.set_fontsize(10)
    return figure


def _window(face: Face, zoom: tuple[float, float] | None, size: float | None) -> Floats:
    center = face.region.mean(axis=0) if zoom is None else np.array(zoom)
    if not face.holds(*center):
        spans = (
            f"{'xyz'[a]} {x:.0f} to {y:.0f}"
            for a, x, y in zip(face.axes, *face.region, strict=True)
        )
        raise InputError(f"zoom: the centre must lie on the face: {', '.join(spans)} mm")
    if size is None:
        size = _ZOOM_PITCHES * face.planes[2].pitch
    if not 0.01 <= size <= 1e6:
        raise InputError(f"size must be from 0.01 to 1e6 mm, not {size}")
    return np.stack([center - size / 2, center + size / 2])


def _rectangle(box: Floats, colour: str) -> Rectangle:
    height, width = np.ptp(box, axis=0)
    return Rectangle((box[0, 1], box[0, 0]), width, height, fill=False, edgecolor=colour, zorder=3)


def _draw_wires(axes: Axes, face: Face, step: int, width: float) -> None:
    for plane, name, colour in zip(face.planes, PLANES, _PLANE_COLOURS, strict=True):
        ends = plane.ends[plane.strip % step == 0, :, ::-1]
        axes.add_collection(LineCollection(list(ends), colors=colour, linewidths=width, label=name))


def _draw_face(axes: Axes, face: Face) -> None:
    step = -(-max(len(plane.positions) for plane in face.planes) // _WIRES_SHOWN)
    _draw_wires(axes, face, step, 0.6)
    axes.add_patch(_rectangle(face.region, "0.3"))
    axes.autoscale_view()
    axes.legend(loc="upper right", framealpha=0.9)
    axes.set_title(f"{face.source}\none wire in {step}, and the active region")


def _draw_zoom(axes: Axes, cells: CellMap, face: int, window: Floats) -> None:
    layout = cells.layout[face]
    margin = 2 * np.abs(layout.basis).sum() * max(plane.pitch for plane in layout.planes)
    near = cells.face == face
    for axis, low, high in zip(layout.axes, *window, strict=True):
        near &= (cells.centers[:, axis] > low - margin) & (cells.centers[:, axis] < high + margin)
    if (count := np.count_nonzero(near)) > _MOST_POLYGONS:
        raise InputError(
            f"size: {count:,} cells are too many to draw; the limit is {_MOST_POLYGONS:,}"
        )
    shown = cells.select(near)
    # Neighbours differ by one in a wire, so they never get the same shade.
    shades = 0.97 - 0.05 * (np.array([1, 2, 3]) @ shown.wires % 4)
    outlines = list(shown.polygons(face)[..., ::-1])
    colours = np.repeat(shades[:, None], 3, axis=1)
    scale = min(1.0, 30 * layout.planes[2].pitch / float(np.ptp(window[:, 0])))
    axes.add_collection(
        PolyCollection(outlines, facecolors=colours, edgecolors="0.45", lw=0.4 * scale)
    )
    _draw_wires(axes, layout, 1, scale)
    up, across = shown.centers[:, layout.axes].T
    axes.scatter(across, up, s=3 * scale**2, c="black", lw=0, zorder=3)
    axes.set(xlim=window[:, 1], ylim=window[:, 0])
    axes.set_title(f"wires, and {cells.definition} cells with their centres")


def _draw_channel(axes: Axes, cells: CellMap, face: int, channel: int | None) -> None:
    row = _busiest_row(cells, face) if channel is None else _row(cells, channel)
    plane = cells.planes[row]
    own = cells.select(cells.cells_chans[plane] == row)
    for order, f in enumerate(np.unique(own.face).tolist() or [face]):
        colour, layout = ("#cc3311", "#33bbee")[order % 2], cells.layout[f]
        outlines = list(own.polygons(f)[..., ::-1])
        axes.add_collection(
            PolyCollection(outlines, color=colour, lw=0.8, label=str(layout.source))
        )
        axes.add_patch(_rectangle(layout.region, "0.3"))
    axes.autoscale_view()
    axes.legend(loc="upper right", framealpha=0.9, fontsize=8)
    axes.set_title(f"{PLANES[plane]} channel {cells.channel_ids[row]}\n{len(own):,} cells")


def _row(cells: CellMap, channel: int) -> int:
    ids = cells.channel_ids.tolist()
    if channel not in ids:
        raise InputError(
            f"channel {channel}: the map's IDs lie in {min(ids)} to {max(ids)}, without it"
        )
    return int(ids.index(channel))


def _busiest_row(cells: CellMap, face: int) -> int:
    """One of this face's U rows that have the most wires."""
    wires = np.bincount(np.concatenate([cells.wire_rows(f, 0) for f in range(len(cells.faces))]))
    rows = cells.wire_rows(face, 0)
    busiest = np.unique(rows[wires[rows] == wires[rows].max()])
    return int(busiest[len(busiest) // 4])
