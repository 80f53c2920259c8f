"""Time and memory of building, saving and loading maps: `python -m benchmarks.build [NAME...]`.

Each figure is the best of three fresh processes. Wires files are taken from WIRELAP_TEST_DATA.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

DATA = Path(os.environ.get("WIRELAP_TEST_DATA", Path(__file__).parents[2] / "shared"))
FILES = {
    "toy": None,
    "iceberg": "iceberg-wires-larsoft-v2",
    "dune-vd-crp": "dunevdcrp2-wires-larsoft-v1",
    "protodune-hd": "protodunehd-wires-larsoft-v1",
    "sbnd": "sbnd-wires-geometry-v0200",
    "microboone": "microboone-celltree-wires-v2.1",
    "icarus": "icarus-wires-dualanode-v5",
}
REPEATS = 3
CALLS = """
import sys, time
from wirelap import build, load
start = time.perf_counter()
cells = build(sys.argv[1])
middle = time.perf_counter()
load(sys.argv[2])
print(len(cells), middle - start, time.perf_counter() - middle)
"""


def run(*arguments: str) -> tuple[float, float, str]:
    """The seconds, peak MB and output of one Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, output


def measure(label: str, source: str, folder: Path) -> float:
    """Print one line of the table, and return the seconds that `wl.build` takes."""
    path = str(folder / "map.h5")
    commands = []
    for _ in range(REPEATS):
        Path(path).unlink(missing_ok=True)  # replacing a file would also time the disk's flush
        commands.append(run("-m", "wirelap", "build", source, "-o", path))
    command, peak, _ = min(commands)
    calls = [map(float, run("-c", CALLS, source, path)[2].split()) for _ in range(REPEATS)]
    cells, build, load = map(min, zip(*calls, strict=True))
    print(f"| {label} | {cells:,.0f} | {build:.2f} | {command:.2f} | {peak:.0f} | {load:.3f} |")
    return build


def scaling(folder: Path) -> None:
    """A ProtoDUNE-HD anode, and one with ten times its area."""
    source, stretch = folder / "large.toml", 10**0.5
    sizes = f"height = {5983.9 * stretch}\nwidth = {2300.16 * stretch}"
    source.write_text(f'extends = "protodune-hd"\n{sizes}')
    usual = measure("`protodune-hd`", "protodune-hd", folder)
    large = measure("the same, with ten times the area", str(source), folder)
    print(f"\nTen times the cells take {large / usual:.1f} times as long.")


def main() -> None:
    print("| Source | Cells | `wl.build`, s | `wirelap build`, s | Its peak, MB | `wl.load`, s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with TemporaryDirectory() as folder:
        for name in sys.argv[1:] or [*FILES, "scaling"]:
            if name == "scaling":
                scaling(Path(folder))
                continue
            measure(f"`{name}`", name, Path(folder))
            if (path := DATA / f"wires/{FILES[name]}.json.bz2").exists():
                measure("its wires file", str(path), Path(folder))


if __name__ == "__main__":
    main()
