"""Commands that make and show maps. Their work is imported when one runs."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer()


class Cells(StrEnum):
    overlap = "overlap"
    nearest = "nearest"


class Units(StrEnum):
    mm = "mm"
    cm = "cm"
    m = "m"


class Rows(StrEnum):
    ascending = "ascending"
    spng = "spng"


class View(StrEnum):
    face = "face"
    zoom = "zoom"
    channel = "channel"


MapFile = Annotated[Path, Argument(metavar="MAP", help="A map from `wirelap build`.")]


@commands.command()
def detectors(name: Annotated[str | None, Argument(help="Print this preset.")] = None) -> None:
    """List the presets, or print one as TOML to start a variant from."""
    from wirelap.app.maps.info import preset_list, preset_text

    print(preset_list() if name is None else preset_text(name))


@commands.command()
def build(
    source: Annotated[
        str, Argument(help="A preset, a TOML file, a Wire-Cell wires file or a LArSoft wire dump.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="A map (.h5), tensors (.pt) or wires (.json, .json.bz2)."),
    ],
    anode: Annotated[
        list[str] | None,
        Option(metavar="ID", help="An ident, or 'all'; may be repeated. Default: the first."),
    ] = None,
    cells: Annotated[Cells, Option(help="The definition of a cell.")] = Cells.overlap,
    units: Annotated[
        Units | None, Option(help="Of a wires file. Default: mm for JSON, cm for a dump.")
    ] = None,
    rows: Annotated[Rows, Option(help="The order of the rows.")] = Rows.ascending,
) -> None:
    """Find the cells of a detector, and write its map."""
    from wirelap.app.maps.build import build_file

    print(build_file(source, output, anode or [], cells.value, units and units.value, rows.value))


@commands.command()
def info(
    map_file: MapFile,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show a map's cells, channels, coverage and ambiguity."""
    from wirelap.app.maps.info import summary_text
    from wirelap.geometry import load, summarize

    summary = summarize(load(map_file))
    print(json.dumps(summary, indent=2) if as_json else summary_text(summary))


@commands.command()
def plot(
    map_file: MapFile,
    output: Annotated[Path, Option("--output", "-o", help="A picture: .png, .pdf or .svg.")],
    view: Annotated[
        list[View] | None, Option(help="Draw this alone; may be repeated. Default: all three.")
    ] = None,
    face: Annotated[int, Option(help="Which face, counted from 0 as in `wirelap info`.")] = 0,
    zoom: Annotated[
        tuple[float, float] | None,
        Option(metavar="Y Z", help="The zoom's centre in mm. Default: the middle of the face."),
    ] = None,
    size: Annotated[
        float | None, Option(metavar="MM", help="The zoom's side. Default: nine W pitches.")
    ] = None,
    channel: Annotated[
        int | None,
        Option(metavar="ID", help="Whose cells to draw. Default: one with the most wires."),
    ] = None,
) -> None:
    """Draw a face, a zoom with wires and cells, and one channel's cells."""
    from wirelap.app.plots.frames import save
    from wirelap.app.plots.maps import plot_map
    from wirelap.files import check_output
    from wirelap.geometry import load

    check_output(output, (".png", ".pdf", ".svg", ".jpg"), map_file)
    views = [item.value for item in view or View]
    save(plot_map(load(map_file), views, face, zoom, size, channel), output, dpi=110)
