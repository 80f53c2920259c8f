"""Moves tensors between a detector's channels and its cells, through an index planned once.

A call passes down through these modules, each of which imports only later ones:

    projector, active, index    the classes that users hold
    cellwise/                   a user's function of each cell, run in blocks
    arguments                   checks each tensor, and folds it to three axes
    ops/                        each operation and its derivatives, composed of primitives
    operators                   the primitives, registered with torch
    backends/                   the kernels that compute them
    plan                        the checked index, and what the kernels derive from it
    inputs, torch_private       NumPy arrays as tensors; torch's private names
"""

from wirelap.projection.active import ActiveCells
from wirelap.projection.coincidence import Coincidence
from wirelap.projection.index import PersistentIndex, portable
from wirelap.projection.ops.step import step
from wirelap.projection.projector import Projector

__all__ = ["ActiveCells", "Coincidence", "PersistentIndex", "Projector", "portable", "step"]
