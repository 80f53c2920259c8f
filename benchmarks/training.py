"""One training step on a whole ProtoDUNE-HD anode at 600 ticks.

It times the step, the projection's part of it, the loaders, and the same network with the
projection in plain torch.
"""

import argparse
import statistics
import time
import warnings
from copy import deepcopy
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils.checkpoint import checkpoint

from wirelap.app.devices import choose_device
from wirelap.app.training.loop import batches
from wirelap.app.training.setup import configured, count_workers, first_map
from wirelap.data import write_frames
from wirelap.data.datasets import FileEvents, SimulatedEvents
from wirelap.data.simulator import Simulator
from wirelap.models.loss import SignalLoss
from wirelap.models.networks import build_network


class PlainProjector(torch.nn.Module):
    """`coincidence` of a frame that is not negative, in blocks of cells that backward recomputes.

    In one piece, each of the dozen tensors that autograd keeps would take 6.3 GB. On a CPU,
    `index_reduce` is a little faster here than `scatter_reduce`.
    """

    def __init__(self, cells, block):
        super().__init__()
        self.register_buffer("index", torch.tensor(cells.cells_chans, dtype=torch.long))
        self.block = block

    @staticmethod
    def add_block(best, frame, index):
        u, v, w = (frame.index_select(0, rows) for rows in index)
        for rows, pair in zip(index, (v * w, u * w, u * v), strict=True):
            best = best.index_reduce(0, rows, pair, "amax")
        return best

    def coincidence(self, frame, reduce):
        flat = frame[0, 0]
        best = torch.zeros_like(flat)
        for index in self.index.split(self.block, dim=1):
            best = checkpoint(self.add_block, best, flat, index, use_reentrant=False)
        return best[None, None], frame * best


def seconds(work, device, repeats):
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def stepper(network, batch, device):
    """A function that takes one step, in the precision that `wirelap train` chooses."""
    optimizer, criterion = torch.optim.Adam(network.parameters(), 1e-5), SignalLoss(2.0)

    def step():
        frame, signal, live = (tensor.to(device) for tensor in batch[:3])
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = criterion(network(frame), signal, live).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def projecting(network, guess):
    """A function that runs the network's projection alone, forward and backward."""

    def project():
        frames = network.projector.coincidence(guess, reduce="amax")
        torch.autograd.grad(tuple(frames), guess, (guess.detach(), guess.detach()))
        return frames

    return project


def time_loaders(cells, config, device):
    workers = count_workers(config.training, device.type)
    simulator = Simulator(cells, config.simulation)
    with TemporaryDirectory() as folder:
        path, tags = Path(folder, "frames.h5"), [*config.data.inputs, config.data.truth]
        write_frames(path, (simulator.event(ident, tags) for ident in range(2)))
        start, data = time.perf_counter(), configured(config, data={"files": [path]}).data
        files = FileEvents.open([cells], data, folder)
        print(f"rebinning a file, once: {(time.perf_counter() - start) / 2:.2f} s an event")
        simulated = SimulatedEvents(simulator, config.data, range(1000))
        for name, events in (("files", files), ("the simulator", simulated)):
            loader, count = iter(batches(events, config, workers)), 8 * max(workers, 1)
            # The first batches were made while the workers started.
            for _ in islice(loader, 2 * workers + 1):
                pass
            start = time.perf_counter()
            for _ in islice(loader, count):
                pass
            each = (time.perf_counter() - start) / count
            print(f"a batch from {name}, {workers} workers: {each * 1e3:,.1f} ms")
            del loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, help="default: 16, or on a GPU the preset's 32")
    parser.add_argument("--parts", nargs="+", default=["step", "plain", "loader"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "index_reduce")
    device = choose_device(args.device)
    on_gpu = device.type == "cuda"
    config = configured("protodune-hd", model={"width": args.width or (None if on_gpu else 16)})
    cells = first_map(config)
    events = SimulatedEvents(Simulator(cells, config.simulation), config.data, range(1))
    (batch,) = next(iter(batches(events, config, 0))).values()
    torch.manual_seed(0)
    network = build_network(cells, len(config.data.inputs), config.model).to(device)
    name = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads"
    size = sum(weights.numel() for weights in network.parameters())
    print(f"{name}, torch {torch.__version__}; input {tuple(batch.frame.shape)}")
    print(f"cross-plane, width {config.model.width}, {size:,} parameters")

    guess = torch.rand(batch.signal.shape, device=device, requires_grad=True)
    plain = deepcopy(network)
    plain.projector = PlainProjector(cells, 2**18 if on_gpu else 2**13).to(device)
    with torch.no_grad():
        ours, theirs = (n.projector.coincidence(guess[..., :8], "amax") for n in (network, plain))
    torch.testing.assert_close(tuple(ours), theirs)
    short = [tensor[..., : None if on_gpu else 8] for tensor in batch[:3]]

    def measure(label, net, repeats):
        stepper(net, short, device)()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        step = seconds(stepper(net, batch, device), device, repeats)
        peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
        print(f"a step, {label}: {step * 1e3:,.1f} ms{peak}", flush=True)
        return step

    if "step" in args.parts:
        step = measure("wirelap", network, 20 if on_gpu else 3)
        alone = seconds(projecting(network, guess), device, 20 if on_gpu else 3)
        print(f"its projection, forward and backward: {alone * 1e3:,.1f} ms, {alone / step:.1%}")
    if "plain" in args.parts:
        measure("plain torch", plain, 3 if on_gpu else 1)
    if "loader" in args.parts:
        time_loaders(cells, config, device)


if __name__ == "__main__":
    main()
