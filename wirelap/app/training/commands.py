"""Commands of the training pipeline. Their work is imported when one runs."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wirelap.app.devices import DeviceOption
from wirelap.app.startup import importing_torch
from wirelap.app.terminal import printable
from wirelap.app.training.export import export
from wirelap.app.training.options import Map, Run
from wirelap.errors import InputError

commands = typer.Typer()

Kind = StrEnum("Kind", {name: name for name in ("unet", "stacked-unet", "cross-plane", "cellwise")})  # type: ignore[misc]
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
    from wirelap.app.training.simulate import write_simulation

    changes = {"ticks": ticks, "seed": seed, "deposits": deposits, "placement": placement}
    settings = configured(config or "toy", detector, anodes=anode and [anode], simulation=changes)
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
    model: Annotated[Kind | None, Option(help="In place of the config's.")] = None,
    steps: Annotated[int | None, Option(help="In place of the config's.")] = None,
    seed: Seed = None,
    detector: Map = None,
    device: DeviceOption = "auto",
) -> None:
    """Train a network to find signal. For several devices, start it with torchrun or srun."""
    if find_spec("lightning") is None:
        raise InputError("training needs Lightning: pip install 'wirelap[train]'")
    with importing_torch():
        from wirelap.app.training.train import train_run

    run = output or Path("runs", Path(config or "toy").stem)
    changes = {"seed": seed, "model": {"kind": model}, "training": {"steps": steps}}
    train_run(config, changes, run, resume, device, detector)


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
    detector: Map = None,
    device: DeviceOption = "auto",
) -> None:
    """Report a run's efficiency and purity for each plane, with plots and event displays."""
    if truth and len(truth) != len(frames or []):
        raise InputError(
            f"give one --truth for each of FRAMES, not {len(truth)} for {len(frames or [])}"
        )
    with importing_torch():
        from wirelap.app.training.evaluate import Request, evaluate_run

    request = Request(frames or [], truth or [], events, purity, displays)
    evaluate_run(run, detector, request, output, as_json, device)


commands.command()(export)
