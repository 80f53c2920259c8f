"""Copies of models that run where wirelap is not installed."""

from copy import deepcopy
from typing import TypeVar

from torch import nn

from wirelap.projection.index import PersistentIndex

Model = TypeVar("Model", bound=nn.Module)


def portable(module: Model) -> Model:
    """Copy a model, with projections that use only ATen operators, over fixed blocks of cells.

    The copy can be saved with `torch.export` or `torch.jit.trace`, for any number of ticks.
    """
    copy = deepcopy(module)
    for part in copy.modules():
        if isinstance(part, PersistentIndex):
            part.register_buffer("rows", part._plan.index.int(), persistent=False)
            part._portable = True
    return copy
