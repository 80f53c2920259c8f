"""Time each operation beside its peers: `python -m benchmarks.projection --help`."""

import argparse
import gc
import json
from functools import partial
from math import inf, nan
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import wirelap as wl
from benchmarks import report
from benchmarks.parts import measure
from benchmarks.parts.cases import JOBS, Cases


def index_of(detector, **options):
    cells = wl.build(detector, **options)
    return torch.from_numpy(cells.cells_chans.astype(np.int64)), len(cells.channel_ids)


def rates(device, count):
    """Bytes a second for reading a tensor and for filling a new one."""
    x = torch.rand(count, device=device)
    if device == "cuda":
        copy = 2 * x.nbytes / measure.best(partial(torch.empty_like(x).copy_, x), device)
        return {"read": copy, "write": copy}
    fill = measure.best(
        lambda: torch.from_numpy(np.empty(count, np.float32)).fill_(1), device, least=10
    )
    return {"read": x.nbytes / measure.best(x.sum, device), "write": x.nbytes / fill}


def sample(result):
    """Enough of a result to compare, without holding a cell tensor."""
    leaves = [y.detach().flatten()[:: 1 + 2 * (y.numel() >> 22)] for y in tree_leaves(result)]
    found = torch.cat(leaves)
    # Peers leave infinities in empty rows.
    return found.float().nan_to_num(nan, 0, 0) if found.is_floating_point() else found


def difference(result, expected):
    """As a share of the expected result's norm. Whole numbers are either the same or not."""
    if result.shape != expected.shape or not expected.is_floating_point():
        return 0.0 if torch.equal(result, expected) else inf
    return float((result - expected).norm() / expected.norm().clamp_min(1e-30))


def timed(function, job, device, budget, hopeless=inf):
    """A first call that takes over `hopeless` seconds is not repeated."""
    call = partial(function, job.input)
    first, result, memory = measure.peak(call, device)
    seconds, result = first, sample(job.form(result))
    if first < hopeless:
        seconds, _, memory = measure.peak(call, device)
        del _
        if seconds < 2 * budget:
            seconds = min(seconds, measure.best(call, device, budget))
    return {"seconds": min(first, seconds), "bytes": memory, "first": first}, result


def compare(job, device, with_peers=True, budget=0.6, tolerance=1e-3):
    """Time ours, and each peer whose result is the same."""
    gc.freeze()  # so that the collection before each measurement is quick
    try:
        return _compare(job, device, with_peers, budget, tolerance)
    finally:
        gc.unfreeze()


def _compare(job, device, with_peers, budget, tolerance):
    ours, expected = timed(job.ours, job, device, budget)
    peers, dropped = {}, {}
    if job.random:  # A peer may then differ from ours as ours does from itself.
        tolerance += 2 * difference(sample(job.ours(job.input)), expected)
    for name, peer in job.peers().items() if with_peers else ():
        # A first call on a GPU, or of a compiler, says little about the later ones.
        beaten = [0.1 + 3 * timing["seconds"] for timing in peers.values() if device == "cpu"]
        hopeless = inf if name.startswith("torch.compile") else min([3, *beaten])
        try:
            timing, result = timed(peer, job, device, budget, hopeless)
        except RuntimeError as error:  # out of memory, or no kernel for this type or size
            dropped[name] = str(error).splitlines()[0][:120]
            continue
        if (apart := difference(result, expected)) <= tolerance:
            peers[name] = timing
        else:
            dropped[name] = f"differs by {apart:.1e}"
    return {"ours": ours, "peers": peers, "dropped": dropped}


def run(
    device, detector, only="", dims=(-2, -1), with_peers=True, ticks=None, save=None, budget=None
):
    """`ticks` overrides every job's own, and leaves out the peers that need compiling.

    `budget` is the seconds for which each call is repeated.
    """
    if budget is None:
        budget = 0.1 if device == "cuda" or ticks else 0.6
    index, size = index_of(detector)
    speed = rates(device, index.shape[1] * (ticks or (600 if device == "cuda" else 64)))
    rows = []
    results = {"hardware": measure.hardware(device), "detector": detector, **speed, "rows": rows}
    for name, (make, *usual) in JOBS.items():
        for dim in dims if any(word in name for word in only.split(",")) else ():
            torch.manual_seed(0)
            count = ticks or usual[device == "cuda"]
            job = make(Cases(index, size, dim, count, device, compile=not ticks))
            row = {"name": name, "dim": dim, "ticks": count, "limit": job.limit(speed)}
            rows.append(row | compare(job, device, with_peers, budget))
            print(report.line(rows[-1]), *rows[-1]["dropped"].items(), flush=True)
            del job
            if budget:  # Peers hold their indices in cycles.
                gc.collect()
            if save:  # after each job, so that a run cut short loses little
                save.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--detector", default="protodune-hd")
    parser.add_argument("--only", default="", help="words in the jobs' names, with commas between")
    parser.add_argument("--dim", type=int, choices=[-2, -1])
    parser.add_argument("--ticks", type=int)
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--json", type=Path, help="save the figures here")
    args = parser.parse_args()
    dims = [args.dim] if args.dim else [-2, -1]
    run(args.device, args.detector, args.only, dims, not args.alone, args.ticks, args.json)


if __name__ == "__main__":
    main()
