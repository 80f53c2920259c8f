"""The host's time for a small call: `python -m benchmarks.host`.

Without a GPU, the CUDA backend runs on CPU tensors, with a pretended driver whose launches do
nothing. So Triton's launcher and the driver are then left out, and torch's own operations run on
the CPU, where they cost less than a launch does.
"""

from collections import defaultdict
from functools import partial
from timeit import repeat
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import wirelap as wl
from wirelap.projection import backends
from wirelap.projection.backends import cpu, cuda

ROUNDS, CALLS = 20, 10


def pretend_card(launch, capability=90):
    """Have Triton compile for a card that is not there, and call `launch` to start a kernel.

    That gets the grid's three sizes, the stream, (name, binary), four more, and the arguments.
    """
    utils = SimpleNamespace(
        load_binary=lambda name, binary, *_: (name, (name, binary), 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 2**18},
    )
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda *_: launch,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)


def jobs(cells, device):
    """(name, function, input), with so few rows and ticks that torch's arithmetic takes no time."""
    torch.manual_seed(0)
    index = (torch.randint(4, (3, cells)) + torch.tensor([[0], [4], [8]])).to(device)
    proj, one = wl.Projector.from_cells_chans(index, 12), wl.PersistentIndex(index[0], 12, -2)
    frame, values = torch.rand(12, 4, device=device), torch.rand(cells, 4, device=device)
    yield "gather sum", partial(proj.gather, combine="sum"), frame
    yield "gather prod", partial(proj.gather, combine="prod"), frame
    yield "gather, three planes", proj.gather, frame
    for reduce in ("sum", "mean", "amax"):
        yield f"scatter {reduce}", partial(proj.scatter, reduce=reduce), values
    yield "masked scatter sum", partial(proj.scatter, mask=values[:, 0] > 0.5), values
    yield "scatter sum of three planes", lambda x: proj.scatter([x, x, x]), values
    yield "`scatter_` of one plane", lambda x: one.scatter_(frame.detach(), x), values
    for reduce in ("sum", "amax"):
        yield f"coincidence {reduce}", lambda x, r=reduce: proj.coincidence(x, r).mp3, frame
    yield "softmax", partial(proj.softmax, plane=1), values
    yield "entropy", partial(proj.entropy, plane=1), values


def forward_and_backward(function, x):
    tracked, result = x.clone().requires_grad_(), function(x)
    ones = [torch.ones_like(y) for y in (result if isinstance(result, tuple) else [result])]
    return partial(function, x), lambda: torch.autograd.grad(function(tracked), tracked, ones)


def launch_nothing(*args):
    """Only a coincidence's winners are written, since torch goes on to index with them."""
    if isinstance(out := args[9], torch.Tensor) and out.dtype == torch.int32:
        out.zero_()


def main():
    card = "cuda" if torch.cuda.is_available() else "cpu"
    if card == "cpu":
        pretend_card(launch_nothing)
    torch.set_num_threads(1)
    times = {}
    # With 640 cells a scatter takes two launches, as a detector's does.
    for backend, cells, device in ((cuda, 640, card), (cpu, 20, "cpu")):
        backends.CHOSEN[torch.device("cpu")] = backend
        for name, function, x in jobs(cells, device):
            for call in forward_and_backward(function, x):
                times[name, backend, call] = []
    for _ in range(ROUNDS):  # Jobs take turns, so that a busy moment slows none for good.
        for (_, backend, call), seconds in times.items():
            backends.CHOSEN[torch.device("cpu")] = backend
            seconds.append(min(repeat(call, number=CALLS, repeat=5)) / CALLS)
    rows = defaultdict(list)
    for (name, *_), seconds in times.items():
        rows[name].append(f"{1e6 * min(seconds):.0f}")
    print("| Call, in µs | CUDA | with backward | CPU | with backward |")
    print("| --- " * 5 + "|")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
