"""An exported network beside wirelap's own run: `python -m benchmarks.export [TICKS...]`.

The default cross-plane network is exported for a ProtoDUNE-HD anode. Each file is called three
times in a fresh process that cannot import wirelap, as Wire-Cell would call it; TorchScript
optimises itself in the first two. The ratio is that of the fastest calls, and memory is that
process's peak (Linux).
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import wirelap as wl
from benchmarks.parts.measure import best, hardware
from wirelap.configs.training import ModelConfig
from wirelap.models.export import export
from wirelap.models.networks import build_network

TAGS = 2
CALLS = r"""
import re, sys, time, torch, warnings
from torch.jit._serialization import load
sys.modules["wirelap"] = sys.modules["numba"] = None
warnings.simplefilter("ignore")
path, (frame, wanted) = sys.argv[1], torch.load(sys.argv[2])
model = torch.export.load(path).module() if path.endswith(".pt2") else load(path)
times = []
with torch.no_grad():
    for _ in range(3):
        start = time.perf_counter()
        result = model(frame)
        times.append(time.perf_counter() - start)
torch.testing.assert_close(result, wanted, atol=1e-5, rtol=0)
print(*times, re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ticks", type=int, nargs="*", default=[600, 1500])
    parser.add_argument("--detector", default="protodune-hd")
    parser.add_argument("--formats", nargs="+", default=[".ts", ".pt2"])
    options = parser.parse_args()
    torch.manual_seed(0)
    cells = wl.build(options.detector)
    network = build_network(cells, TAGS, ModelConfig(kind="cross-plane")).eval()
    print(hardware("cpu"))
    with TemporaryDirectory() as folder, torch.no_grad():
        paths, case = [Path(folder, "net" + end) for end in options.formats], Path(folder, "case")
        for path in paths:
            start = time.perf_counter()
            export(network, cells, TAGS, path, rows=cells.channel_ids)
            seconds = time.perf_counter() - start
            print(f"{path.suffix}: {path.stat().st_size / 1e6:.0f} MB, written in {seconds:.1f} s")
        print("\n| Columns | File | wirelap, s | The three calls, s | Ratio | Peak, MB |")
        print("| ---: | --- | ---: | ---: | ---: | ---: |")
        for ticks in options.ticks:
            frame = torch.randn(1, TAGS, len(cells.planes), ticks)
            torch.save((frame, network(frame).sigmoid()), case)
            own = best(lambda frame=frame: network(frame).sigmoid(), "cpu", least=3)
            for path in paths:
                output = subprocess.check_output([sys.executable, "-c", CALLS, path, case])
                *times, peak = map(float, output.split())
                calls = ", ".join(f"{seconds:.2f}" for seconds in times)
                print(
                    f"| {ticks} | `{path.suffix}` | {own:.2f} | {calls} "
                    f"| {min(times) / own:.2f} | {peak * 1024 / 1e6:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
