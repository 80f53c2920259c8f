"""The jobs that are timed, each beside its peers."""

import io
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import wirelap as wl
from benchmarks.peers import Peers, kept_apart, wrapped

REAL = Path(os.environ.get("WIRELAP_TEST_DATA", "../shared")) / (
    "frames/protodunehd-sp-frames-anode1.tar.bz2"
)
ACTIVATIONS = {
    "relu": torch.relu,
    "sin": torch.sin,
    "dropout": lambda hidden: nn.functional.dropout(hidden.relu(), 0.1),
}


@dataclass
class Job:
    input: object
    ours: Callable
    peers: Callable  # gives {name: function}; not called where wirelap is timed alone
    read: int = 0  # bytes of cell tensors that must be read
    written: int = 0  # and written
    weights: torch.Tensor | None = None
    form: Callable = lambda result: result  # puts a result in the order in which it is compared
    random: bool = False  # whether each call draws other numbers

    def limit(self, speed):
        return self.read / speed["read"] + self.written / speed["write"]


def trained(job):
    """The job with its backward, which writes what the forward read and reads what it wrote."""
    ones = cache(lambda shape, dtype, device: torch.ones(shape, dtype=dtype, device=device))

    def run(function, inputs):
        results = tree_leaves(function(tree_map(lambda x: x.detach().requires_grad_(), inputs)))
        torch.autograd.backward(results, [ones(y.shape, y.dtype, y.device) for y in results])
        if job.weights is not None:
            job.weights.grad = None
        return [y.detach() for y in results]

    if job.weights is not None:
        job.weights.requires_grad_()
    moved = job.read + job.written
    ours, peers = partial(run, job.ours), lambda: wrapped(job.peers(), run)
    return Job(job.input, ours, peers, moved, moved, random=job.random)


class Mp3(nn.Module):
    def __init__(self, proj, reduce):
        super().__init__()
        self.proj, self.reduce = proj, reduce

    def forward(self, x):
        return self.proj.coincidence(x, self.reduce).mp3


class Cases:
    """`axes` are the batch and feature axes. `real`, (size, columns), replaces random frames."""

    def __init__(
        self, index, size, dim, ticks, device, dtype=torch.float32, compile=True, axes=(), real=None
    ):
        self.index, self.size, self.dim, self.ticks = index.to(device), size, dim, ticks
        self.device, self.dtype, self.cells = device, dtype, index.shape[1]
        self.axes, self.real = axes, real
        self.proj = wl.Projector.from_cells_chans(self.index, size, dim)
        self.peers = Peers(self.index, size, dim, compile)
        self.bytes = self.cells * prod(axes) * ticks * dtype.itemsize

    def random(self, rows, draw=torch.rand):
        shape = (rows, self.ticks) if self.dim == -2 else (self.ticks, rows)
        return draw((*self.axes, *shape), device=self.device, dtype=self.dtype)

    def frame(self, draw=torch.rand):
        if self.real is None:
            return self.random(self.size, draw)
        frame = self.real.unflatten(1, (*self.axes, self.ticks)).movedim(0, self.dim)
        return frame.to(self.device, self.dtype).contiguous()

    def values(self, draw=torch.rand):
        if self.real is None:
            return self.random(self.cells, draw)
        return self.proj.gather(self.frame(), "amin")

    def _weights(self, wanted):
        weights = torch.rand(self.index.shape, device=self.device, dtype=self.dtype)
        return (weights, weights.nbytes) if wanted else (None, 0)

    def scatter(self, reduce, mask=None, weighted=False, listed=False):
        """`mask` is None, "full" or "cells"."""
        if mask:
            per_cell = torch.rand(self.cells, device=self.device)
            mask = (self.random(self.cells) if mask == "full" else per_cell) < 0.5
        weights, read = self._weights(weighted)
        read += self.bytes * (3 if listed else 1) + (0 if mask is None else mask.numel())
        values = [self.values() for _ in range(3)] if listed else self.values()
        ours = partial(self.proj.scatter, reduce=reduce, weights=weights, mask=mask)
        peers = partial(self.peers.scatter, reduce, self.dtype, mask, weights, listed)
        return Job(values, ours, peers, read, 0, weights)

    def gather(self, combine="sum", weighted=False):
        weights, read = self._weights(weighted)
        ours = partial(self.proj.gather, combine=combine, weights=weights)
        peers = partial(self.peers.gather, self.dtype, combine, weights)
        return Job(self.frame(), ours, peers, read, self.bytes, weights)

    def planes(self):
        return Job(self.frame(), self.proj.gather, self.peers.planes, 0, 3 * self.bytes)

    def six_scatters(self, reduce="sum"):
        """Three planes of two faces, each with its own values, into one frame."""
        rows = [plane for face in self.index.chunk(2, 1) for plane in face]
        indexes = [wl.PersistentIndex(plane, self.size, self.dim) for plane in rows]

        def ours(values):
            out = self.random(self.size, torch.zeros)
            for index, plane in zip(indexes, values, strict=True):
                index.scatter_(out, plane, reduce)
            return out

        def expanded(values):
            out = self.random(self.size, torch.zeros)
            for index, plane in zip(rows, values, strict=True):
                spread = (index[:, None] if self.dim == -2 else index).expand_as(plane)
                out = kept_apart(out).scatter_reduce_(self.dim, spread, plane, reduce)
            return out

        values = [self.random(len(plane)) for plane in rows]
        return Job(values, ours, lambda: {"scatter_reduce_": expanded}, 3 * self.bytes)

    def coincidence(self, reduce, draw=torch.rand, combine="prod"):
        def ours(x):
            return self.proj.coincidence(x, reduce, combine=combine).mp3

        return Job(self.frame(draw), ours, partial(self.peers.mp3, reduce, combine))

    def portable(self, reduce, saved=False):
        """A coincidence in torch's own operators; if `saved`, from a TorchScript file."""
        frame, module = self.frame(), wl.portable(Mp3(self.proj, reduce))
        if saved:
            with warnings.catch_warnings(action="ignore"):
                torch.jit._serialization.save(
                    torch.jit._trace.trace(module, frame, check_trace=False), file := io.BytesIO()
                )
                module = torch.jit._serialization.load(io.BytesIO(file.getvalue()))
            module(frame)  # TorchScript optimises itself in the first two calls.
        return Job(frame, module, partial(self.peers.mp3, reduce))

    def _hits(self):
        return self.frame() < 0.02 if self.real is None else self.frame() > 0

    def hits(self):
        return Job(self._hits(), lambda x: self.proj.coincidence(x).mp3, self.peers.hits)

    def active(self):
        hits = self._hits().flatten(0, -3) if self.axes else self._hits()
        return Job(hits, lambda x: self.proj.active(x).cell, self.peers.active)

    def softmax(self, entropy=False, plane=1):
        ours = partial(self.proj.entropy if entropy else self.proj.softmax, plane=plane)
        peers = partial(self.peers.softmax, plane, entropy)
        return Job(self.values(torch.randn), ours, peers, self.bytes, 0 if entropy else self.bytes)

    def step(self):
        def straight_through(x):
            soft = torch.sigmoid(4 * (x - 0.5))
            return (x >= 0.5) + (soft - soft.detach())

        frame, peers = self.frame(), {"eager": straight_through}
        ours = partial(wl.step, threshold=0.5)
        return Job(frame, ours, lambda: peers, frame.nbytes, frame.nbytes)

    def cellwise(self, activation="relu"):
        first, last = (nn.Linear(*sizes).to(self.device, self.dtype) for sizes in ((3, 8), (8, 1)))
        between = ACTIVATIONS[activation]

        def fn(u, v, w):
            return last(between(first(torch.stack([u, v, w], -1)))).squeeze(-1)

        def written_out(u, v, w):
            a, b, c = first.weight.T[..., None, None]
            hidden = between(a * u + b * v + c * w + first.bias[:, None, None])
            return (hidden * last.weight[0, :, None, None]).sum(0) + last.bias

        peers = partial(self.peers.cellwise, fn, written_out, prod(self.axes) * self.ticks)
        ours = partial(self.proj.cellwise, fn)
        return Job(self.frame(), ours, peers, random=activation == "dropout")

    def rays(self):
        """A weighted sum of 256 voxels for each ray, through a volume of 32^3."""
        shape = (256, max(16, self.cells // 26))
        steps = torch.randint(1, 128, shape[1:], device=self.device)
        first = torch.randint(2**15, shape[1:], device=self.device)
        rays = (first + steps * torch.arange(256, device=self.device)[:, None]) % 2**15
        weights = torch.rand(shape, device=self.device)
        ours = partial(wl.PersistentIndex(rays, 2**15).gather, combine="sum", weights=weights)
        peers = {"(x[index] * weights).sum(0)": lambda x: (x[rays] * weights).sum(0)}
        return Job(torch.rand(2**15, device=self.device), ours, lambda: peers, 6 * rays.numel())


# Name: how to make the job, and the ticks it runs at on a CPU and on a GPU.
JOBS = {
    "scatter sum": (lambda c: c.scatter("sum"), 64, 600),
    "scatter amax": (lambda c: c.scatter("amax"), 64, 600),
    "six in-place scatters": (Cases.six_scatters, 64, 600),
    "gather, combined": (Cases.gather, 64, 600),
    "gather, three planes": (Cases.planes, 64, 600),
    "coincidence sum": (lambda c: c.coincidence("sum"), 64, 600),
    "coincidence amax": (lambda c: c.coincidence("amax"), 64, 600),
    "coincidence amax, signed": (lambda c: c.coincidence("amax", torch.randn), 64, 600),
    "coincidence sum + backward": (lambda c: trained(c.coincidence("sum")), 64, 600),
    "coincidence amax + backward": (lambda c: trained(c.coincidence("amax")), 64, 600),
    "coincidence max-plus": (lambda c: c.coincidence("amax", torch.randn, "sum"), 64, 600),
    "coincidence max-plus + backward": (
        lambda c: trained(c.coincidence("amax", torch.randn, "sum")),
        64,
        600,
    ),
    "coincidence bool": (Cases.hits, 600, 600),
    "masked scatter sum": (lambda c: c.scatter("sum", mask="full"), 64, 600),
    "softmax": (Cases.softmax, 64, 600),
    "entropy": (lambda c: c.softmax(entropy=True), 64, 600),
    "cellwise MLP + backward": (lambda c: trained(c.cellwise()), 8, 64),
    "ray tracer": (Cases.rays, 1, 1),
}
