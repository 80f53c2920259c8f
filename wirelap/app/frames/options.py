"""The arguments and options that the commands on frames share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from wirelap.errors import InputError

_FLOAT32_MOST, _FLOAT32_LEAST = 3.4e38, 1.2e-38


class Orientation(StrEnum):
    channels_ticks = "channels-ticks"
    ticks_channels = "ticks-channels"


class RowOrder(StrEnum):
    ascending = "ascending"
    spng = "spng"
    map = "map"


_READING = "Reading the frames"
MapOrDetector = Annotated[
    str,
    Argument(
        metavar="MAP",
        help="A map from `wirelap build`; or a preset, TOML file or wires file, "
        "which is worked anode by anode.",
    ),
]
FrameFiles = Annotated[
    list[str],
    Argument(
        metavar="FRAMES...", help="Wire-Cell frames: tar, zip, npz or HDF5 files, or patterns."
    ),
]
Resume = Annotated[bool, Option("--resume", help="Skip the files whose output exists.")]
NoCheck = Annotated[
    bool,
    Option("--no-check", help="Go on with frames that contradict the map, or are nearly all hits."),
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


def check_finite(
    option: str, value: float, positive: bool = False, most: float = _FLOAT32_MOST
) -> None:
    """Refuse a number beyond `most`, or with `positive` one that float32 holds as 0 or less."""
    if not (_FLOAT32_LEAST if positive else -most) <= value <= most:
        span = f"{'above 0' if positive else f'from {-most:.2g}'} up to {most:.2g}"
        raise InputError(f"{option} must be a finite number {span}, not {value}")
