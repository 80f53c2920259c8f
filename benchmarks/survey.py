"""Time a seeded sample of shapes that nobody tuned for: `python -m benchmarks.survey --help`.

The peers are those of `benchmarks.projection`, with `torch.compile` only for `cellwise`. A case
that misses is run again at the end and for longer, ours and its peers alike, and each keeps its
best time.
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
from benchmarks.parts import map_cases, measure
from benchmarks.parts.cases import REAL, Cases, trained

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
RETRIES = 2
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
    "coincidence max-plus": partial(
        Cases.coincidence, reduce="amax", draw=torch.randn, combine="sum"
    ),
    "softmax": lambda c: c.softmax(plane=random.randrange(3)),
    "entropy": lambda c: c.softmax(entropy=True, plane=random.randrange(3)),
    "cellwise MLP": Cases.cellwise,
}
JOBS = {
    **FORWARD,
    **{f"{name} + backward": lambda c, f=f: trained(f(c)) for name, f in FORWARD.items()},
    "cellwise MLP with sin + backward": lambda c: trained(c.cellwise("sin")),
    "cellwise MLP with dropout + backward": lambda c: trained(c.cellwise("dropout")),
    "six in-place scatters amax": partial(Cases.six_scatters, reduce="amax"),
    "coincidence amax, signed": partial(Cases.coincidence, reduce="amax", draw=torch.randn),
    "coincidence bool": Cases.hits,
    "active": Cases.active,
    "step + backward": lambda c: trained(c.step()),
    "portable coincidence": lambda c: c.portable(random.choice(["sum", "amax"])),
    "exported coincidence": lambda c: c.portable(random.choice(["sum", "amax"]), saved=True),
}
LAYERS = {
    "CellConv": map_cases.cell_conv,
    "CoarsePool.pool": map_cases.coarse_pool,
    "CoarsePool.unpool": partial(map_cases.coarse_pool, back=True),
}
ON_MAPS = {
    **LAYERS,
    **{f"{name} + backward": layer for name, layer in LAYERS.items()},
    "neighbors": map_cases.neighbours,
    "find": map_cases.find,
    "match_hits": map_cases.match_hits,
}
NAMES = [*JOBS, *ON_MAPS]

build = cache(wl.build)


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


def draw_on_map(name, device):
    """A job, its layout and ticks, and words for the rest."""
    (detector, kind), dtype = random.choice(MAPS), random.choice(DTYPES)
    cells, shuffled = build(detector, cells=kind), random.random() < 0.25
    if shuffled and name.startswith("CoarsePool"):  # The others' peers need sorted rows.
        cells = cells.with_rows(cells.channel_ids[torch.randperm(len(cells.planes))])
    job, ticks, sizes = ON_MAPS[name](cells, device, dtype)
    words = [detector, kind, "shuffled rows" * (cells is not build(detector, cells=kind)), sizes]
    if name.removesuffix(" + backward") in LAYERS:
        words.append(str(dtype).removeprefix("torch."))
    return trained(job) if name.endswith("backward") else job, -2, ticks, words


def draw_on_index(name, device):
    """The same, for a job that takes any index."""
    ticks = random.choice(TICKS)
    axes = random.choice(AXES) if ticks <= 600 else ()
    columns = ticks * prod(axes)
    for detector, kind in random.sample(MAPS, len(MAPS)):
        cells = build(detector, cells=kind)
        if len(cells) * columns <= MOST[device]:
            break
    index, size = torch.from_numpy(cells.cells_chans.astype("i8")), len(cells.planes)
    rows, dim, dtype = random.choice(ROWS), random.choice([-2, -1]), random.choice(DTYPES)
    view = random.choice(["", "", "", "", *VIEWS])
    real = real_window(size, columns) if random.random() < 0.25 else None
    index = reordered(index, size, rows)
    compiled = name.startswith("cellwise")  # Elsewhere it would take most of the survey's time.
    job = JOBS[name](Cases(index, size, dim, ticks, device, dtype, compiled, axes, real))
    job.input = tree_map(VIEWS[view], job.input)
    if view == "every other":  # The elements between come into the cache too.
        job.read += sum(x.nbytes for x in tree_leaves(job.input)) if job.read else 0
    words = [detector, kind, rows, str(dtype).removeprefix("torch."), view]
    words += [f"axes {axes}" * bool(axes), "real frame" * (real is not None)]
    return job, dim, ticks, words


def case(seed, number, device, every, with_peers, again=False):
    """Each case has a seed of its own, so that it can be run alone."""
    random.seed(f"{seed} {number}")
    torch.manual_seed(random.getrandbits(32))
    torch.set_num_threads(every)
    name, alone = NAMES[number % len(NAMES)], random.random() < 1 / 3 and device == "cpu"
    job, dim, ticks, words = (draw_on_index if name in JOBS else draw_on_map)(name, device)
    label = ", ".join(filter(None, [*words, "1 thread" * alone]))
    row = {"number": number, "name": f"{name}: {label}", "dim": dim, "ticks": ticks, "runs": 1}
    threads = 1 if alone else every
    limit = job.limit(rates(device, threads))
    torch.set_num_threads(threads)
    gc.collect()
    budget = (0.1 if device == "cpu" else 0.02) * (5 if again else 1)
    with torch.set_grad_enabled(name.endswith("backward")):
        timings = projection.compare(job, device, with_peers, budget, tolerance=0.02)
    return {**row, "limit": limit, **timings}


def best_of(row, again):
    """Two runs of one case as one row, with the better time of ours and of each peer."""

    def better(*timings):
        return min(filter(None, timings), key=lambda timing: timing["seconds"])

    names = row["peers"] | again["peers"]
    peers = {name: better(row["peers"].get(name), again["peers"].get(name)) for name in names}
    return row | {
        "ours": better(row["ours"], again["ours"]),
        "peers": peers,
        "runs": row["runs"] + 1,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--cases", type=int, default=2 * len(NAMES))
    parser.add_argument("--only", type=int, nargs="+", help="run the cases with these numbers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--avx2", action="store_true", help="use no later instructions than AVX2")
    parser.add_argument("--json", type=Path, help="save the figures here")
    args = parser.parse_args()
    if args.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    every, rows = torch.get_num_threads(), {}
    results = {"hardware": measure.hardware(args.device), "seed": args.seed, "rows": []}
    numbers = args.only or range(args.cases)
    for _ in range(1 + RETRIES):
        for number in numbers:
            row = case(args.seed, number, args.device, every, not args.alone, number in rows)
            rows[number] = row = best_of(rows[number], row) if number in rows else row
            print(number, report.line(row), *row["dropped"].items(), flush=True)
            results["rows"] = list(rows.values())
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
        numbers = [n for n in numbers if report.counted(rows[n]) and not report.well_ahead(rows[n])]
    if not args.alone:
        print(report.survey(results))


if __name__ == "__main__":
    main()
