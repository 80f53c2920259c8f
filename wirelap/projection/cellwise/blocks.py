"""How `cellwise` cuts the cells into blocks, and how long each block is."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from wirelap.projection.plan import Plan, planned

# Fusing costs a second of compiling, so it is tried only from this many cells, and this many
# elements in one plane of all the cells.
FUSE_CELLS, FUSE_ELEMENTS = 1024, {"cpu": 2**13, "cuda": 2**24}
# The elements from which a job that is not fused is slow enough to warn of.
WARN_ELEMENTS = 2**21

# The elements in each argument of `fn`. On a CPU, few enough for a small network to stay in the
# cache. A GPU needs far more to hide its launches, and so does a compiler, which unrolls the loop.
CPU_BLOCK, LARGE_BLOCK = 2**18, 2**24
# The elements in all the arguments and results of a fused `fn`, which has no other tensors.
FUSED_BLOCK, FUSED_GPU_BLOCK = 2**22, 2**29
# A block starts by copying its rows of the frame. With this many cells, that takes little time.
FUSED_CELLS = 8192
# The most blocks, since the index of each takes a few kB to keep.
MOST = 16384


def block_length(cells: int, per_cell: int, elements: int) -> int:
    """The cells that have up to `elements`: a power of two, so that few sets are ever planned."""
    length = 1
    while length < cells and (2 * length * max(1, per_cell) <= elements or length * MOST < cells):
        length *= 2
    return length


def fused_length(cells: int, per_cell: int, on_cpu: bool) -> int:
    if not on_cpu:
        return block_length(cells, per_cell, FUSED_GPU_BLOCK)
    # With many ticks, a block outgrows the cache rather than spend its time on copying rows.
    roomy = min(block_length(cells, per_cell, LARGE_BLOCK), FUSED_CELLS)
    return max(block_length(cells, per_cell, FUSED_BLOCK), roomy)


def _renumbered(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    if size > index.numel():
        rows, local = index.unique(return_inverse=True)
        return rows.long(), local
    used = index.flatten().bincount(minlength=size) > 0  # which is 3 to 20 times as fast as that
    places = used.cumsum(0, dtype=torch.int32) - 1
    return used.nonzero()[:, 0], places.index_select(0, index.flatten()).view_as(index)


def compact_blocks(plan: Plan, length: int) -> list[tuple[Tensor, Plan]]:
    """For each block of cells, the rows that it touches and its index into those.

    A block then works on a frame of its own rows, so a small one does not pay for the others.
    """
    pieces = (_renumbered(piece.int(), plan.size) for piece in plan.index.split(length, 1))
    return [(rows, planned(local, len(rows))) for rows, local in pieces]


def pieces_of(features: Tensor | None, weights: Tensor | None, length: int) -> Iterator[list[Any]]:
    """Each block's features and weights."""
    # One split, because the backward of each separate slice would fill a whole tensor.
    split = [None if x is None else x.split(length, d) for d, x in enumerate((features, weights))]
    for number in count():
        yield [None if pieces is None else pieces[number] for pieces in split]
