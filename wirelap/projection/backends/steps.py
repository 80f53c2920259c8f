"""The step program: the arithmetic that a fused `cellwise` function does in one column of one cell.

A *step* is one operation on single numbers, such as an addition. `cellwise/fusing/` translates the
user's function into a list of them, from which each backend's `codegen.py` makes one kernel.

No step is random. Dropout's draws are an input of the kernel, packed into the bits of a number by
each backend's `random_bits.py`, which computes them again for backward.
"""

from typing import NamedTuple

# An operation's name and the steps that it takes; or "input" or "constant", and which one.
Step = tuple[str, tuple[int, ...]]

# The draws that are packed into one number, since float32 holds that many bits exactly.
WORD = 24
# Steele, Lea and Flood's SplitMix64: the stride of its counter, and the factors that mix the bits.
STRIDE, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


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


class Word(NamedTuple):
    """Some of a column's draws, as the bits of one number."""

    first: int  # the number of the first draw
    bits: int
    below: int  # the chance that each is 1, times 2^32


class Link(NamedTuple):
    """From a cell to its row of one plane, in one of several frames."""

    frame: int
    plane: int
    weight: int | None = None  # which of the cell's own numbers multiplies what passes,
    mask: int | None = None  # and which lets nothing pass if it is 0
    winners: int | None = None  # the frame that names the only entry through which anything passes


class Wiring(NamedTuple):
    """How a `Code` that runs on the cells of an index is joined to frames."""

    # For each input: the links that it is the sum of, one of the cell's own numbers, or draws.
    inputs: tuple[tuple[Link, ...] | int | Word, ...]
    outputs: tuple[tuple[Link, ...], ...]  # where each stored result goes, by ascending plane
    reduce: str  # "sum", "amax" or "amin"

    @property
    def written(self) -> int:
        """The frames of results. For amax and amin, each has a second for its winners."""
        frames = max((link.frame + 1 for links in self.outputs for link in links), default=0)
        return frames if self.reduce == "sum" else 2 * frames
