"""The survey's jobs that need a whole map, and not only its index. Each draws its own sizes.

A job is made from a map, a device and a float type. It comes with its ticks, and with words for
what else it drew.
"""

import random
from functools import partial

import numpy as np
import torch

import wirelap as wl
from benchmarks.learning import cellconv, hits, neighbors
from benchmarks.parts.cases import Job
from benchmarks.peers import Peers
from wirelap.data.simulator import SimulationConfig, Simulator

MOST = {"cpu": 300_000_000, "cuda": 3_000_000_000}  # cells x hidden units x ticks


def cell_conv(cells, device, dtype):
    features, hidden = random.choice([1, 8, 16]), random.choice([8, 24, 48])
    k = random.choice([1, 1, 2, 4])
    # The peer takes rows that are sorted by plane, as those of a coarse map are.
    level = cells.with_rows("ascending").coarsen(k)
    fitting = [n for n in (2, 6, 13, 50, 257) if len(level) * hidden * n <= MOST[device]]
    ticks = random.choice([1, *fitting])
    layer = wl.CellConv(level, features, features, hidden).to(device, dtype)
    frame = torch.randn(1, features, len(level.planes), ticks, device=device, dtype=dtype)
    job = Job(frame, layer, lambda: {"channel by channel": cellconv.plain(layer, level)})
    return job, ticks, f"{features} features, {hidden} hidden, coarsened by {k}"


def coarse_pool(cells, device, dtype, back=False):
    k, features = random.choice([2, 4, 8]), random.choice([1, 16, 64])
    ticks = random.choice([n for n in (13, 100, 600, 1500) if n * features < 10_000])
    reduce, coarse = random.choice(["mean", "sum", "amax"]), cells.coarsen(k)
    layer, parents = wl.CoarsePool(coarse).to(device), torch.tensor(coarse.parents, device=device)
    peers = Peers(parents[None], len(coarse.planes), -2, compile=False)
    fine, pooled = (
        torch.rand(1, features, rows, ticks, device=device, dtype=dtype)
        for rows in (len(parents), peers.size)
    )
    if back:
        job = Job(pooled, layer.unpool, partial(peers.gather, dtype), pooled.nbytes, fine.nbytes)
        return job, ticks, f"{features} features, by {k}"

    def pools():
        found = peers.scatter(reduce, dtype)
        if torch.equal(parents.cpu(), torch.arange(peers.size).repeat_interleave(k)):
            found["reshaped"] = lambda x: getattr(x.unflatten(-2, (-1, k)), reduce)(-2)
        return found

    job = Job(fine, partial(layer.pool, reduce=reduce), pools, fine.nbytes, pooled.nbytes)
    return job, ticks, f"{features} features, {reduce} by {k}"


def _event(cells):
    """A simulator, the true charge of its event, the ticks, and words for it."""
    ticks, tracks = random.choice([100, 600, 2000]), random.choice([1, 3, 10])
    config = SimulationConfig(seed=random.getrandbits(16), ticks=ticks, tracks=tracks)
    simulator = Simulator(cells, config)
    return simulator, simulator.event(0, "deposplat"), ticks, f"{tracks} tracks"


def _lit(cells, frame, device):
    """At most 200,000 pairs, so that the peers finish."""
    return wl.Projector(cells).to(device).active(frame.data > 100)[:200_000]


def _in_order(columns):
    columns = torch.as_tensor(columns).cpu().numpy()
    return torch.from_numpy(columns[:, np.lexsort(columns)])


def neighbours(cells, device, dtype):
    _, frame, ticks, words = _event(cells)
    peers = {"KD-tree": partial(neighbors.kd_tree, cells)}
    job = Job(_lit(cells, frame, device), wl.ActiveCells.neighbors, lambda: peers, form=_in_order)
    return job, ticks, words


def find(cells, device, dtype):
    """The truth's pairs among the lit ones. Each frame has its own, so nothing is prepared."""
    simulator, frame, ticks, words = _event(cells)
    truth = simulator.truth(0)
    cell, tick = (torch.tensor(x, device=device).long() for x in (truth.cell, truth.tick))

    def searched(search, active):
        keys, wanted = active.tick * len(cells) + active.cell, tick * len(cells) + cell
        at = search(keys, wanted).clamp_(max=len(keys) - 1)
        return torch.where(keys[at] == wanted, at, -1)

    searches = {"torch.searchsorted": torch.searchsorted}
    if device == "cpu":  # NumPy starts each search from the last one's result.
        searches["np.searchsorted"] = lambda a, b: torch.from_numpy(
            a.numpy().searchsorted(b.numpy())
        )
    active = _lit(cells, frame, device)
    peers = {name: partial(searched, search) for name, search in searches.items() if len(active)}
    return Job(active, lambda pairs: pairs.find(cell, tick), lambda: peers), ticks, words


def match_hits(cells, device, dtype):
    """Both sides run on the CPU."""
    cells = cells.with_rows("ascending")  # as the peer needs
    _, frame, ticks, words = _event(cells)

    def ours(lists):
        points = wl.match_hits(cells, *lists)
        return points.cell, points.hits

    def peers():
        trees = hits.Trees(cells)
        return {"KD-tree": lambda lists: trees(*lists)[:2]}

    job = Job(hits.fitted(frame), ours, peers, form=lambda found: _in_order(np.vstack(found)))
    return job, ticks, words
