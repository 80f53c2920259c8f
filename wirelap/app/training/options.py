"""The arguments and options that several commands of the training pipeline share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Run = Annotated[Path, Argument(metavar="RUN", help="A folder of `wirelap train`, or a checkpoint.")]
Map = Annotated[
    str | None,
    Option("--map", help="A map file, preset or detector file, in place of the config's detector."),
]
OwnModel = Annotated[
    str | None,
    Option("--model", help="FILE.py:CLASS or MODULE:CLASS, if the run trained a class of yours."),
]
