"""Commands of the training pipeline. Their work is imported when one runs."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wirelap.app.devices import DeviceOption, choose_device
from wirelap.app.frames.options import (
    Axes,
    Event,
    FrameFiles,
    NoCheck,
    Resume,
    Rows,
    Ticks,
    check_finite,
)
from wirelap.app.terminal import printable
from wirelap.app.training.export import export
from wirelap.app.training.options import Map, OwnModel, Run
from wirelap.errors import InputError

commands = typer.Typer()

Placement = StrEnum("Placement", ["file", "random"])

Config = Annotated[
    str | None,
    Argument(metavar="CONFIG", help="A TOML file, or a preset: toy (default) or protodune-hd."),
]
Seed = Annotated[int | None, Option(help="In place of the config's.")]


@commands.command()
def simulate(
    output: Annotated[
        Path, Option("--output", "-o", help="The frame file: .h5, .npz, .zip, .tar, .tar.gz, ...")
    ],
    config: Config = None,
    events: Annotated[int, Option(min=1, help="How many.")] = 10,
    detector: Map = None,
    anode: Annotated[list[int] | None, Option(help="An anode's ident. May be repeated.")] = None,
    ticks: Annotated[int | None, Option(help="In each event.")] = None,
    deposits: Annotated[Path | None, Option(help="A deposit file, in place of tracks.")] = None,
    placement: Annotated[
        Placement | None, Option(help="Leave the deposits where they are, or move them into view.")
    ] = None,
    seed: Seed = None,
) -> None:
    """Simulate events with their truth, and write them in Wire-Cell's layout."""
    from wirelap.app.training.setup import configured
    from wirelap.app.training.simulate import check_unread, write_simulation

    changes = {"ticks": ticks, "seed": seed, "deposits": deposits, "placement": placement}
    settings = configured(config or "toy", detector, anodes=anode and [anode], simulation=changes)
    for reader in (configured(config or "toy"), settings):
        check_unread(output, reader)
    print(printable(write_simulation(settings, events, output)))


@commands.command()
def train(
    config: Config = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="The run's folder. Default: runs/CONFIG."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the run's checkpoint, if it has one.")
    ] = False,
    model: Annotated[
        str | None,
        Option(help="In place of the config's: a built-in kind such as unet, or FILE.py:CLASS."),
    ] = None,
    init: Annotated[
        Path | None, Option(help="Start from the weights of this run, or state_dict file.")
    ] = None,
    steps: Annotated[int | None, Option(help="In place of the config's.")] = None,
    seed: Seed = None,
    detector: Map = None,
    device: DeviceOption = "auto",
    no_check: NoCheck = False,
) -> None:
    """Train a network to find signal. For several devices, start it with torchrun or srun."""
    if find_spec("lightning") is None:
        raise InputError("training needs Lightning: pip install 'wirelap[train]'")
    from wirelap.app.training.train import train_run

    run = output or Path("runs", Path(config or "toy").stem)
    loop = {"steps": steps, "init": init and init.absolute()}
    changes = {"seed": seed, "model": {"kind": model}, "training": loop}
    train_run(config, changes, run, resume, device, detector, not no_check)


@commands.command()
def evaluate(
    run: Run,
    frames: Annotated[
        list[Path] | None,
        Argument(metavar="FRAMES", help="Frame files. Default: the run's held-out events."),
    ] = None,
    truth: Annotated[
        list[Path] | None, Option(help="The truth file of each of FRAMES, if it lies apart.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The folder for scores and plots. Default: RUN/evaluation."),
    ] = None,
    events: Annotated[int | None, Option(min=1, help="Score no more than this many.")] = None,
    purity: Annotated[
        float, Option(min=0, max=1, help="Also give the ROI efficiency at this ROI purity.")
    ] = 0.9,
    displays: Annotated[int, Option(min=0, help="How many events to draw.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    model: OwnModel = None,
    detector: Map = None,
    device: DeviceOption = "auto",
    no_check: NoCheck = False,
    ticks: Ticks = None,
    orientation: Axes = None,
    rows: Rows = None,
) -> None:
    """Report a run's efficiency and purity for each plane, with plots and event displays."""
    if truth and len(truth) != len(frames or []):
        raise InputError(
            f"give one --truth for each of FRAMES, not {len(truth)} for {len(frames or [])}"
        )
    if not frames and (ticks or orientation or rows):
        raise InputError("--ticks, --orientation and --rows are for FRAMES, and none were given")
    from wirelap.app.training.evaluate import Request, evaluate_run

    reading = {"ticks": ticks, "orientation": orientation, "rows": rows}
    request = Request(frames or [], truth or [], reading, events, purity, displays, not no_check)
    evaluate_run(run, model, detector, request, output, as_json, device)


@commands.command()
def predict(
    run: Run,
    frames: FrameFiles,
    output: Annotated[
        Path, Option("--output", "-o", help="A frame file. For several inputs, put {name} in it.")
    ],
    charge: Annotated[
        str | None, Option(metavar="TAG", help="Also write dnnsp: this tag, where there is signal.")
    ] = None,
    threshold: Annotated[
        float, Option(min=0, max=1, help="Signal is a probability above this.")
    ] = 0.5,
    model: OwnModel = None,
    detector: Map = None,
    device: DeviceOption = "auto",
    resume: Resume = False,
    no_check: NoCheck = False,
    event: Event = None,
    ticks: Ticks = None,
    orientation: Axes = None,
    rows: Rows = None,
) -> None:
    """Write a run's probability of signal as the tag roi, on each file's own rows and ticks."""
    check_finite("--threshold", threshold)
    from wirelap.app.training.predict import Request, predict_files
    from wirelap.app.training.setup import configured
    from wirelap.models.runs import load_run

    loaded = load_run(run, model, detector=detector)
    loaded.network.to(choose_device(device))
    data = configured(loaded.config, data={"orientation": orientation, "rows": rows}).data
    request = Request(data, event, ticks, charge, threshold, not no_check)
    predict_files(loaded, frames, output, resume, request)


commands.command()(export)
