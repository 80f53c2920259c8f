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


GATHER = {"wide": Tile(16, 128, 4), "narrow": Tile(512, 4, 4)}

# By layout, and by whether the values go to one plane or to several.
SCATTER = {
    ("wide", False): Sweep(Slabs(131072, 131072, 4, 128), 128, 4, 4),
    ("wide", True): Sweep(Slabs(16384, 512, 64, 128), 32, 4, 16),
    ("narrow", False): Sweep(Slabs(65536, 65536, 32, 128), 4, 8, 4),
    ("narrow", True): Sweep(Slabs(32768, 2048, 128, 64), 4, 8, 4),
}

PAIR = {"sum": Walk(8, 128, 4, 8), "extremes": Walk(32, 32, 8, 8)}
