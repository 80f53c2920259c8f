"""The commands end to end, each in a new process, with warm file and compile caches.

The floor is a process that imports torch, Numba and h5py, and decompresses the file to nowhere.
The commands pause the garbage collector while they import, so the floor is timed that way too.

With --files N, each command takes N copies of the real file. It is set beside the time to
decompress them, its own start-up, and its work, which is its time on the files decompressed. Then
two tasks share them, are killed, and resume.

With --anodes N, one event with the real frame on each of N anodes is imaged, for its peak memory.

With --survey, the commands run on each of N seeded random settings, beside a floor that imports
the libraries which the command needs and reads its input. Where a command takes a second longer
than its floor, both are timed again, and each keeps its better time.
"""

import argparse
import bz2
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import wirelap as wl
from wirelap.configs import detector_presets
from wirelap.configs.training import DataConfig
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


READ = """
import sys, tarfile, zipfile, h5py, typer, {libraries}
for path in sys.argv[1:]:
    names = [f"frame_{{tag}}_0.npy" for tag in {tags}]
    if path.endswith(("map.h5", ".ckpt")):
        open(path, "rb").read()
    elif path.endswith(".h5"):
        [h5py.File(path)[f"0/frame_{{tag}}"][:] for tag in {tags}]
    elif ".tar" in path:
        tar = tarfile.open(path)
        [tar.extractfile(member).read() for member in tar if member.name in names]
    else:
        list(map(zipfile.ZipFile(path).read, names))
"""
# One step on a short event: enough for a run that `predict` and `export` can take.
TRAINING = """
detector = "map.h5"
model = {{ kind = "{kind}", width = {width} }}
simulation = {{ ticks = 64 }}
training = {{ steps = 1, validation_events = 1 }}
"""
TICKS = [1, 2, 10, 50, 200, 600, 2000, 6000]
# The most channels x ticks in each format, so that its compressor finishes in a few seconds.
PIXELS = {"h5": 16e6, "tar": 16e6, "npz": 4e6, "zip": 4e6, "tar.gz": 4e6, "tar.bz2": 2e6}
POINTS = ["h5", "h5", "zip", "png"]


def run(arguments, folder, environment=None, exits=(0,)):
    """The seconds and the peak memory, in MB, of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in exits:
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


def many_files(folder, count, commands, device):
    """Print each command's time on `count` files, beside what its parts take."""
    with bz2.open(FRAMES) as stream, (folder / "plain.tar").open("wb") as plain:
        shutil.copyfileobj(stream, plain)
    for kind, source in (("tar.bz2", FRAMES.resolve()), ("tar", folder / "plain.tar")):
        for index in range(count):
            (folder / f"in{index:03}.{kind}").symlink_to(source)
    # Both take the same time for every file, so a few stand for all.
    few = min(count, 10)
    start = time.perf_counter()
    for _ in range(few):
        with bz2.open(FRAMES) as stream:
            while stream.read(2**20):
                pass
    decompress = (time.perf_counter() - start) * count / few
    print(f"| {count} files | Time, s | Decompress, s | Work, s | Start-up, s | Ratio | Peak, MB |")
    print("|---" * 7 + "|")
    for name in commands:
        output = [] if name == "check" else ["-o", "out/{name}.h5"]
        words = ["-m", "wirelap", name, "map.h5", "--device", device, *output]
        one = min(run([*words, "plain.tar"], folder)[0] for _ in range(2))
        work = (run([*words, "plain.tar", "in00?.tar"], folder)[0] - one) / few
        seconds, memory = run([*words, "in*.tar.bz2"], folder)
        parts = (decompress, work * count, one - work)
        columns = " | ".join(f"{value:.1f}" for value in (seconds, *parts))
        print(f"| `{name}` | {columns} | {seconds / sum(parts):.2f} | {memory:,.0f} |")


def killed_tasks(folder, device):
    """Two tasks share ten files, are killed once three are done, and resume."""
    command = [sys.executable, "-m", "wirelap", "project", "map.h5", "in00?.tar", "--resume"]
    command += ["-o", "shared/{name}.h5", "--device", device]

    def start():
        options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        places = ({"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01")
        return [subprocess.Popen(command, env=os.environ | env, **options) for env in places]

    def finished():
        return len(list(folder.glob("shared/*.h5")))

    tasks = start()
    while finished() < 3 and any(task.poll() is None for task in tasks):
        time.sleep(0.02)
    for task in tasks:
        task.kill()
        task.communicate()
    before = finished()
    after = sum(task.communicate()[0].count(b"\n") for task in start())
    print(f"\nTwo tasks wrote {before} outputs before SIGKILL and {after} after, of {finished()}.")


def prepare_module(folder, anodes):
    """Write a detector of ProtoDUNE's anodes in rows, and one event with the real frame on each."""
    places = (
        f"{{ ident = {n}, position = [{7300 * (n // 25)}, 0, {2320 * (n % 25)}] }}"
        for n in range(anodes)
    )
    (folder / "module.toml").write_text(f'extends = "protodune-hd"\nanodes = [{", ".join(places)}]')
    (frame,) = wl.read_frames(FRAMES)
    ids = frame.channel_ids - frame.channel_ids.min()
    copies = (
        replace(frame, channel_ids=ids + n * len(ids), tags=(f"gauss{n}",)) for n in range(anodes)
    )
    write_frames(folder / "module.tar.gz", copies)


def survey_case(rng, folder, device, preset):
    """Yield (ratio, command, settings, seconds, floor) for each command, on random settings."""
    cells, threads = rng.choice(["overlap", "nearest"]), rng.choice([1, os.cpu_count()])
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    settings = f"{preset}, {cells}, {threads} thread(s)"

    def timed(command, libraries, *inputs, tags=("deposplat",), label="`{}`"):
        words, script = command.split(), READ.format(libraries=libraries, tags=tags)
        exits = (0, 2) if words[0] == "check" else (0,)  # A few ticks cannot test a map.

        def both():
            if words[0] == "train":  # A run is never overwritten.
                shutil.rmtree(folder / "run", ignore_errors=True)
            jobs = ["-m", "wirelap", *words], ["-c", script, *inputs]
            return [run(job, folder, environment, exits)[0] for job in jobs]

        seconds, floor = first = both()
        if seconds > floor + 1:  # It may have compiled a kernel, or met a busy spell.
            seconds, floor = map(min, first, both())
        return seconds / floor, label.format(words[0]), settings, seconds, floor

    yield timed(f"build {preset} --cells {cells} -o map.h5", "pydantic.main")
    yield timed("info map.h5", "pydantic.main", "map.h5")
    yield timed("plot map.h5 -o map.png", "pydantic.main, matplotlib.figure", "map.h5")
    ending, channels = rng.choice(list(PIXELS)), len(wl.load(folder / "map.h5").channel_ids)
    ticks = rng.choice([count for count in TICKS if count * channels <= PIXELS[ending]])
    frames, of_map, settings = f"in.{ending}", settings, f"{settings}, {ticks} tick(s), {ending}"
    simulate = f"simulate --map map.h5 --events 1 --ticks {ticks} -o {frames}"
    yield timed(simulate, "pydantic.main", "map.h5")
    options, of_frames = f"--tag deposplat --device {device}", settings
    for command in ("check", f"project -o out.{ending}"):
        yield timed(f"{command} map.h5 {frames} {options}", "torch, numba", "map.h5", frames)
    points = rng.choice(POINTS)
    settings = f"{of_frames} to {points}"
    command = f"image map.h5 {frames} -o points.{points} {options}"
    yield timed(
        command, "torch, numba" + ", matplotlib.figure" * (points == "png"), "map.h5", frames
    )

    copies = [f"copy{n}.{ending}" for n in range(rng.choice([3, 10]))]
    for name in copies:
        (folder / name).symlink_to(frames)
    name = rng.choice(["project", "image"])
    command = f"{name} map.h5 copy*.{ending} -o many/{{name}}.h5 {options}"
    settings = f"{of_frames}, `{name}` of {len(copies)}"
    yield timed(command, "torch, numba", "map.h5", *copies, label="many files")

    kind, width = rng.choice(["unet", "cross-plane", "cell-conv"]), rng.choice([4, 8, 16])
    (folder / "net.toml").write_text(TRAINING.format(kind=kind, width=width))
    settings, inputs = f"{of_map}, {kind} of width {width}", ("map.h5", "run/last.ckpt")
    yield timed(f"train net.toml -o run --device {device}", "lightning, numba", "map.h5")
    saved = rng.choice(["ts", "pt2"])
    settings += f", {saved}"
    yield timed(f"export run -o net.{saved}", "torch, numba, pydantic.main", *inputs)
    settings = f"{of_frames}, {kind} of width {width}"
    command = f"predict run {frames} -o roi.{ending} --device {device}"
    yield timed(command, "torch, numba, pydantic.main", *inputs, frames, tags=DataConfig().inputs)


def survey(count, seed, device):
    rng, presets = random.Random(seed), list(detector_presets())
    rng.shuffle(presets)
    warming = READ.format(libraries="lightning, numba, matplotlib.figure", tags=())
    run(["-c", warming], None)  # the file cache
    cases = []
    for preset in islice(cycle(presets), count):
        with TemporaryDirectory() as name:
            cases.append(list(survey_case(rng, Path(name), device, preset)))
    print(f"{count} cases, seed {seed}: each command's worst and best.\n")
    print("| Command | Median ratio | Settings | Time, s | Floor, s | Ratio |\n" + "|---" * 6 + "|")
    for rows in zip(*cases, strict=True):
        middle = median(row[0] for row in rows)
        for label, (ratio, _, settings, seconds, floor) in (
            (f"{rows[0][1]} | {middle:.2f}", max(rows)),
            ("|", min(rows)),
        ):
            print(f"| {label} | {settings} | {seconds:.2f} | {floor:.2f} | {ratio:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1, help="copies of the real event")
    parser.add_argument("--files", type=int, metavar="N", help="time N copies of the real file")
    parser.add_argument("--anodes", type=int, metavar="N", help="image one event on N anodes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the commands that contain this")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--survey", type=int, metavar="N", help="time N random settings")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.survey:
        survey(options.survey, options.seed, options.device)
        return
    if not (WIRES.exists() and FRAMES.exists()):
        print(f"Skipped: the real ProtoDUNE-HD files are not under WIRELAP_TEST_DATA ({DATA})")
        return
    with TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(prepare, folder, options.events).result()
            if options.anodes:
                pool.submit(prepare_module, folder, options.anodes).result()
        if options.anodes:
            words = ["image", "module.toml", "module.tar.gz", "-o", "points.h5"]
            seconds, memory = run(["-m", "wirelap", *words, "--device", options.device], folder)
            print(f"One event on {options.anodes} anodes: {seconds:.0f} s, {memory:,.0f} MB")
            return
        if options.files:
            names = [name for name in ("check", "project", "image") if options.only in name]
            many_files(folder, options.files, names, options.device)
            killed_tasks(folder, options.device)
            return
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
