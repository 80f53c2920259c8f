"""The frame commands end to end, each in a new process, with warm file and compile caches.

The floor is a process that imports torch, Numba and h5py, and decompresses the file to nowhere.
The commands pause the garbage collector while they import, so the floor is timed that way too.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import wirelap as wl
from wirelap.data import write_frames

DATA = Path(os.environ.get("WIRELAP_TEST_DATA", Path(__file__).parents[2] / "shared"))
WIRES = DATA / "wires/protodunehd-wires-larsoft-v1.json.bz2"
FRAMES = DATA / "frames/protodunehd-sp-frames-anode1.tar.bz2"
FLOOR = """
import bz2, sys, torch, numba, h5py
with bz2.open(sys.argv[1]) as stream:
    while stream.read(2**20):
        pass
"""
NO_COLLECTION = f"import gc; gc.disable(){FLOOR}gc.freeze()"
COMMANDS = [
    "check",
    "project -o out.h5",
    "project -o out.tar.gz",
    "project -o out.tar.bz2",
    "image -o points.h5",
    "image -o points.png",
]


def run(arguments, folder):
    """The seconds and the peak memory, in MB, of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 1024
    )


def prepare(folder, events):
    """Write the map, and the real event's archive with that many copies of the event."""
    wl.build(WIRES, anode=1).save(folder / "map.h5")
    if events > 1:
        (frame,) = wl.read_frames(FRAMES, ["gauss1", "wiener1"])
        write_frames(folder / "frames.tar.bz2", (replace(frame, ident=i) for i in range(events)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1, help="copies of the real event")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the commands that contain this")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not (WIRES.exists() and FRAMES.exists()):
        print(f"Skipped: the real ProtoDUNE-HD files are not under WIRELAP_TEST_DATA ({DATA})")
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(prepare, folder, options.events).result()
        frames = FRAMES.resolve() if options.events == 1 else folder / "frames.tar.bz2"
        jobs = {"start up and decompress": ["-c", FLOOR, frames]}
        jobs["the same, with no garbage collection"] = ["-c", NO_COLLECTION, frames]
        for command in (command for command in COMMANDS if options.only in command):
            words = [*command.split(), "map.h5", frames, "--device", options.device]
            jobs[f"`{command}`"] = ["-m", "wirelap", *words]
        # In turns, so that a busy spell slows them all. The best leaves out a cold first run.
        turns = [[run(job, folder) for job in jobs.values()] for _ in range(options.repeats)]
    best = [min(runs) for runs in zip(*turns, strict=True)]
    print(f"| {options.events} event(s) | Time, s | Ratio | Peak memory, MB |\n|---|---|---|---|")
    for label, (seconds, memory) in zip(jobs, best, strict=True):
        print(f"| {label} | {seconds:.2f} | {seconds / best[0][0]:.2f} | {memory:,.0f} |")


if __name__ == "__main__":
    main()
