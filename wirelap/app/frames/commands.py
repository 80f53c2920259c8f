"""Commands that take a map and frames. Their work is imported when one runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wirelap.app.devices import DeviceOption
from wirelap.app.maps.commands import MapFile
from wirelap.app.startup import importing_torch
from wirelap.app.terminal import printable

commands = typer.Typer()


class Orientation(StrEnum):
    channels_ticks = "channels-ticks"
    ticks_channels = "ticks-channels"


class RowOrder(StrEnum):
    ascending = "ascending"
    spng = "spng"
    map = "map"


_READING = "Reading the frames"
FrameFile = Annotated[
    Path, Argument(metavar="FRAMES", help="Wire-Cell frames: a tar, zip, npz or HDF5 file.")
]
Threshold = Annotated[float, Option(help="A hit is a value above this.")]
Rebin = Annotated[int, Option(min=1, max=2**20, help="First average this many ticks into one.")]
DeadAsHit = Annotated[
    bool, Option("--dead-as-hit", help="Count the map's and the file's dead channels as hit.")
]
Tag = Annotated[str, Option(help="With or without the anode's number.", rich_help_panel=_READING)]
Event = Annotated[
    int | None, Option(metavar="IDENT", help="This event alone.", rich_help_panel=_READING)
]
Ticks = Annotated[
    tuple[int, int] | None,
    Option(metavar="FIRST END", help="This window of ticks alone.", rich_help_panel=_READING),
]
Axes = Annotated[
    Orientation | None, Option(help="The axes of a square HDF5 frame.", rich_help_panel=_READING)
]
Rows = Annotated[
    RowOrder | None,
    Option(help="The row order of a file that lists no channels.", rich_help_panel=_READING),
]


@commands.command()
def check(
    map_file: MapFile,
    frames: FrameFile,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    threshold: Threshold = 0.0,
    dead_as_hit: DeadAsHit = False,
    device: DeviceOption = "auto",
    tag: Tag = "gauss",
    event: Event = None,
    ticks: Ticks = None,
    orientation: Axes = None,
    rows: Rows = None,
) -> None:
    """Test whether a map fits these frames. If not, look for the cause and exit with 1."""
    from wirelap.app.frames.events import FrameInput

    source = FrameInput(map_file, frames, threshold, dead_as_hit)
    with source.read(tag, event, ticks, orientation, rows) as events:
        with importing_torch():
            from wirelap.app.frames.check import check_frames
        result = check_frames(source, events, device)
    print(result.as_json() if as_json else result.as_text())
    raise typer.Exit(0 if result.fits else 1)


@commands.command()
def project(
    map_file: MapFile,
    frames: FrameFile,
    output: Annotated[
        Path, Option("-o", "--output", help="Ends in .h5, .tar, .tar.gz, .tar.bz2, .zip or .npz.")
    ],
    threshold: Threshold = 0.0,
    rebin: Rebin = 1,
    scale: Annotated[float, Option(help="The value of a lit pixel; Wire-Cell's is 4000.")] = 1.0,
    dead_as_hit: DeadAsHit = False,
    exclusive: Annotated[
        bool, Option("--exclusive", help="Leave a channel's own hits out of MP2, as SPNG does.")
    ] = False,
    device: DeviceOption = "auto",
    tag: Tag = "gauss",
    event: Event = None,
    ticks: Ticks = None,
    orientation: Axes = None,
    rows: Rows = None,
) -> None:
    """Write the MP2 and MP3 frames of each event, as the tags mp2_roi and mp3_roi."""
    from wirelap.app.frames.events import FrameInput, check_finite
    from wirelap.data.frames.writer import ENDINGS

    source = FrameInput(map_file, frames, threshold, dead_as_hit, rebin)
    source.check_output(output, ENDINGS)
    check_finite("--scale", scale, positive=True)
    with source.read(tag, event, ticks, orientation, rows) as events:
        with importing_torch():
            from wirelap.app.frames.project import write_coincidences
        summary = write_coincidences(source, events, output, device, scale, exclusive)
    print(printable(summary))


@commands.command()
def image(
    map_file: MapFile,
    frames: FrameFile,
    output: Annotated[
        Path, Option("-o", "--output", help="Every event's points (.h5), or the first's (.png).")
    ],
    threshold: Threshold = 0.0,
    rebin: Rebin = 1,
    drift_speed: Annotated[float, Option(help="In mm/µs.")] = 1.6,
    t0: Annotated[float, Option(help="When the charge began to drift, in µs.")] = 0.0,
    dead_as_hit: DeadAsHit = False,
    device: DeviceOption = "auto",
    tag: Tag = "gauss",
    event: Event = None,
    ticks: Ticks = None,
    orientation: Axes = None,
    rows: Rows = None,
) -> None:
    """Write or draw the cells whose three channels are hit, as 3D points."""
    from wirelap.app.frames.events import FrameInput, check_finite

    source = FrameInput(map_file, frames, threshold, dead_as_hit, rebin)
    source.check_output(output, (".h5", ".hdf5", ".png"))
    # Their product must fit the points' float32.
    check_finite("--drift-speed", drift_speed, positive=True, most=1e18)
    check_finite("--t0", t0, most=1e18)
    with source.read(tag, event, ticks, orientation, rows) as events:
        with importing_torch():
            from wirelap.app.frames.project import write_image
        summary = write_image(source, events, output, device, drift_speed, t0)
    print(printable(summary))


@commands.command()
def demo(
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The folder for demo.png.")
    ] = Path("demo"),
    device: DeviceOption = "auto",
) -> None:
    """Build a ProtoDUNE-HD anode, project simulated tracks there and back, and draw them."""
    with importing_torch():
        from wirelap.app.frames.demo import run_demo
    run_demo(output, device)
