"""Everything that needs a GPU, in one command: tests, launch-parameter sweep and benchmark."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import projection, report, tune

FOLDERS = ["tests/projection", "tests/imaging", "tests/models"]
STEPS = ["tests", "sweep", "bench"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write here, and leave the docs alone")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU, at toy size")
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
        command = ["pytest", "-q", "--tb=short", *FOLDERS, "-k", "cuda or gpu", *workers]
        status = subprocess.call([sys.executable, "-m", *command])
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
        else:
            report.publish()
    print(f"{time.monotonic() - start:.0f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
