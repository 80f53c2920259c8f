"""The step program: the arithmetic that a fused `cellwise` function does in one column of one cell.

A *step* is one operation on single numbers, such as an addition. `cellwise/fusing/` translates the
user's function into a list of them, from which each backend's `codegen.py` makes one kernel.
"""

from typing import NamedTuple

# An operation's name and the steps that it takes; or "input" or "constant", and which one.
Step = tuple[str, tuple[int, ...]]


class Unfusable(Exception):
    """The function must be run by torch; the message says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unfusable(otherwise)


class Code(NamedTuple):
    """A list of steps. It names constants only by number, so a kernel outlasts their training."""

    steps: tuple[Step, ...]
    stored: tuple[int, ...]  # the steps whose results are wanted for each column
    summed: tuple[int, ...]  # and those that are added up over the columns
