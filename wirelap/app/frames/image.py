"""`wirelap image` and its options. `points.py` does its work."""

from collections.abc import Iterator
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from wirelap.app.devices import DeviceOption
from wirelap.app.frames import options
from wirelap.errors import InputError

if TYPE_CHECKING:
    from wirelap.app.frames.inputs import Event
    from wirelap.app.frames.many_files import Job


class BeeGeometry(StrEnum):
    uboone = "uboone"
    protodune = "protodune"
    protodunehd = "protodunehd"
    protodunevd = "protodunevd"
    sbnd = "sbnd"
    icarus = "icarus"
    dune10kt_workspace = "dune10kt_workspace"


def image(
    map_file: options.MapOrDetector,
    frames: options.FrameFiles,
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            help="Every event's points (.h5, or .zip for Bee), or a picture (.png) or 3D view "
            "(.html) of the first. {name} is the input's name.",
        ),
    ],
    rebin: Annotated[int, Option(min=1, max=2**20, help="Ticks in a slice of the image.")] = 4,
    drift_speed: Annotated[float, Option(help="In mm/µs.")] = 1.6,
    t0: Annotated[float, Option(help="When the charge began to drift, in µs.")] = 0.0,
    threshold: Annotated[float, Option(help="Values up to this count as no charge.")] = 0.0,
    keep_ghosts: Annotated[
        bool, Option("--keep-ghosts", help="Also write the lit pairs that got no charge.")
    ] = False,
    dead_as_hit: Annotated[
        bool, Option("--dead-as-hit", help="For --keep-ghosts, let dead channels light pairs too.")
    ] = False,
    bee_geometry: Annotated[
        BeeGeometry | None, Option(help="The detector that Bee draws; by default the map's.")
    ] = None,
    resume: options.Resume = False,
    no_check: options.NoCheck = False,
    device: DeviceOption = "auto",
    tag: options.Tag = "gauss",
    event: options.Event = None,
    ticks: options.Ticks = None,
    orientation: options.Axes = None,
    rows: options.Rows = None,
) -> None:
    """Solve for the charge in 3D, and write or draw it as points."""
    from wirelap.app.frames.inputs import FrameInput
    from wirelap.app.frames.points import Solver, write_image

    def work(job: "Job", events: Iterator["Event"]) -> str:
        return write_image(job, events, solver, bee_geometry)

    options.check_finite("--threshold", threshold)
    # Their product must fit the points' float32.
    options.check_finite("--drift-speed", drift_speed, positive=True, most=1e18)
    options.check_finite("--t0", t0, most=1e18)
    if output.suffix.lower() == ".html" and not find_spec("plotly"):
        raise InputError(f"{output}: the 3D view needs plotly; pip install 'wirelap[view]'")
    solver = Solver(rebin, drift_speed, t0, threshold, keep_ghosts, dead_as_hit, not no_check)
    source = FrameInput(map_file, device, no_check, tag, event, ticks, orientation, rows)
    source.run(frames, output, (".h5", ".hdf5", ".zip", ".png", ".html"), resume, work)
