"""Gather and scatter through an index that is planned once."""

from wirelap.projection.active import ActiveCells
from wirelap.projection.export import portable
from wirelap.projection.index import PersistentIndex
from wirelap.projection.ops.coincidence import Coincidence
from wirelap.projection.ops.step import step
from wirelap.projection.projector import Projector

__all__ = ["ActiveCells", "Coincidence", "PersistentIndex", "Projector", "portable", "step"]
