"""The step program: the arithmetic of a fused `cellwise` function, as the backends compile it."""

from typing import NamedTuple

# An operation's name and the steps that it takes; or "input" or "constant", and which one.
Step = tuple[str, tuple[int, ...]]


class Unfusable(Exception):
    """The function must be run by torch; the message says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unfusable(otherwise)


class Code(NamedTuple):
    """Steps with no values in them, so that one kernel serves while the parameters change."""

    steps: tuple[Step, ...]
    stored: tuple[int, ...]  # the steps whose results are wanted for each column
    summed: tuple[int, ...]  # and those that are added up over the columns
