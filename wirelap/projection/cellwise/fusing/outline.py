"""A probe without its values. Probes of one outline have one translation."""

from typing import Any, NamedTuple

from torch import ScriptObject, Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from wirelap.projection.cellwise.fusing.following import memory_of
from wirelap.projection.cellwise.fusing.probe import Probe


class Place(NamedTuple):
    """Where a tensor lies in the memory of a probe."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Outline:
    """Numbers the storages in the order in which the probe names them."""

    def __init__(self, probe: Probe) -> None:
        self._numbers: dict[tuple[StorageWeakRef, object], int] = {}
        self._tensors: list[Tensor] = []
        self._first: dict[StorageWeakRef, int] = {}
        self.key = self._described(probe)

    def _described(self, item: Any) -> object:
        if isinstance(item, Tensor):
            memory = memory_of(item)
            if (memory, item.dtype) not in self._numbers:
                self._numbers[memory, item.dtype] = len(self._tensors)
                self._tensors.append(item)
            first = self._first.setdefault(memory, len(self._first))
            return first, self.place(item), item.dtype, item.device
        if isinstance(item, ScriptObject):  # such as the profiler's handle, which is always new
            return ScriptObject
        if isinstance(item, dict):
            item = list(item.items())
        if isinstance(item, list | tuple):
            return tuple([self._described(x) for x in item])
        # 0.0 equals -0.0, 0 and False, and NaN nothing.
        return type(item), item.hex() if isinstance(item, float) else item

    @property
    def storages(self) -> list[StorageWeakRef]:
        return list(self._first)

    def place(self, tensor: Tensor) -> Place | None:
        """None if the probe has no tensor in that memory."""
        number = self._numbers.get((StorageWeakRef(tensor.untyped_storage()), tensor.dtype))
        if number is None:
            return None
        return Place(number, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def tensor(self, place: Place) -> Tensor:
        return self._tensors[place.storage].detach().as_strided(*place[1:])
