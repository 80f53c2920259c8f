"""Launch parameters, chosen on an H100 with `benchmarks/tune.py`.

"Wide" is for tensors whose ticks lie side by side in memory, and "narrow" for those whose cells do.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


class Slabs(NamedTuple):
    """How a scatter is cut up: see `schedule`."""

    wires: int
    piece: int
    lanes: int
    depth: int


class Sweep(NamedTuple):
    slabs: Slabs
    columns: int
    unroll: int
    warps: int
    registers: int  # Left alone, the assembler saves on these, and has fewer loads under way.


class Walk(NamedTuple):
    rows: int
    columns: int
    unroll: int
    warps: int


GATHER = {"wide": Tile(16, 128, 4), "narrow": Tile(128, 16, 4)}

# By layout, and by whether the values go to one plane or to several.
SCATTER = {
    ("wide", False): Sweep(Slabs(0, 131072, 4, 128), 128, 4, 4, 128),
    ("wide", True): Sweep(Slabs(14, 640, 32, 128), 128, 8, 32, 64),
    ("narrow", False): Sweep(Slabs(0, 32768, 32, 128), 4, 8, 4, 128),
    ("narrow", True): Sweep(Slabs(20, 1536, 128, 64), 4, 8, 4, 128),
}

# The inputs and results for which a scatter has the registers to be unrolled in full.
LIGHT = 3

PAIR = {"sum": Walk(8, 128, 4, 8), "extremes": Walk(32, 32, 8, 8)}
