import runpy
from pathlib import Path

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse_network.py"


def test_the_example_learns_to_tell_the_ghosts_of_its_one_event():
    example, cells = runpy.run_path(str(EXAMPLE)), wl.build("toy")
    network, *_ = example["main"]("toy", events=1, steps=120, ticks=64, tracks=8)
    simulator = Simulator(cells, SimulationConfig(ticks=64, tracks=8))
    image, graph, real = example["labelled"](simulator, wl.Imager(cells), 0)
    chances, electrons = network(graph).sigmoid(), image.electrons
    ghosts, others = ((chances * electrons)[of].sum() / electrons[of].sum() for of in (~real, real))
    assert ghosts < 0.8 and others > 0.9
    assert 0.9 < example["cleaned"](network, image).sum() / electrons.sum() < 1.001
