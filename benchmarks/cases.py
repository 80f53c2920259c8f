"""The jobs that are timed, each beside its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import wirelap as wl
from benchmarks.peers import Peers


@dataclass
class Job:
    input: object
    ours: Callable
    peers: Callable  # gives {name: function}; not called where wirelap is timed alone
    read: int = 0  # bytes of cell tensors that must be read
    written: int = 0  # and written


def with_backward(function):
    def run(x):
        x = x.detach().requires_grad_()
        y = function(x)
        y.backward(torch.ones_like(y))
        return y.detach()

    return run


def trained(job):
    def peers():
        return {name: with_backward(peer) for name, peer in job.peers().items()}

    return Job(job.input, with_backward(job.ours), peers, *[job.read + job.written] * 2)


class Cases:
    def __init__(self, index, size, dim, ticks, device, dtype=torch.float32, compile=True):
        self.index, self.size, self.dim, self.ticks = index.to(device), size, dim, ticks
        self.device, self.dtype, self.cells = device, dtype, index.shape[1]
        self.proj = wl.Projector.from_cells_chans(self.index, size, dim)
        self.peers = Peers(self.index, size, dim, compile)
        self.bytes = self.cells * ticks * dtype.itemsize

    def random(self, rows, draw=torch.rand):
        shape = (rows, self.ticks) if self.dim == -2 else (self.ticks, rows)
        return draw(shape, device=self.device, dtype=self.dtype)

    def scatter(self, reduce, masked=False):
        mask = self.random(self.cells) < 0.5 if masked else None
        ours = partial(self.proj.scatter, reduce=reduce, mask=mask)
        peers = partial(self.peers.scatter, reduce, self.dtype, mask)
        return Job(
            self.random(self.cells), ours, peers, self.bytes + (mask.numel() if masked else 0)
        )

    def gather(self):
        ours = partial(self.proj.gather, combine="sum")
        return Job(
            self.random(self.size), ours, partial(self.peers.gather, self.dtype), 0, self.bytes
        )

    def planes(self):
        return Job(self.random(self.size), self.proj.gather, self.peers.planes, 0, 3 * self.bytes)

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
                out.scatter_reduce_(self.dim, spread, plane, reduce)
            return out

        values = [self.random(len(plane)) for plane in rows]
        return Job(values, ours, lambda: {"scatter_reduce_": expanded}, 3 * self.bytes)

    def coincidence(self, reduce, draw=torch.rand):
        def ours(x):
            return self.proj.coincidence(x, reduce).mp3

        return Job(self.random(self.size, draw), ours, partial(self.peers.mp3, reduce))

    def hits(self):
        hits = self.random(self.size) < 0.02
        return Job(hits, lambda x: self.proj.coincidence(x).mp3, self.peers.hits)

    def softmax(self, entropy=False):
        ours = partial(self.proj.entropy if entropy else self.proj.softmax, plane=1)
        peers = partial(self.peers.softmax, 1, entropy)
        logits = self.random(self.cells, torch.randn)
        return Job(logits, ours, peers, self.bytes, 0 if entropy else self.bytes)

    def cellwise(self):
        mlp = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)).to(self.device, self.dtype)

        def fn(u, v, w):
            return mlp(torch.stack([u, v, w], -1)).squeeze(-1)

        def peers():
            return {"eager": self.peers.there_and_back(fn, "sum")}

        return trained(Job(self.random(self.size), partial(self.proj.cellwise, fn), peers))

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
    "coincidence bool": (Cases.hits, 600, 600),
    "masked scatter sum": (lambda c: c.scatter("sum", masked=True), 64, 600),
    "softmax": (Cases.softmax, 64, 600),
    "entropy": (lambda c: c.softmax(entropy=True), 64, 600),
    "cellwise MLP + backward": (Cases.cellwise, 8, 64),
    "ray tracer": (Cases.rays, 1, 1),
}
