"""`cellwise` outside any tracer: try `fn` on two cells, check it, and choose how to run it.

| `fn`                                     | Forward           | Backward               |
| ---------------------------------------- | ----------------- | ---------------------- |
| does the same arithmetic in every column | one fused kernel  | another                |
| is any other use of torch's operators    | `fn`, on a tape   | the tape               |
| computes behind their back               | `fn`, in one block | autograd's own tensors |

Gradients may push a function down this table. It still draws what it would have drawn without them.
"""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from wirelap.errors import InputError
from wirelap.projection.arguments import Layout
from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import Unfusable
from wirelap.projection.cellwise import blocks, replay, traced, whole
from wirelap.projection.cellwise.draws import Draw, Draws, rewind
from wirelap.projection.cellwise.independence import check_independence, differ, precision_of
from wirelap.projection.cellwise.job import Job, Outcome
from wirelap.projection.cellwise.recording import Recorded, Recording, Unrepeatable, dealt
from wirelap.projection.cellwise.tape import Tape, once, rerun, tensors_at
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


def _probed(job: Job, examples: list[Tensor], dealer: Draws) -> Recording:
    try:
        return Recording(job.fn, [x.detach().clone() for x in examples], job.wanted, dealer)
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


def _refuse_checkpoints(probe: Recording) -> None:
    """A checkpoint within `fn` would draw again from torch's generator, and get other numbers."""
    results, _ = tensors_at(probe.places, probe.tape.memory)
    dealer, here = Draws(), torch.autograd.set_multithreading_enabled(False)
    with here, suppress(RuntimeError), Tape(guarded=False, dealer=dealer).rolling():
        probe.gradients([torch.ones_like(x) for x in results], probe.saved)
    if {draw.key for draw in dealer.tried} & {draw.key for draw in probe.tape.draws}:
        raise InputError(
            "fn draws its random numbers again in backward, as a checkpoint within it does. "
            "Remove that checkpoint: cellwise itself computes each block again in backward"
        )


def _reseeds(job: Job, earlier: list[Draw]) -> bool:
    """Whether `fn` draws twice from one state, within a call or in two. A kernel never would."""
    keys = [draw.key for draw in earlier + _called(job, Draws()).tried]
    return len(set(keys)) < len(keys)


def _called(job: Job, dealer: Draws) -> Draws:
    """Call `fn` on two cells, to see what it draws."""
    dealer.restart()
    examples = [x.clone() for x in job.examples(2)]
    with Tape(guarded=False, dealer=dealer).rolling():
        job.fn(*examples)
    return dealer


def _checked(job: Job, probe: Recording, examples: list[Tensor]) -> tuple[set[object], bool]:
    if probe.tape.draws and probe.differentiable:
        _refuse_checkpoints(probe)
    return check_independence(job), _repeats(probe, examples)


def _prepared(job: Job, dealer: Draws) -> tuple[Any, str]:
    """Check `fn`, and return it `Fused`; or else `Recorded`, with the reason if it was large."""
    dealer.restart()  # Of all the trials, one probe alone moves the generators on.
    examples = job.examples(2)
    probe = _probed(job, examples, dealer)
    after = [Draw.now(draw.source) for draw in probe.tape.draws]
    recorded = Recorded(job, dealer, shares=not probe.tape.seen_by_numpy)
    try:
        identity = getattr(job.fn, "__code__", type(job.fn))
        key = identity, job.dim, probe.key
        common, repeats = once(key, lambda: _checked(job, probe, examples))
        dealer.common = dict.fromkeys(common)
        if not repeats:
            raise Unrepeatable("it computes through NumPy or pointers, not with torch's operators")
        if job.block or not _large(job) or backend_for(job.frame.device).run_steps is None:
            return recorded, ""
        if bool(dealer.tried) and once((key, _reseeds), lambda: _reseeds(job, dealer.tried)):
            return recorded, "it sets the state of a generator"
        from wirelap.projection.cellwise.fusing import fuse  # which is slow to import

        fused = fuse(probe, examples, job.dim, identity)
    except Unfusable as reason:
        return recorded, str(reason)
    finally:
        rewind(after + probe.tape.draws[len(after) :])
        # `fn` may have cached what it computed from its parameters, with this graph behind it.
        varying = probe.release(keep_copies=True)
    return (fused, "") if all(x.expired() for x in varying) else (recorded, "it keeps a tensor")


def _draws_as_without_gradients(job: Job, dealer: Draws) -> bool:
    """Have `dealer` give what `fn` would get under `no_grad`; False if it cannot run there."""
    other, after = Draws(), [Draw.now(draw.source) for draw in dealer.tried]
    other.tried = dealer.tried.copy()
    try:
        with torch.inference_mode(False), torch.no_grad():
            fn, _ = job.tried(partial(_prepared, dealer=other))
    except (RuntimeError, InputError, Unrepeatable):
        return False
    finally:
        rewind(after)
    dealer.common = other.common
    if not isinstance(fn, Recorded) and fn.masks.words:
        dealer.masks = partial(fn.masks.drop, fn.seeded().seed)
    return True


def _plainly(job: Job, dealer: Draws, block: int) -> Outcome:
    """With ordinary autograd: in one block, unless `fn` draws, which depends on the blocks."""
    job.tried(partial(_called, dealer=dealer))
    if dealer.tried and _draws_as_without_gradients(job, dealer):
        return traced.run(replace(job, fn=partial(dealt, job.fn, job.dim, dealer), block=block))
    return traced.run(replace(job, block=job.entries.cells))


def run(job: Job) -> Outcome:
    """Reduce all the cells, in the fastest way that gives `fn`'s own result and gradient."""
    tracked, cells, dealer = torch.is_grad_enabled(), job.entries.cells, Draws()
    elements = blocks.CPU_BLOCK if job.frame.is_cpu else blocks.LARGE_BLOCK
    block = job.block or blocks.block_length(cells, job.per_cell, elements)
    # A checkpoint around the call must not see the trials, which differ when it calls again.
    hidden = saved_tensors_hooks(Tensor.detach, Tensor.detach) if tracked else nullcontext()
    try:
        # In inference mode, a tape would show other operators.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked), hidden:
            fn, obstacle = job.tried(partial(_prepared, dealer=dealer))
        if not isinstance(fn, Recorded):
            frame = fn.source.arranged(job.layout.unfold(job.frame))
            layout = Layout(frame.shape[:2], frame.shape[3:])
            block = blocks.fused_length(cells, fn.per_cell, frame.is_cpu)
            job = replace(job, layout=layout, frame=layout.fold(frame), block=block)
            if whole.serves(job):
                return whole.run(job, fn.seeded())
            return replay.run(job, fn.seeded(), replay.FUSED_TRIM)
        if obstacle:
            _warn_once(
                job,
                f"cellwise leaves its function to torch, which is 5 to 35 times slower than a "
                f"fused kernel, because {obstacle}. Pass block= if that is intended.",
            )
            if dealer.tried:
                _draws_as_without_gradients(job, dealer)
        outcome = replay.run(replace(job, block=block), fn, replay.TRIM)
        del fn.fn  # The graph must not keep its closure, which may keep the graph.
        return outcome
    except Unrepeatable as reason:
        _warn_once(
            job,
            f"cellwise must keep its function's tensors for all the cells until backward, "
            f"because {reason}. To bound the memory, make that part a torch.library.custom_op.",
        )
    return _plainly(job, dealer, block)
