"""Compile the Triton kernels for a GPU that is not there: `python -m ... CAPABILITY`.

Prints, as JSON, the registers and the stack (that is, spills) of each. It must run in a process
that is not interpreting.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import torch
import triton

from benchmarks.host import pretend_card
from tests.projection import oracle
from wirelap.projection.backends import cuda
from wirelap.projection.backends.cuda.launch import launch, trial_kernel
from wirelap.projection.backends.steps import Code
from wirelap.projection.plan import planned

SUM = None, None, "sum", 0.0, False


def resources(binary):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}


def every_step(dtype):
    names = [name for name in cuda.codegen._STEPS if "16" not in name or dtype == torch.float32]
    steps = [("input", (0,)), ("input", (1,)), ("constant", (0,))]
    steps += [(name, (0, 1, 2)) for name in names]
    return Code(tuple(steps), tuple(range(len(steps))), (4, 5))


def launch_each_kernel(plan, single, skewed):
    cuda.cells.staged_scatter.PADDING = 100
    size, weights = plan.size, torch.ones(plan.index.shape)
    for before, after in ((1, 600), (600, 1)):
        frame, values = (torch.ones(before, rows, after) for rows in (size, plan.cells))
        cuda.gather(plan, frame, weights, values > 0, "amax", torch.bfloat16)
        cuda.dot(plan, frame, values, values > 0)
        cuda.combine_gradient(plan, frame, values, "prod" if before == 1 else "amax")
        cuda.exponentials(single, values, frame.repeat(1, 3, 1), values > 0)
        cuda.moments(single, values, values > 0, True)
        cuda.softmax_gradient(single, values, values, torch.float16)
        cuda.scatter(plan, values.half(), None, None, "sum", 0.0, False)
        cuda.scatter(plan, values, weights, values > 0, "amax", 0.0, True)
    cuda.scatter(plan, values, None, None, "amin", 0.0, False)
    cuda.scatter(plan, values, None, values > 0, "sum", 0.0, False)
    frame = torch.ones(1, size, 600)
    launch(trial_kernel, 1, frame, frame.int(), maxnreg=128)
    cuda.pair(plan, frame, frame)
    cuda.pair(plan, frame > 0, None)
    cuda.pair_extremes(plan, frame, True)
    cuda.pair_extremes(plan, frame.double(), False)
    cuda.pair_extremes(plan, frame, True, "sum")
    cuda.pair(skewed, frame, frame)
    cuda.pair(skewed, frame[..., :1] > 0, None)
    cuda.pair_extremes(skewed, frame, True)
    cuda.route(frame, frame.int(), size)
    for first in (0, 1):  # These differ only in their alignment, and so need a kernel each.
        cuda.scatter(single, torch.ones(1, plan.cells, 32)[..., first:][..., :16], *SUM)
    cuda.active(plan, frame > 0, lambda _: None)
    for dtype in (torch.float32, torch.float64):
        cuda.run_steps(every_step(dtype), torch.ones(1, dtype=dtype), frame[0, :2].to(dtype))
    cuda.random_bits(frame[0], torch.tensor(1), 2**40, 24, 24, 2**31)


def outline(item):
    """A launch's arguments, without the addresses of their tensors."""
    if isinstance(item, torch.Tensor):
        return item.dtype, item.shape, item.stride(), item.storage_offset()
    return [outline(x) for x in item] if isinstance(item, tuple) else item


def compiled(capability):
    """Each kernel's name and binary. A replay must launch just what Triton itself has chosen."""
    rounds = []

    def start(*args):
        rounds[-1].append((args[4], args[:4], outline(args[9:])))
        if args[4][0] == "active_kernel":
            args[9].fill_(1)  # so that the second pass is reached

    pretend_card(start, capability)
    index, size = oracle.staircase_index(30)
    plans = planned(index, size), planned(index[:1], size), planned(index // 50, size)
    for _ in ("as written", "recorded", "replayed"):
        rounds.append([])
        launch_each_kernel(*plans)
    assert rounds[0] == rounds[1] == rounds[2]
    return {kernel for kernel, *_ in rounds[0]}


if __name__ == "__main__":
    (capability,) = sys.argv[1:]
    print(json.dumps([{"name": k, **resources(binary)} for k, binary in compiled(int(capability))]))
