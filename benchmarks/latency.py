"""Start-up, small calls, memory and real frames: `python -m benchmarks.latency`."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

import torch

import wirelap as wl
from benchmarks import report
from benchmarks.parts import measure
from benchmarks.parts.cases import Cases, trained
from benchmarks.projection import index_of

DATA = Path(os.environ.get("WIRELAP_TEST_DATA", "../shared"))

FIRST_CALL = """
import sys, time, torch, wirelap as wl
proj = wl.Projector(wl.load(sys.argv[1]))
x, y = torch.rand(proj.size, 64), torch.rand(proj.n_cells, 64)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def warm(call, budget=0.5):
    call()
    return measure.best(call, "cpu", budget)


def start_up(folder):
    command = partial(subprocess.run, capture_output=True, check=True, text=True)
    yield (
        "`wirelap --help`",
        report.ms(warm(partial(command, [sys.executable, "-m", "wirelap", "--help"]), 1)),
    )
    wl.build("protodune-hd").save(path := folder / "map.h5")
    yield "Load a map and plan a `Projector`", report.ms(warm(lambda: wl.Projector(wl.load(path))))
    for call in ("proj.gather(x, 'sum')", "proj.scatter(y)", "proj.coincidence(x)"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / str(len(call)))}
        script = [sys.executable, "-c", FIRST_CALL.format(call), path]
        times = [report.ms(float(command(script, env=environment).stdout)) for _ in range(2)]
        yield f"First `{call}`: cold compile cache; warm", "; ".join(times)


def small_calls():
    proj = wl.Projector.from_cells_chans(torch.randint(12, (3, 20)), 12)
    x, y = torch.rand(12, 4), torch.rand(20, 4)
    calls = partial(proj.gather, x, "sum"), partial(proj.scatter, y), partial(proj.coincidence, x)
    for call in calls:
        seconds = min(repeat(call, number=200, repeat=10)) / 200
        yield f"`{call.func.__name__}` of 20 cells and 4 ticks", f"{seconds * 1e6:.0f} µs"


def memory():
    cases = partial(Cases, *index_of("protodune-hd"), -2, device="cpu")
    jobs = {
        "coincidence sum": lambda c: trained(c.coincidence("sum")),
        "coincidence amax": lambda c: trained(c.coincidence("amax")),
        "cellwise MLP": lambda c: trained(c.cellwise()),
    }
    for name, ticks in [*((name, 600) for name in jobs), ("cellwise MLP", 6000)]:
        make = jobs[name]
        small = make(cases(32 if "coincidence" in name else 8))
        small.ours(small.input)  # compiles, but leaves the planning to the measured call
        job = make(cases(ticks))
        seconds, _, peak = measure.peak(partial(job.ours, job.input), "cpu")
        yield (
            f"First {name} + backward at {ticks} ticks",
            f"{report.ms(seconds)}, {peak / 1e6:.0f} MB",
        )


def real_frame():
    path = DATA / "frames/protodunehd-sp-frames-anode1.tar.bz2"
    if not path.exists():
        print(f"{path} is absent, so the real frame is left out", file=sys.stderr)
        return
    cells = wl.build("protodune-hd", anode=1)
    proj = wl.Projector(cells)
    real = torch.from_numpy(next(wl.read_frames(path, "gauss", cells.channel_ids)).data)
    hits, dense = real > 0, torch.rand(real.shape)
    for reduce in ("amax", "sum"):
        times = [warm(partial(proj.coincidence, x, reduce)) for x in (real, dense, dense[:, :600])]
        name = f"coincidence {reduce}: the real 5999 ticks; as many dense; 600 dense"
        yield name, "; ".join(map(report.ms, times))
    yield "`active` on the real frame", report.ms(warm(partial(proj.active, hits)))


def main():
    lines = ["| Work | Figure |", "| --- | --- |"]
    with TemporaryDirectory() as folder:
        for group in (start_up(Path(folder)), small_calls(), real_frame(), memory()):
            for name, figure in group:
                lines.append(f"| {name} | {figure} |")
                print(lines[-1], flush=True)
    report.fill(report.DOCS / "speed.md", "latency", "\n".join(lines))


if __name__ == "__main__":
    main()
