"""The CPU backend: what `backends.Backend` asks for, as vectorised Numba kernels.

    cells/         gather, scatter and softmax, which stream cell tensors
    coincidence/   the coincidence, which walks runs of cells
    route.py       the gradient of an amax, to its winners
    active.py      the list of pairs whose three rows are hit, and searches of it
    neighbors.py   the edges between those pairs
    solving.py     the Imager's iterations
    codegen.py     the arithmetic of a fused `cellwise` function; `random_bits.py` draws its dropout
    fused.py       that arithmetic in one loop with its gather and scatter (`fused_loop.py`)

They are made from `simd.py` and `loads.py` (vectors), `tiles.py` and `memory.py` (tensors as
kernels see them) and `threads.py`. Start with docs/kernels.md, which defines the words.
"""

# Most of these imports are the backend's functions.
# ruff: noqa: F401
# mypy: implicit-reexport

from typing import Any

from torch import Tensor

from wirelap.projection.backends.cpu.active import active, search
from wirelap.projection.backends.cpu.cells.gather import combine_gradient, dot, gather
from wirelap.projection.backends.cpu.cells.scatter import scatter
from wirelap.projection.backends.cpu.cells.softmax import exponentials, moments, softmax_gradient
from wirelap.projection.backends.cpu.codegen import run_steps
from wirelap.projection.backends.cpu.coincidence.extremes import extreme_values, fill_extremes
from wirelap.projection.backends.cpu.coincidence.max_plus import fill_noting, sum_gradient
from wirelap.projection.backends.cpu.coincidence.sums import fill_sums, pair
from wirelap.projection.backends.cpu.coincidence.winners import product_gradient, winning_rows
from wirelap.projection.backends.cpu.fused import project_steps
from wirelap.projection.backends.cpu.memory import fresh
from wirelap.projection.backends.cpu.neighbors import near
from wirelap.projection.backends.cpu.random_bits import random_bits
from wirelap.projection.backends.cpu.route import route
from wirelap.projection.plan import Plan

NARROW = True


def pair_extremes(plan: Plan, frame: Tensor, winners: bool, combine: str = "prod") -> Tensor:
    return (winning_rows if winners else extreme_values)(plan, frame, combine == "sum")


def mp2_and_mp3(
    plan: Plan, frame: Tensor, reduce: str, combine: str, noted: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Both are written while their tile is in the cache."""
    mp2, first = fresh(frame, plan.size, frame.dtype)
    mp3, second = fresh(frame, plan.size, frame.dtype)
    if noted is not None:
        fill_noting(plan, frame, first, second, noted)
    elif reduce == "amax":
        fill_extremes(plan, frame, first, second, combine == "sum")
    else:
        fill_sums(plan, frame, first, second)
    return mp2, mp3


def coincidence_gradient(
    plan: Plan, frame: Tensor, to_mp2: Any, to_mp3: Any, combine: str, noted: Any
) -> Tensor:
    if combine == "sum":
        return sum_gradient(plan, frame, to_mp2, to_mp3, noted)
    return product_gradient(plan, frame, to_mp2, to_mp3)
