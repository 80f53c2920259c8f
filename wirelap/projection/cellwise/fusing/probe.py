"""One recorded run of a function and of its backward, on a few cells."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.projection import torch_private
from wirelap.projection.arguments import FLOATS, Values
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.fusing.fused import Fused
from wirelap.projection.cellwise.fusing.tape import Call, recording
from wirelap.projection.cellwise.norms import NoBatchNorm
from wirelap.projection.cellwise.replay import parameters_of

# Recording sets flags of torch's that all threads share.
_ONE_AT_A_TIME = RLock()


class Probe(NamedTuple):
    arguments: list[Tensor]
    parameters: list[Tensor]
    given: list[bool] | None  # which planes have a result; None if they share one
    results: list[Tensor]
    seeds: list[Tensor]  # the gradients that were given to the results
    gradients: list[Tensor | None]  # of the arguments, then of the parameters
    forward: list[Call]
    backward: list[Call]


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    # With hooks, autograd leaves this check to them.
    require(saved[0]._version == saved[1], "it overwrites a tensor that its backward needs")
    return saved[0]


@contextmanager
def apart(device: str) -> Iterator[None]:
    """Keep a probe from disturbing what surrounds it, such as a checkpoint or another thread."""
    tracked, cast = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
    with (
        _ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.set_grad_enabled(tracked),
        # A GPU's own thread would let go of the probe's tensors at a time of its choosing.
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device, torch.get_autocast_dtype(device), cast, cache_enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), x._version), _unchanged),
    ):
        yield


def _listed(values: Values) -> list[Tensor]:
    items = [x for x in values if x is not None] if isinstance(values, list | tuple) else [values]
    tensors = [x for x in items if isinstance(x, Tensor) and x.dtype in FLOATS and x.numel()]
    alike = len(tensors) == len(items) and len({(x.shape, x.dtype) for x in tensors}) == 1
    require(alike, "its results are not alike")
    return tensors


def _gradients(
    results: list[Tensor], sources: list[Tensor], seeds: list[Tensor]
) -> list[Tensor | None]:
    live = [i for i, result in enumerate(results) if result.requires_grad]
    if not live:
        return [None] * len(sources)
    wanted = [source for source in sources if source.requires_grad]
    outputs, grads = [results[i] for i in live], [seeds[i] for i in live]
    found = iter(torch.autograd.grad(outputs, wanted, grads, retain_graph=True, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def _irregular(like: Tensor, start: int) -> Tensor:
    """Values with no pattern, drawn without a generator, which a CUDA graph would not take."""
    places = torch.arange(like.numel(), dtype=torch.float64, device=like.device) + start / 3 + 1
    return places.square().sin().to(like.dtype).view(like.shape)


def probed(fn: Callable[..., Values], examples: Sequence[Tensor]) -> Probe:
    arguments = _copies(examples)
    for start, plane in enumerate(arguments[:3]):  # On zeros, a wrong kernel might agree.
        plane.detach().add_(_irregular(plane, start).abs() * (plane == 0))
    since = torch_private.nodes_made()
    with recording() as forward, NoBatchNorm():
        values = fn(*(x.clone() for x in arguments))  # which it may change in place
    results = _listed(values)
    if (parameters := parameters_of(results, arguments, since)) is None:
        raise Unfusable("it uses a tensor from a larger graph, or a parameter with a hook")
    seeds = [_irregular(x, start) for start, x in enumerate(results)]
    with torch.autocast(examples[0].device.type, enabled=False), recording() as backward:
        gradients = _gradients(results, [*arguments, *parameters], seeds)
    given = [x is not None for x in values] if isinstance(values, list | tuple) else None
    return Probe(arguments, parameters, given, results, seeds, gradients, forward, backward)


def check_against(probe: Probe, fused: Fused) -> None:
    """Require that the kernels give the same. A tape misses what is done through pointers."""
    # Copies, since a compiler may hold on to what it is given, and `fn` would get the blame.
    arguments, seeds = _copies(probe.arguments), _copies(probe.seeds)
    planes, features = arguments[:3], arguments[3:]
    results = _listed(fused(*map(fused.source.arranged, planes), *features))
    gradients = _gradients(results, [*arguments, *probe.parameters], seeds)
    narrow = torch.is_autocast_enabled(planes[0].device.type) or planes[0].itemsize == 2
    for a, b in zip([*results, *gradients], [*probe.results, *probe.gradients], strict=True):
        require((a is None) == (b is None), "its backward does more than its operators show")
        if a is not None and b is not None:
            slack = (0.1 if narrow else 0.01) * b.detach().nan_to_num(0, 0, 0).abs().max().item()
            same = a.allclose(b, rtol=0, atol=slack + 1e-6, equal_nan=True)
            require(same, "it does more than its operators show")
