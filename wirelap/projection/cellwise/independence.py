"""Refusing a function whose result would depend on how the cells are cut into blocks.

The test is by behaviour. `fn` is called on a few dozen made-up cells, and again on some of them
alone; each cell must get the same result both times. `cellwise` runs this once for each distinct
tape of operators, so a training loop pays for it in its first step only.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from wirelap.errors import InputError
from wirelap.projection import torch_private
from wirelap.projection.cellwise.job import Job, irregular
from wirelap.projection.cellwise.tape import Tape, by_name, places_in
from wirelap.projection.nested import tree_leaves, tree_map_only
from wirelap.projection.torch_private import signature

_CELLS, _SUBSETS = 67, ([2, 3], [40, 11, 25])

# The arguments with which an operator that does more than draw is told not to draw.
_SWITCHES = {"train": False, "training": False, "dropout_p": 0.0, "dropout": 0.0}

_MIXES = (
    "fn must treat each cell on its own, but a cell's result changes with the other cells in its "
    "block, or from one call to the next. Look for a group, instance or batch norm (use LayerNorm "
    "or RMSNorm over the features); a reduction, softmax, attention or convolution along the cells "
    "(name the other axes, or do it outside cellwise); the number of cells, as in numel() or "
    "len(); a counter; or random numbers that are not torch's"
)
_REMEMBERS = (
    "fn keeps state: it uses a tensor that its previous call computed, so that tensor would be "
    "updated once for each block of cells. Update it outside cellwise"
)


class _Steady(Tape):
    """Runs a function with constants in place of its random numbers, so that calls compare."""

    spared: object = None  # a request that gets real numbers, the same in every call

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = tree_map_only(nn.Parameter, _without_zeros, args)
        if not signature(op).random:
            return op(*args, **kwargs)
        named = by_name(op, args, kwargs)
        if off := {name: _SWITCHES[name] for name in signature(op).arguments if name in _SWITCHES}:
            return op(**named | off)
        result = super().run(op, args, kwargs)
        self.draws[-1].rewind()
        for x in tree_leaves(result) if self.requests[-1] != self.spared else ():
            x.fill_(0.75 if x.is_floating_point() else x.dtype == torch.bool)
        return result


def _without_zeros(parameter: Tensor) -> Tensor:
    """A last layer that starts at zero would hide whatever comes before it."""
    if not (parameter.is_floating_point() and torch_private.ordinary([parameter])):
        return parameter
    return parameter.clone().add_(irregular(parameter).abs() * (parameter == 0))


def differ(a: Tensor, b: Tensor, precision: float) -> bool:
    """Whether more than rounding tells them apart, which may also tip the odd comparison."""
    if a.shape != b.shape:
        return True
    if not a.numel():
        return False
    slack = precision**0.5 * b.nan_to_num(0, 0, 0).abs().max()
    same = ((a - b).abs() <= slack) | (a == b) | (a.isnan() & b.isnan())
    found = (~same).sum() > 0.02 * ((a != 0) | (b != 0)).sum()
    return bool(torch.func.debug_unwrap(found).any())  # Under vmap there is one for each sample.


def precision_of(tape: Tape, device: torch.device) -> float:
    """The relative rounding error of the coarsest type that a tape computes in."""
    results = places_in(tuple(call.result for call in tape.calls))
    types = {x.dtype for x in results if x.dtype.is_floating_point}
    if torch.float32 in types and (
        device.type != "cpu" or torch.get_float32_matmul_precision() != "highest"
    ):
        types.add(torch.float16)  # as fine as TensorFloat-32
    return max([torch.finfo(dtype).eps for dtype in types], default=0.0)


def _called(job: Job, examples: Sequence[Tensor], spared: object) -> tuple[list[Tensor], Tape]:
    """The results, as (before, cells, after)."""
    tape, cells = _Steady(), examples[0].shape[job.dim]
    tape.spared = spared
    with tape.rolling():
        values = job.fn(*(x.clone() for x in examples))
    sources, _ = job.sources(job.entries.of_cells(0, cells), values)
    return [source.values.detach() for source in sources], tape


def check_independence(job: Job) -> set[object]:
    """Raise `InputError` unless `job.fn` treats each cell on its own, and keeps no state.

    Return its requests for random numbers that all the cells share.
    """
    shared = set()
    for request in _compared(job):
        with suppress(InputError):  # as if each cell takes its own row of a table of fixed size
            _compared(job, spared=request)
            shared.add(request)
    return shared


def _compared(job: Job, spared: object = None) -> set[object]:
    """The test itself. Return the requests that were the same for any number of cells."""
    examples = job.examples(_CELLS)
    whole, tape = _called(job, examples, spared)
    precision, common = precision_of(tape, job.frame.device), set(tape.requests)
    for subset in _SUBSETS:
        chosen = torch.tensor(subset, device=job.frame.device)
        planes = [x.index_select(job.dim, chosen) for x in examples[:3]]
        earlier = {tape.memory[number] for number in tape.own}
        part, tape = _called(job, [*planes, *(x[chosen] for x in examples[3:])], spared)
        # What the first of these calls made may be a cache, which later ones merely read.
        if subset is _SUBSETS[-1] and not earlier.isdisjoint(tape.memory.values()):
            raise InputError(_REMEMBERS)
        if len(part) != len(whole) or any(
            differ(a, b[:, chosen], precision) for a, b in zip(part, whole, strict=True)
        ):
            raise InputError(_MIXES)
        common.intersection_update(tape.requests)
    return common


def check_modules(fn: Callable[..., Any]) -> None:
    """The little that can be told while a compiler is tracing, when tensors have no values."""
    norms = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    for module in fn.modules() if isinstance(fn, nn.Module) else ():
        if isinstance(module, norms) and (module.training or module.running_mean is None):
            raise InputError(_MIXES)
