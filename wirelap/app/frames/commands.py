"""Commands that take a map and frames. Their work is imported when one runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from wirelap.app.devices import DeviceOption
from wirelap.app.frames import options
from wirelap.app.frames.image import image

if TYPE_CHECKING:
    from wirelap.app.frames.inputs import Event
    from wirelap.app.frames.many_files import Job

commands = typer.Typer()


@commands.command()
def check(
    map_file: options.MapOrDetector,
    frames: options.FrameFiles,
    as_json: Annotated[bool, Option("--json", help="Print each result as a line of JSON.")] = False,
    threshold: options.Threshold = 0.0,
    dead_as_hit: options.DeadAsHit = False,
    device: DeviceOption = "auto",
    tag: options.Tag = "gauss",
    event: options.Event = None,
    ticks: options.Ticks = None,
    orientation: options.Axes = None,
    rows: options.Rows = None,
) -> None:
    """Test whether a map fits these frames. If not, look for the cause and exit with 1."""
    from wirelap.app.frames.inputs import FrameInput

    verdicts: list[bool] = []

    def work(job: "Job", events: Iterator["Event"]) -> str:
        from wirelap.app.frames.check import check_file

        fits, text = check_file(source, job, events, threshold, dead_as_hit, as_json)
        verdicts.append(fits)
        return text

    options.check_finite("--threshold", threshold)
    source = FrameInput(map_file, device, True, tag, event, ticks, orientation, rows)
    source.run(frames, None, (), False, work)
    raise typer.Exit(0 if all(verdicts) else 1)


@commands.command()
def project(
    map_file: options.MapOrDetector,
    frames: options.FrameFiles,
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            help="Ends in .h5, .tar, .tar.gz, .tar.bz2, .zip or .npz. {name} is the input's name.",
        ),
    ],
    threshold: options.Threshold = 0.0,
    rebin: options.Rebin = 1,
    scale: Annotated[float, Option(help="The value of a lit pixel; Wire-Cell's is 4000.")] = 1.0,
    dead_as_hit: options.DeadAsHit = False,
    exclusive: Annotated[
        bool, Option("--exclusive", help="Leave a channel's own hits out of MP2, as SPNG does.")
    ] = False,
    resume: options.Resume = False,
    no_check: options.NoCheck = False,
    device: DeviceOption = "auto",
    tag: options.Tag = "gauss",
    event: options.Event = None,
    ticks: options.Ticks = None,
    orientation: options.Axes = None,
    rows: options.Rows = None,
) -> None:
    """Write the MP2 and MP3 frames of each event, as the tags mp2_roi and mp3_roi."""
    from wirelap.app.frames.inputs import FrameInput
    from wirelap.data.frames.writer import ENDINGS

    def work(job: "Job", events: Iterator["Event"]) -> str:
        from wirelap.app.frames.project import write_coincidences

        return write_coincidences(job, events, threshold, rebin, dead_as_hit, scale, exclusive)

    options.check_finite("--threshold", threshold)
    options.check_finite("--scale", scale, positive=True)
    source = FrameInput(map_file, device, no_check, tag, event, ticks, orientation, rows)
    source.run(frames, output, ENDINGS, resume, work)


commands.command()(image)


@commands.command()
def demo(
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The folder for demo.png.")
    ] = Path("demo"),
    device: DeviceOption = "auto",
) -> None:
    """Build a ProtoDUNE-HD anode, project simulated tracks there and back, and draw them."""
    from wirelap.app.frames.demo import run_demo

    run_demo(output, device)
