"""Launch parameters. `benchmarks/tune.py` times the alternatives.

"Wide" is for tensors whose ticks lie side by side in memory, and "narrow" for those whose cells do.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


class Slabs(NamedTuple):
    """How a scatter is cut up: see `schedule`."""

    chunk: int
    piece: int
    lanes: int
    depth: int


class Sweep(NamedTuple):
    slabs: Slabs
    columns: int
    unroll: int
    warps: int


class Walk(NamedTuple):
    rows: int
    columns: int
    unroll: int
    warps: int


GATHER = {"wide": Tile(16, 128, 4), "narrow": Tile(128, 8, 4)}

# By layout, and by whether the values go to one plane or to several.
SCATTER = {
    ("wide", False): Sweep(Slabs(65536, 65536, 8, 128), 128, 4, 4),
    ("wide", True): Sweep(Slabs(16384, 512, 16, 64), 64, 4, 8),
    ("narrow", False): Sweep(Slabs(32768, 32768, 128, 64), 8, 4, 4),
    ("narrow", True): Sweep(Slabs(32768, 8192, 128, 64), 4, 4, 4),
}

PAIR = {"sum": Walk(8, 128, 4, 8), "extremes": Walk(8, 64, 4, 4)}
