"""From a function to its fused form, if a probe shows that it has one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from wirelap.projection import torch_private
from wirelap.projection.arguments import Values
from wirelap.projection.backends import accumulator
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.fusing.fused import Fused
from wirelap.projection.cellwise.fusing.outline import Outline, Place
from wirelap.projection.cellwise.fusing.probe import Probe, apart, check_against, probed
from wirelap.projection.cellwise.fusing.translating import translated
from wirelap.projection.cellwise.replay import nodes_of

_log = logging.getLogger("wirelap")

REMEMBERED = 64
# The devices on which a kernel is checked at every call. On others the check would be a wait.
CHECKED_ALWAYS = ("cpu",)

# By outline: a translation, where its constants are, and which storages are the function's own;
# or why there is none.
_known: dict[object, tuple[Callable[..., Fused], list[Any], list[bool]] | str] = {}
# By function and arithmetic: why its one check failed, or nothing.
_verdicts: dict[object, str] = {}


def _joined(constants: Sequence[Tensor | float], like: Tensor) -> Tensor:
    """Fills, since a copy from the host would wait for a GPU, and cannot be part of its graph."""
    parts = [
        x.flatten()
        if isinstance(x, Tensor) and x.device == like.device
        else like.new_full((1,), float(x), dtype=torch.float64)
        for x in (*constants, 0.0)
    ]
    return torch.cat(parts).to(accumulator(like.dtype))


def _recalled(probe: Probe, dim: int) -> tuple[Fused, list[StorageWeakRef]]:
    """The fused function, and the memory that the probe's call of it took."""
    outline = Outline(probe)
    key = dim, outline.key
    if len(_known) > REMEMBERED:
        del _known[next(iter(_known))]
    if isinstance(found := _known.get(key), str):
        raise Unfusable(found)
    if found is not None:
        make, places, own = found
        constants = [outline.tensor(x) if isinstance(x, Place) else x for x in places]
    else:
        try:
            with torch.device("cpu"):
                make, constants, storages = translated(probe, dim)
        except Unfusable as error:
            _known[key] = str(error)
            raise
        places = [outline.place(x) if isinstance(x, Tensor) else x for x in constants]
        own = [storage in storages for storage in outline.storages]
        if None not in places:  # as it would be if following the probe had computed a constant
            _known[key] = make, places, own
    gradients = probe.gradients[len(probe.arguments) :]
    parameters = [x for x, its in zip(probe.parameters, gradients, strict=True) if its is not None]
    fused = make(constants=_joined(constants, probe.arguments[0]), parameters=parameters)
    return fused, [storage for storage, mine in zip(outline.storages, own, strict=True) if mine]


def _check_once(fn: Callable[..., Values], probe: Probe, fused: Fused) -> None:
    # Such a backward may work through pointers, and one check misses that if it gives 0 today.
    require(not any(map(torch_private.custom, nodes_of(probe.results))), "it has a custom Function")
    key = getattr(fn, "__code__", type(fn)), fused.forward, fused.backward
    if key not in _verdicts:
        try:
            check_against(probe, fused)
            _verdicts[key] = ""
        except Unfusable as error:
            _verdicts[key] = str(error)
    require(not _verdicts[key], _verdicts[key])


def _checked(fn: Callable[..., Values], examples: Sequence[Tensor], dim: int) -> Fused:
    probe, device = probed(fn, examples), examples[0].device.type
    with torch.no_grad(), torch.autocast(device, enabled=False):
        fused, storages = _recalled(probe, dim)
    if device in CHECKED_ALWAYS:
        check_against(probe, fused)
    else:
        _check_once(fn, probe, fused)
    del probe
    require(all(storage.expired() for storage in storages), "it keeps a tensor")
    return fused


def fuse(fn: Callable[..., Values], examples: Sequence[Tensor], dim: int) -> Fused | None:
    """`examples` are the arguments for two cells. None means that torch must run `fn`."""
    try:
        with apart(examples[0].device.type):
            return _checked(fn, examples, dim)
    except Exception as error:  # If the fault is `fn`'s own, torch's run will raise it again.
        _log.info("cellwise does not fuse its function: %s", str(error))
        return None
