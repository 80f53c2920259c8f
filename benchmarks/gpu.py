"""Everything that needs a GPU, in one command: tests, launch-parameter sweep and benchmarks."""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import wirelap as wl
from benchmarks import projection, report, tune
from benchmarks.parts import imaging_events, measure

FOLDERS = ["tests/projection", "tests/imaging", "tests/models"]
STEPS = ["tests", "host", "sweep", "bench", "imager", "survey"]


def python(*words, **options):
    return subprocess.call([sys.executable, "-m", *map(str, words)], **options)


def imager(detector, device, ticks):
    """The lines of a table: a simulated event of each kind, imaged on the device and on the CPU."""
    cells = wl.build(detector)
    imagers = [(wl.Imager(cells).to(each), each) for each in (device, "cpu")]
    yield f"| Event | {measure.hardware(device)} | {measure.hardware('cpu')} |\n| --- | --- | --- |"
    for kind in imaging_events.KINDS:
        frame = imaging_events.event(cells, kind, 0, ticks)[0]
        times = [measure.best(partial(run, frame), each, 0, least=3) for run, each in imagers]
        yield f"| {kind} | {' | '.join(map(report.ms, times))} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write here, and leave the docs alone")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--dry-run", action="store_true", help="rehearse most of it on the CPU")
    args = parser.parse_args(arguments)
    if args.dry_run and not args.out:
        parser.error("--dry-run needs --out, since its figures mean nothing")

    out = args.out or report.RESULTS
    out.mkdir(parents=True, exist_ok=True)
    device, detector, ticks = ("cpu", "toy", 16) if args.dry_run else ("cuda", "protodune-hd", None)
    budget = 0 if args.dry_run else None
    start, status = time.monotonic(), 0
    if "tests" in args.steps:
        workers = ["--collect-only", "-qq"] if args.dry_run else ["-n", "14"]
        status = python("pytest", "-q", "--tb=short", *FOLDERS, "-k", "cuda or gpu", *workers)
    if "host" in args.steps and not args.dry_run:
        with (out / "host.md").open("w") as file:
            status |= python("benchmarks.host", stdout=file)
    if "sweep" in args.steps:
        most = sum(map(len, (tune.tuning.GATHER, tune.tuning.SCATTER, tune.tuning.PAIR)))
        found = tune.sweep(detector, ticks or 600, device, most if args.dry_run else None)
        lines = [json.dumps([name, *row]) for name, rows in found.items() for row in rows]
        (out / "launch.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
        for name, rows in found.items():
            print(name, *rows[0], flush=True)
    if "bench" in args.steps:
        results = projection.run(
            device, detector, ticks=ticks, save=out / "gpu.json", budget=budget
        )
        if args.out:
            (out / "gpu.md").write_text(report.table(results) + "\n")
    if "imager" in args.steps:
        lines = imager(detector, device, 100 if args.dry_run else 4000)
        (out / "gpu_imager.md").write_text("\n".join(lines) + "\n")
    if "survey" in args.steps and not args.dry_run:  # with the layers, pairs and portable copies
        status |= python("benchmarks.survey", "--device", device, "--json", out / "gpu_survey.json")
    if not args.out:
        report.publish()
    print(f"{time.monotonic() - start:.0f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
