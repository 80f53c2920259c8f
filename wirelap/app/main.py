"""The `wirelap` command."""

import sys
import warnings

import typer

from wirelap.app.frames import commands as frame_commands
from wirelap.app.maps import commands as map_commands
from wirelap.app.progress import note
from wirelap.app.terminal import complaint
from wirelap.app.training import commands as training_commands
from wirelap.errors import InputError

app = typer.Typer(
    help="Move between the wires and the cells of a liquid-argon TPC.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for group in (map_commands, frame_commands, training_commands):
    app.add_typer(group.commands)


def main() -> None:
    """Run a command. Bad input prints one message and exits with 2."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"wirelap: warning: {message}")
            app(prog_name="wirelap")
    except (InputError, OSError) as error:
        note(f"wirelap: {complaint(error)}")
        sys.exit(2)
