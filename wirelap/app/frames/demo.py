"""`wirelap demo`: from wires to cells and back on a full anode, and then to the charge in 3D."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch

from wirelap.app.devices import choose_device
from wirelap.app.plots.frames import save
from wirelap.app.plots.image import demo_figure
from wirelap.app.terminal import printable
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.geometry import build
from wirelap.imaging.imager import Imager
from wirelap.projection import Projector

_EVENT = SimulationConfig(seed=3, ticks=600, tracks=10, dead_fraction=0, steep_fraction=0)


def _timed[Result](work: Callable[[], Result], device: torch.device) -> tuple[Result, str]:
    start = perf_counter()
    result = work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result, f"{1000 * (perf_counter() - start):>9,.1f} ms"


def run_demo(folder: Path, device_name: str) -> None:
    device = choose_device(device_name)
    folder.mkdir(parents=True, exist_ok=True)

    def step[Result](label: str, work: Callable[[], Result], again: bool = False) -> Result:
        print(f"  {label:<42}", end="", flush=True)
        result, time = _timed(work, device)
        print(f"{_timed(work, device)[1]}   first call {time.strip()}" if again else time)
        return result

    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    print(f"One ProtoDUNE-HD anode, on {device}{threads}. A first call may compile its kernels.")
    cells = step("build the map", lambda: build("protodune-hd"))
    projector = step("plan the projector", lambda: Projector(cells).to(device))
    simulator = Simulator(cells, _EVENT)
    frame = step(f"simulate {_EVENT.tracks} tracks", lambda: simulator.event(tags="gauss"))

    hits = torch.from_numpy(frame.data > 0).to(device)
    active = step("to the cells: the lit pairs", lambda: projector.active(hits), again=True)
    step("there and back: hits", lambda: projector.coincidence(hits), again=True)
    dense = torch.rand(hits.shape, device=device)
    step("there and back: dense float32", lambda: projector.coincidence(dense, "sum"), again=True)
    imager = step("plan the imager", lambda: Imager(cells).to(device))
    image = step("solve for the charge in 3D", lambda: imager(frame), again=True)

    channels, ticks = hits.shape
    print(
        f"{channels:,} channels x {ticks} ticks are {4e-6 * channels * ticks:.0f} MB. As "
        f"{len(cells):,} cells they would be {4e-9 * len(cells) * ticks:.1f} GB, never written."
    )
    print(f"The image has {len(image):,} points, and {image.explained[2]:.1%} of the charge on W.")
    save(demo_figure(cells, frame.data > 0, active, image, imager.rebin), folder / "demo.png")
    print(printable(f"The picture is {folder / 'demo.png'}"))
