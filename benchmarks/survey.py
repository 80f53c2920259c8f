"""Time a seeded sample of shapes that nobody tuned for: `python -m benchmarks.survey`.

The peers are those of `benchmarks.projection`, without `torch.compile`.
"""

import argparse
import random
from functools import cache
from statistics import median

import torch

from benchmarks import projection, report
from benchmarks.cases import JOBS, Cases

DETECTORS = ["toy", "iceberg", "dune-vd-crp", "protodune-hd", "microboone", "sbnd", "icarus"]
DTYPES = [torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16]
TICKS = [1, 2, 3, 8, 13, 50, 100, 257, 600, 6000]
MOST = 25_000_000  # cells x ticks, so that the peers finish

index_of = cache(projection.index_of)


def reordered(index, size, rows):
    if rows == "shuffled rows":
        return torch.randperm(size)[index]
    if rows == "as built":
        return index
    return (torch.rand(index.shape) ** (1 if rows == "uniform index" else 8) * size).long()


def draw(rng, name):
    detector, kind = rng.choice(DETECTORS), rng.choice(["overlap", "nearest"])
    index, size = index_of(detector, cells=kind)
    rows = rng.choice(["as built"] * 3 + ["shuffled rows", "uniform index", "skewed index"])
    ticks = rng.choice([t for t in TICKS if t * index.shape[1] <= MOST])
    dim, dtype, threads = rng.choice([-2, -1]), rng.choice(DTYPES), rng.choice([1, None, None])
    job = JOBS[name][0](Cases(reordered(index, size, rows), size, dim, ticks, "cpu", dtype, False))
    words = [detector, kind, rows, str(dtype).removeprefix("torch.")]
    if rng.random() < 0.2 and isinstance(job.input, torch.Tensor):
        job.input = job.input.repeat_interleave(2, -1)[..., ::2]
        words.append("strided")
    label = ", ".join(words + ["1 thread"] * bool(threads))
    return job, threads, {"name": f"{name}: {label}", "dim": dim, "ticks": ticks, "limit": 0}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, every = random.Random(args.seed), torch.get_num_threads()
    torch.manual_seed(args.seed)
    names, rows = [name for name in JOBS if name != "ray tracer"], []
    for number in range(args.cases):
        job, threads, row = draw(rng, names[number % len(names)])
        torch.set_num_threads(threads or every)
        rows.append(row | projection.compare(job, "cpu", budget=0.05, tolerance=0.02))
        print(report.line(rows[-1]), *rows[-1]["dropped"].items(), flush=True)
    rows = [row for row in rows if row["peers"] and report.fastest(row)[1]["seconds"] > 1e-3]
    rows.sort(key=report.ratio)
    ratios = [report.ratio(row) for row in rows]
    summary = (
        f"Of {args.cases} cases (seed {args.seed}), {len(rows)} have a fastest peer that gives the "
        f"same result and takes over 1 ms. The median ratio is {median(ratios):.1f}x, and "
        f"{sum(ratio < 2 for ratio in ratios)} are under 2x. The eight worst and the three best:"
    )
    lines = "\n".join(map(report.line, rows[:8] + rows[-3:]))
    report.fill(report.DOCS / "speed.md", "survey", f"{summary}\n\n{report.HEADER}\n{lines}")


if __name__ == "__main__":
    main()
