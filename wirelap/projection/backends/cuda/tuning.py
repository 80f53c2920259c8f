"""The sizes that kernels are launched with, chosen on an H100 by `benchmarks/tune.py`.

"wide" is for tensors whose ticks lie side by side in memory, and "narrow" for those whose cells do.
A warp is 32 threads. `unroll` is how many loads a thread starts before it waits for the first.
"""

from typing import NamedTuple


class Gather(NamedTuple):
    """A tile of `cells/to_cells.py`."""

    rows: int
    columns: int
    warps: int


class Slabs(NamedTuple):
    """How a scatter is cut up; `cells/plan.py` explains the words."""

    wires: int  # that a piece spans
    piece: int  # the most cells in a piece
    lanes: int  # segments in a slab
    depth: int  # the most entries in a segment


class Scatter(NamedTuple):
    """A launch of `cells/to_rows.py`."""

    slabs: Slabs
    columns: int
    unroll: int
    warps: int
    registers: int  # for a thread; unasked, the assembler uses fewer, and so starts fewer loads


class Pair(NamedTuple):
    """The rows and columns that one program of `coincidence/` takes."""

    rows: int
    columns: int
    unroll: int
    warps: int


GATHER = {"wide": Gather(16, 128, 4), "narrow": Gather(128, 16, 4)}

# By layout, and by whether the values go to several planes.
SCATTER = {
    ("wide", False): Scatter(Slabs(0, 131072, 4, 128), 128, 4, 4, 128),
    ("wide", True): Scatter(Slabs(14, 640, 32, 128), 128, 8, 32, 64),
    ("narrow", False): Scatter(Slabs(0, 32768, 32, 128), 4, 8, 4, 128),
    ("narrow", True): Scatter(Slabs(20, 1536, 128, 64), 4, 8, 4, 128),
}

# A scatter with more inputs and results than this lacks the registers to be unrolled in full.
LIGHT = 3

PAIR = {"sum": Pair(8, 128, 4, 8), "extremes": Pair(32, 32, 8, 8)}
