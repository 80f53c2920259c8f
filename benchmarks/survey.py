"""Time a seeded sample of shapes that nobody tuned for: `python -m benchmarks.survey --help`.

The peers are those of `benchmarks.projection`, without `torch.compile`.
"""

import argparse
import gc
import json
import os
import random
import sys
from functools import cache, partial
from math import prod
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import wirelap as wl
from benchmarks import projection, report
from benchmarks.parts import measure
from benchmarks.parts.cases import Cases, trained

DETECTORS = ["toy", "iceberg", "dune-vd-crp", "protodune-hd", "microboone", "sbnd", "icarus"]
MAPS = [(detector, kind) for detector in DETECTORS for kind in ("overlap", "nearest")]
ROWS = ["as built"] * 3 + ["shuffled rows", "uniform index", "skewed index"]
DTYPES = [torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16]
TICKS = [1, 1, 2, 3, 4, 8, 13, 32, 50, 100, 257, 600, 6000]
AXES = [(), (), (), (2,), (2, 3)]
VIEWS = {
    "": lambda x: x,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]].copy_(x),
    "transposed": lambda x: x.mT.contiguous().mT,
}
MOST = {"cpu": 45_000_000, "cuda": 400_000_000}  # cells x columns, so that the peers finish
REAL = Path(os.environ.get("WIRELAP_TEST_DATA", "../shared")) / (
    "frames/protodunehd-sp-frames-anode1.tar.bz2"
)
# For our kernels and for torch's. All three are read at start-up.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
}

FORWARD = {
    "gather, three planes": Cases.planes,
    **{
        f"gather {combine}": partial(Cases.gather, combine=combine)
        for combine in ("sum", "mean", "prod", "amax", "amin")
    },
    "weighted gather sum": partial(Cases.gather, weighted=True),
    **{
        f"scatter {reduce}": partial(Cases.scatter, reduce=reduce)
        for reduce in ("sum", "mean", "amax", "amin")
    },
    "weighted scatter sum": partial(Cases.scatter, reduce="sum", weighted=True),
    "masked scatter sum": partial(Cases.scatter, reduce="sum", mask="full"),
    "scatter amax of some cells": partial(Cases.scatter, reduce="amax", mask="cells"),
    "scatter sum of three planes": partial(Cases.scatter, reduce="sum", listed=True),
    "six in-place scatters": Cases.six_scatters,
    **{
        f"coincidence {reduce}": partial(Cases.coincidence, reduce=reduce)
        for reduce in ("sum", "mean", "amax")
    },
    "softmax": lambda c: c.softmax(plane=random.randrange(3)),
    "entropy": lambda c: c.softmax(entropy=True, plane=random.randrange(3)),
    "cellwise MLP": Cases.cellwise,
}
JOBS = {
    **FORWARD,
    **{f"{name} + backward": lambda c, f=f: trained(f(c)) for name, f in FORWARD.items()},
    "six in-place scatters amax": partial(Cases.six_scatters, reduce="amax"),
    "coincidence amax, signed": partial(Cases.coincidence, reduce="amax", draw=torch.randn),
    "coincidence bool": Cases.hits,
    "active": Cases.active,
    "step + backward": lambda c: trained(c.step()),
}

index_of = cache(projection.index_of)


@cache
def real_frame():
    if not REAL.exists():
        print(f"{REAL} is absent, so every frame is random", file=sys.stderr)
        return None
    data = torch.from_numpy(next(wl.read_frames(REAL, "gauss")).data)
    return data / data.max()


@cache
def rates(device, threads):
    torch.set_num_threads(threads)
    return projection.rates(device, 2**26 if device == "cpu" else 2**30)


def real_window(size, columns):
    """Some ticks of the real frame, which is repeated to fit a larger detector."""
    data, first = real_frame(), random.randrange(6000)
    if data is None:
        return None
    return data[:, (first + torch.arange(columns)) % data.shape[1]][torch.arange(size) % len(data)]


def reordered(index, size, rows):
    if rows == "shuffled rows":
        return torch.randperm(size)[index]
    if rows == "as built":
        return index
    return (torch.rand(index.shape) ** (1 if rows == "uniform index" else 8) * size).long()


def draw(name, device):
    """A job, its threads, and its description."""
    ticks = random.choice(TICKS)
    axes = random.choice(AXES) if ticks <= 600 else ()
    columns = ticks * prod(axes)
    for detector, kind in random.sample(MAPS, len(MAPS)):
        index, size = index_of(detector, cells=kind)
        if index.shape[1] * columns <= MOST[device]:
            break
    rows, dim, dtype = random.choice(ROWS), random.choice([-2, -1]), random.choice(DTYPES)
    view = random.choice(["", "", "", "", *VIEWS])
    alone = random.random() < 1 / 3 and device == "cpu"
    real = real_window(size, columns) if random.random() < 0.25 else None
    index = reordered(index, size, rows)
    job = JOBS[name](Cases(index, size, dim, ticks, device, dtype, False, axes, real))
    job.input = tree_map(VIEWS[view], job.input)
    if view == "every other":  # The elements between come into the cache too.
        job.read += sum(x.nbytes for x in tree_leaves(job.input)) if job.read else 0
    words = [detector, kind, rows, str(dtype).removeprefix("torch."), view]
    words += [f"axes {axes}" * bool(axes), "real frame" * (real is not None), "1 thread" * alone]
    label = ", ".join(filter(None, words))
    return job, alone, {"name": f"{name}: {label}", "dim": dim, "ticks": ticks}


def case(seed, number, device, every, with_peers):
    """Each case has a seed of its own, so that it can be run alone."""
    random.seed(f"{seed} {number}")
    torch.manual_seed(random.getrandbits(32))
    torch.set_num_threads(every)
    job, alone, row = draw(list(JOBS)[number % len(JOBS)], device)
    threads = 1 if alone else every
    limit = job.limit(rates(device, threads))
    torch.set_num_threads(threads)
    gc.collect()
    budget = 0.1 if device == "cpu" else 0.02
    timings = projection.compare(job, device, with_peers, budget, tolerance=0.02)
    return {"number": number, **row, "limit": limit, **timings}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--cases", type=int, default=2 * len(JOBS))
    parser.add_argument("--only", type=int, nargs="+", help="run the cases with these numbers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--avx2", action="store_true", help="use no later instructions than AVX2")
    parser.add_argument("--json", type=Path, help="save the figures here")
    args = parser.parse_args()
    if args.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    every, rows = torch.get_num_threads(), []
    results = {"hardware": measure.hardware(args.device), "seed": args.seed, "rows": rows}
    for number in args.only or range(args.cases):
        rows.append(case(args.seed, number, args.device, every, not args.alone))
        print(number, report.line(rows[-1]), *rows[-1]["dropped"].items(), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    if not args.alone:
        print(report.survey(results))


if __name__ == "__main__":
    main()
