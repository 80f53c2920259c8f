"""The `wirelap` command."""

import sys

import typer

from wirelap.app.frames import commands as frame_commands
from wirelap.app.maps import commands as map_commands
from wirelap.app.terminal import printable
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
        app(prog_name="wirelap")
    except (InputError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"wirelap: {printable(message)}", file=sys.stderr)
        sys.exit(2)
