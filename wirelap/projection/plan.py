"""A checked index, which kernels may trust, and a cache of whatever they derive from it.

The index is (K, N): for each of N cells, its row of the frame in each of K planes. One of those K x
N numbers is an *entry*. `planned` checks an index and copies it into a `Plan`. torch's tracers can
follow only tensors and numbers, so operations pass `Entries`, and `plan_of` finds the plan again.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from wirelap.errors import InputError

# Rows and entries are numbered in int32, which halves the memory that kernels read for them.
LIMIT = 2**31 - 1


class Entries(NamedTuple):
    """Some planes and cells of an index, in a form that torch's tracers can follow.

    The entry (k, cell) has the number `cell * K + k`, both counted within these ranges.
    """

    rows: Tensor  # (K, N), the whole index
    size: int
    first_plane: int
    planes: int
    first_cell: int
    cells: int
    portable: bool = False  # whether to use only torch's own operators, for export

    @property
    def span(self) -> Sequence[Any]:
        """The numbers above, as the operators take them."""
        return self[1:6]

    @property
    def plan(self) -> Plan:
        return plan_of(self.rows, self.span)

    def of_planes(self, start: int, stop: int) -> Entries:
        return Entries(self.rows, self.size, self.first_plane + start, stop - start, *self[4:])

    def of_plane(self, k: int) -> Entries:
        return self.of_planes(k, k + 1)

    def of_cells(self, start: int, stop: int) -> Entries:
        return self._replace(first_cell=self.first_cell + start, cells=stop - start)


def entries_of(index: Tensor, span: Sequence[int]) -> Entries:
    """Put together again the `Entries` that were passed to torch as `rows` and `span`."""
    size, first_plane, planes, first_cell, cells = span
    return Entries(index, size, first_plane, planes, first_cell, cells)


class Plan:
    """A (K, N) index whose values are known to lie in [0, size). Nothing may change it."""

    def __init__(self, index: Tensor, size: int, planes: int, cells: int) -> None:
        self.index, self.size, self.planes, self.cells = index, size, planes, cells
        self._derived: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return planned, (self.index.int(), self.size)  # torch cannot pickle uint16

    @property
    def entries(self) -> Entries:
        return Entries(self.index, self.size, 0, self.planes, 0, self.cells)

    def derived[Derived](self, make: Callable[..., Derived], *options: Hashable) -> Derived:
        """Return `make(self, *options)`, computed on first use."""
        key = (make, *options)
        if key not in self._derived:
            with torch.inference_mode(False):  # Training may use the result later.
                made = make(self, *options)
            if self.index.is_cuda:  # Another stream may use its tensors next.
                torch.cuda.current_stream(self.index.device).synchronize()
            self._derived.setdefault(key, made)
        result: Derived = self._derived[key]
        return result


# A plan goes to another process as a copy. torch would send its index through shared memory, which
# fails for a temporary tensor, and moves a lasting one from under the kernels' views of it.
ForkingPickler.register(Plan, lambda plan: (pickle.loads, (pickle.dumps(plan),)))

# The plans in use: by the memory of their index, and, which is quicker, by the tensor itself.
_alive: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()
_owners: WeakValueDictionary[int, Plan] = WeakValueDictionary()


def _identity(index: Tensor, size: int) -> Hashable:
    return index.data_ptr(), index.device, index.shape, index.stride(), index.dtype, size


def planned(index: Tensor, size: int) -> Plan:
    """Check a (K, N) integer tensor, and copy it into a plan of the narrowest type."""
    if not 0 <= size <= LIMIT:
        raise InputError(f"size must be from 0 to {LIMIT:,}, not {size:,}")
    if index.numel() > LIMIT:
        raise InputError(f"the index has {index.numel():,} entries; the limit is {LIMIT:,}")
    with torch.inference_mode(False):
        # torch has no minimum of its wider unsigned types.
        signed = index if index.dtype.is_signed else index.long()
        if index.numel() and not 0 <= int(signed.min()) <= int(signed.max()) < size:
            k, cell = ((signed < 0) | (signed.long() >= size)).nonzero()[0].tolist()
            raise InputError(
                f"index {index[k, cell].item()} (plane {k}, cell {cell}) is out of range "
                f"for {size} rows; it must be a row in [0, {size}), not a channel ID"
            )
        dtype = torch.uint16 if size <= 2**16 else torch.int32
        narrow = index.to(dtype, copy=True, memory_format=torch.contiguous_format)
    plan = Plan(narrow, size, *narrow.shape)
    _alive[_identity(narrow, size)] = _owners[id(narrow)] = plan
    return plan


def cut(index: Tensor, span: Sequence[int]) -> Tensor:
    """The part of an index that `Entries.span` names."""
    _, first_plane, planes, first_cell, cells = span
    return index.narrow(0, first_plane, planes).narrow(1, first_cell, cells)


def _part(plan: Plan, *span: int) -> Plan:
    index = cut(plan.index, span).contiguous()
    return Plan(index, plan.size, *index.shape)


def plan_of(index: Tensor, span: Sequence[int]) -> Plan:
    """Find the plan behind an operator's arguments.

    An index that no plan owns, such as one from an exported graph, is checked and planned afresh.
    """
    (size, _, planes, _, cells), plan = span, _owners.get(id(index))
    if plan is None or plan.size != size:  # A tracer passes another view of the same memory.
        plan = _alive.get(_identity(index, size)) or planned(index, size)
    if planes == plan.planes and cells == plan.cells:
        return plan
    return plan.derived(_part, *span)
