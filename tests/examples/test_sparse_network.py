import runpy
from pathlib import Path

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse_network.py"


def test_the_example_learns_to_take_charge_from_the_ghosts_of_its_one_event():
    example, cells = runpy.run_path(str(EXAMPLE)), wl.build("toy")
    network, *_ = example["main"]("toy", events=1, steps=120, ticks=64, tracks=8)
    simulator = Simulator(cells, SimulationConfig(ticks=64, tracks=8))
    image, _, real = example["labelled"](simulator, wl.Imager(cells), 0)
    before, after = image.electrons, example["cleaned"](network, image)
    assert after[~real].sum() < 0.8 * before[~real].sum()
    assert before[real].sum() * 0.98 < after.sum() <= before.sum() * 1.001
