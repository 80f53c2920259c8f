"""A dense coincidence from few ticks to many: `python -m benchmarks.coincidence`.

The peers are those of `benchmarks.projection` that stay in the cache, which are the fastest. Both
sides are timed in turns, so that a busy moment of the machine slows neither alone.
"""

import argparse
from functools import partial

import torch

from benchmarks.parts.cases import Cases
from benchmarks.parts.measure import best, hardware
from benchmarks.projection import index_of

TICKS, TURNS = [16, 24, 32, 48, 64, 100, 256, 600], 3
JOBS = {"sum": ("sum",), "amax": ("amax",), "amax, signed": ("amax", torch.randn)}


def compared(job):
    """Our best time, and the ratio of the fastest peer's to it."""
    sides = {"ours": job.ours, **job.peers()}
    del sides["eager"]
    for side in sides.values():
        torch.testing.assert_close(side(job.input), job.ours(job.input), rtol=1e-4, atol=1e-4)
    turns = [
        {name: best(partial(side, job.input), "cpu", 0.1) for name, side in sides.items()}
        for _ in range(TURNS)
    ]
    ours, *peers = (min(turn[name] for turn in turns) for name in sides)
    return f"{ours * 1e3:.3g} ms, **{min(peers) / ours:.0f}x**"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, nargs="+", default=TICKS)
    parser.add_argument("--dim", type=int, default=-2, choices=[-2, -1])
    args, (index, size) = parser.parse_args(), index_of("protodune-hd")
    print(f"{hardware('cpu')}\n\n| Ticks | {' | '.join(JOBS)} |")
    for ticks in args.ticks:
        cases = Cases(index, size, args.dim, ticks, "cpu", compile=False)
        figures = (compared(cases.coincidence(*job)) for job in JOBS.values())
        print(f"| {ticks} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
