"""Compiling a user's function of the cells into one kernel, and its backward into another.

Torch runs a function one operator at a time, and each writes its result to memory. Most functions
of the cells, though, do the same short sum for every *column*: one cell at one tick of one sample,
with all its features. A kernel can do that sum in registers.

`fuse` is given the tape of the function on two cells, and adds the tape of its backward. It then
works out how each element of the results follows from the arguments (`shadow.py`, with
`rules.py` for what each operator computes). If all the columns get the same arithmetic,
`translate.py` lists that as steps, which the backend compiles; `kernel.py` calls the result.
`dropout.py` supplies its random numbers. Anything else raises `Unfusable`, and torch runs it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection import torch_private
from wirelap.projection.backends import accumulator
from wirelap.projection.backends.steps import require
from wirelap.projection.cellwise.fusing.kernel import Fused
from wirelap.projection.cellwise.fusing.translate import Probe, Translation, translated
from wirelap.projection.cellwise.job import irregular
from wirelap.projection.cellwise.recording import Recording, planes_given
from wirelap.projection.cellwise.tape import Place, once, places_in, rerun, tensors_at
from wirelap.projection.nested import tree_leaves

# The devices on which a kernel is checked at every call. On others the check would be a wait.
CHECKED_ALWAYS = ("cpu",)


class _Earlier:
    """What was found about a function's backward, in a call that had the same forward."""

    findings: tuple[Probe, Translation] | None = None


def _with_backward(recording: Recording) -> Probe:
    """Differentiate the recorded call, with the tape still rolling."""
    tape, (results, _) = recording.tape, recording.places
    require(tape.complete, "it uses a special kind of tensor or operator")
    floating = all(x.dtype.is_floating_point and all(x.shape) for x in results)
    require(floating and len({(x.shape, x.dtype) for x in results}) == 1, "its results differ")
    seeds = [irregular(x, start) for start, x in enumerate(tensors_at(results, tape.memory))]
    forward, tape.guarded = len(tape.calls), False
    # A GPU's own thread would let go of the tensors at a time of its choosing.
    with torch.autograd.set_multithreading_enabled(False), tape.rolling():
        gradients = recording.gradients(seeds, recording.saved)
    require(tape.complete, "its backward uses a special kind of tensor or operator")
    return Probe(
        tape.arguments,
        planes_given(recording.values),
        results,
        tape.places(seeds),
        tape.places(gradients),
        forward,
        len(tape.calls),
        len(tape.memory),
    )


def _follows_from_forward(probe: Probe, recording: Recording) -> bool:
    """Whether backward read only its seeds and what autograd had saved, and asked for no value."""
    calls = recording.tape.calls[probe.forward_end : probe.backward_end]
    known = {x.storage for x in places_in((probe.seeds, recording.places[1]))}
    for call in calls:
        read, made = ({x.storage for x in places_in(part)} for part in (call[1:3], call.result))
        if not (made and read <= known):
            return False
        known |= made
    return True


def _joined(constants: Sequence[Tensor | float], like: Tensor) -> Tensor:
    """All the constants in one tensor. Numbers are filled in, since a copy would wait for a GPU."""
    parts = [
        x.flatten()
        if isinstance(x, Tensor) and x.device == like.device
        else like.new_full((1,), float(x), dtype=torch.float64)
        for x in (*constants, 0.0)
    ]
    return torch.cat(parts).to(accumulator(like.dtype))


def _kernel(recording: Recording, probe: Probe, found: Translation, like: Tensor) -> Fused:
    memory = found.literals | recording.tape.memory
    if found.prelude:
        rerun(found.prelude, [], memory)
    constants: list[Any] = [
        tensors_at(x, memory) if type(x) is Place else x for x in found.constants
    ]
    pairs = zip(recording.parameters, probe.gradients[len(probe.arguments) :], strict=True)
    leaves = {x: x.detach().requires_grad_() for x, gradient in pairs if gradient is not None}
    return found.make(constants=_joined(constants, like), parameters=leaves)


def _close(ours: list[Tensor], theirs: list[Tensor], share: float) -> bool:
    """Whether each tensor is within a share of its counterpart's largest finite size."""
    sizes = np.array([x.numel() for x in theirs if x.numel()])
    with torch.no_grad():
        joined = torch.cat([x.flatten().to(ours[0].device) for x in ours + theirs])
    a, b = joined.double().numpy(force=True).reshape(2, -1)
    largest = np.maximum.reduceat(np.where(np.isfinite(b), abs(b), 0), sizes.cumsum() - sizes)
    with np.errstate(all="ignore"):
        near = abs(a - b) <= (share * largest + 1e-6).repeat(sizes)
    return bool((near | (a == b) | (a != a) & (b != b)).all())


def _check(fused: Fused, recording: Recording, examples: list[Tensor], probe: Probe | None) -> None:
    """Require that the kernels give what torch did. A tape misses what is done through pointers.

    Without a probe, only forward is compared.
    """
    tape = recording.tape
    theirs = [x for x in tree_leaves(recording.values) if x is not None]
    with torch.set_grad_enabled(probe is not None and torch.is_grad_enabled()):
        arguments = *map(fused.source.arranged, examples[:3]), *examples[3:]
        values = fused.again(0, False, *arguments, words=fused.masks.of_torch(tape))
    ours = [x for x in tree_leaves(values) if x is not None]
    if probe is not None and any(probe.gradients):
        seeds, gradients = tensors_at((probe.seeds, probe.gradients), tape.memory)
        sources = [*examples, *map(fused.parameters.get, recording.parameters)]
        wanted: list[Any] = [x for x, place in zip(sources, probe.gradients, strict=True) if place]
        ours += torch.autograd.grad(ours, wanted, seeds)
        theirs += [x for x in gradients if x is not None]
    narrow = any(x.itemsize == 2 for x in tape.types)
    require(_close(ours, theirs, 0.1 if narrow else 0.01), "it does more than its operators show")


def fuse(recording: Recording, examples: list[Tensor], dim: int, identity: object) -> Fused:
    """The kernels for a function that was recorded on copies of `examples`, which are two cells.

    `identity` tells one function from another that has the same operators.
    """
    device, tape = examples[0].device.type, recording.tape
    authors = set(map(torch_private.author, recording.nodes)) - {""}
    # Where only torch's own code runs in backward, the same forward has the same backward. To tape
    # and check that again would be a third of a small training step.
    forms = planes_given(recording.values), tape.places(recording.parameters)
    native = not (authors or recording.hooked)
    earlier = once((identity, dim, recording.key, forms), _Earlier) if native else _Earlier()
    with torch.autocast(device, enabled=False):
        if earlier.findings:
            fused = _kernel(recording, *earlier.findings, examples[0])
            if device in CHECKED_ALWAYS:
                _check(fused, recording, examples, None)
            return fused
        probe = _with_backward(recording)
        with torch.no_grad(), torch.device("cpu"):
            found = once((dim, probe, tape.key), lambda: translated(tape, probe, dim))
        fused = _kernel(recording, probe, found, examples[0])
        check = partial(_check, fused, recording, examples, probe)
        if device in CHECKED_ALWAYS:
            check()
        else:
            # Such a backward may work through pointers, which one check misses if it gives 0 today.
            require(authors <= {"wirelap"}, "it has a custom Function")
            once((identity, fused.forward, fused.backward), check)
    if _follows_from_forward(probe, recording):
        earlier.findings = probe, found
    return fused
