"""`cellwise` outside any tracer: try `fn` on two cells, check it, and choose how to run it.

| `fn`                                     | Forward           | Backward               |
| ---------------------------------------- | ----------------- | ---------------------- |
| does the same arithmetic in every column | one fused kernel  | another                |
| is any other use of torch's operators    | `fn`, on a tape   | the tape               |
| computes behind their back               | `fn`, in one block | autograd's own tensors |
"""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from wirelap.projection.arguments import Layout
from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise import blocks, replay, traced
from wirelap.projection.cellwise.independence import check_independence, differ, precision_of
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.cellwise.recording import Recorded, Recording, Unrepeatable
from wirelap.projection.cellwise.tape import once, rerun, tensors_at
from wirelap.projection.torch_private import compiler_loaded

_warned: set[str] = set()


class NotFusedWarning(UserWarning):
    """A large `cellwise` is left to torch, which is several times slower than a fused kernel."""


def _warn_once(job: Job, message: str) -> None:
    slow = _large(job) and job.entries.cells * job.per_cell >= blocks.WARN_ELEMENTS
    if slow and message not in _warned:
        caller = 7 + compiler_loaded()  # of `cellwise`; `torch.compiler.disable` adds a call
        warnings.warn(message, NotFusedWarning, stacklevel=caller)
        _warned.add(message)


def _large(job: Job) -> bool:
    cells, least = job.entries.cells, blocks.FUSE_ELEMENTS.get(job.frame.device.type)
    return least is not None and cells >= blocks.FUSE_CELLS and cells * job.per_cell >= least


def _probed(job: Job, examples: list[Tensor]) -> Recording:
    try:
        return Recording(job.fn, [x.detach().clone() for x in examples], job.wanted)
    except (RuntimeError, IndexError) as error:
        error.add_note(
            "cellwise calls fn on blocks of any number of cells, here 2. A tensor with an entry "
            "for each cell must be passed as cell_features, so that it is cut alike."
        )
        raise


def _repeats(probe: Recording, examples: list[Tensor]) -> bool:
    """Whether the tape of `fn` gives the same again. It misses NumPy and pointers."""
    if not probe.differentiable:
        return True
    tape = probe.tape
    memory = {number: tape.memory[number] for number in tape.memory.keys() - tape.own}
    for place, x in zip(tape.arguments, examples, strict=True):
        memory[place.storage] = x.detach().clone().untyped_storage()
    rerun(tape.calls, tape.draws, memory)
    again, first = (sum(tensors_at(probe.places, m), ()) for m in (memory, tape.memory))
    precision = precision_of(tape, examples[0].device)
    # Bytes are the scratch space of a library, part of which it leaves unwritten.
    pairs = [(a, b) for a, b in zip(again, first, strict=True) if a.dtype != torch.uint8]
    return not any(differ((a * 1.0).real, (b * 1.0).real, precision) for a, b in pairs)


def _with_every_gradient(job: Job, probe: Recording) -> Any:
    """Fuse a function that draws as if all its gradients were wanted, or raise `Unfusable`.

    A kernel draws other numbers than torch does. A reentrant checkpoint calls without gradients and
    then with them, so both calls must choose alike, and take as many numbers from the generator.
    """
    for draw in reversed(probe.tape.draws):
        draw.rewind()
    try:
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            fn, obstacle = _prepared(replace(job, all_wanted=True))
    except (RuntimeError, Unrepeatable) as error:
        raise Unfusable(f"it draws random numbers, and its backward is unknown: {error}") from None
    require(not obstacle, obstacle)
    return fn


def _prepared(job: Job) -> tuple[Any, str]:
    """Check `fn`, and return it `Fused`; or else `Recorded`, with the reason if it was large."""
    examples = job.examples(2)
    probe = _probed(job, examples)
    recorded = Recorded(job.fn, job.wanted, shares=not probe.tape.seen_by_numpy)
    try:
        identity = getattr(job.fn, "__code__", type(job.fn))
        key = identity, job.dim, probe.key
        common, repeats = once(key, lambda: (check_independence(job), _repeats(probe, examples)))
        recorded.common = dict.fromkeys(common)
        if not repeats:
            raise Unrepeatable("it computes through NumPy or pointers, not with torch's operators")
        if job.block or not _large(job) or backend_for(job.frame.device).run_steps is None:
            return recorded, ""
        if probe.tape.draws and not (job.all_wanted or all(job.wanted)):
            return _with_every_gradient(job, probe), ""
        from wirelap.projection.cellwise.fusing import fuse  # which is slow to import

        fused = fuse(probe, examples, job.dim, identity)
    except Unfusable as reason:
        return recorded, str(reason)
    finally:
        # `fn` may have cached what it computed from its parameters, with this graph behind it.
        varying = probe.release(keep_copies=True)
    return (fused, "") if all(x.expired() for x in varying) else (recorded, "it keeps a tensor")


def run(job: Job) -> Outcome:
    """Reduce all the cells, in the fastest way that gives `fn`'s own result and gradient."""
    tracked, cells = torch.is_grad_enabled(), job.entries.cells
    # A checkpoint around the call must not see the trials, which differ when it calls again.
    hidden = saved_tensors_hooks(Tensor.detach, Tensor.detach) if tracked else nullcontext()
    try:
        # In inference mode, a tape would show other operators.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked), hidden:
            fn, obstacle = job.tried(_prepared)
        if not isinstance(fn, Recorded):
            frame = fn.source.arranged(job.layout.unfold(job.frame))
            layout = Layout(frame.shape[:2], frame.shape[3:])
            block = blocks.fused_length(cells, fn.per_cell, frame.is_cpu)
            job = replace(job, layout=layout, frame=layout.fold(frame), block=block)
            return replay.run(job, fn, replay.FUSED_TRIM)
        if obstacle:
            _warn_once(
                job,
                f"cellwise leaves its function to torch, which is 5 to 35 times slower than a "
                f"fused kernel, because {obstacle}. Pass block= if that is intended.",
            )
        elements = blocks.CPU_BLOCK if job.frame.is_cpu else blocks.LARGE_BLOCK
        block = job.block or blocks.block_length(cells, job.per_cell, elements)
        outcome = replay.run(replace(job, block=block), fn, replay.TRIM)
        del fn.fn  # The graph must not keep its closure, which may keep the graph.
        return outcome
    except Unrepeatable as reason:
        _warn_once(
            job,
            f"cellwise must keep its function's tensors for all the cells until backward, "
            f"because {reason}. To bound the memory, make that part a torch.library.custom_op.",
        )
        return traced.run(replace(job, block=cells))
