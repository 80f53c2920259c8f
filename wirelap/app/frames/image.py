"""`wirelap image` and its options. Its work, in `points`, is imported when it runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from wirelap.app.devices import DeviceOption
from wirelap.app.frames import options

if TYPE_CHECKING:
    from wirelap.app.frames.inputs import Event
    from wirelap.app.frames.many_files import Job


def image(
    map_file: options.MapOrDetector,
    frames: options.FrameFiles,
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            help="Every event's points (.h5), or the first's (.png). {name} is the input's name.",
        ),
    ],
    threshold: options.Threshold = 0.0,
    rebin: options.Rebin = 1,
    drift_speed: Annotated[float, Option(help="In mm/µs.")] = 1.6,
    t0: Annotated[float, Option(help="When the charge began to drift, in µs.")] = 0.0,
    dead_as_hit: options.DeadAsHit = False,
    resume: options.Resume = False,
    no_check: options.NoCheck = False,
    device: DeviceOption = "auto",
    tag: options.Tag = "gauss",
    event: options.Event = None,
    ticks: options.Ticks = None,
    orientation: options.Axes = None,
    rows: options.Rows = None,
) -> None:
    """Write or draw the cells whose three channels are hit, as 3D points."""
    from wirelap.app.frames.inputs import FrameInput

    def work(job: "Job", events: Iterator["Event"]) -> str:
        from wirelap.app.frames.points import write_image

        return write_image(job, events, threshold, rebin, dead_as_hit, drift_speed, t0)

    options.check_finite("--threshold", threshold)
    # Their product must fit the points' float32.
    options.check_finite("--drift-speed", drift_speed, positive=True, most=1e18)
    options.check_finite("--t0", t0, most=1e18)
    source = FrameInput(map_file, device, no_check, tag, event, ticks, orientation, rows)
    source.run(frames, output, (".h5", ".hdf5", ".png"), resume, work)
