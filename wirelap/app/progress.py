"""Telling the user how a command goes, on stderr. rich is imported only for a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from wirelap.app.terminal import printable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def note(text: str) -> None:
    """Tell the user something, apart from a command's result."""
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(what: str, shown: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function of (done, total) that draws a bar. With no total, the bar pulses."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
