import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse_network.py"


def test_the_example_learns_to_reject_ghosts():
    before, purity, efficiency = runpy.run_path(str(EXAMPLE))["main"](steps=100)
    assert before < 0.7
    assert purity > 0.85
    assert efficiency > 0.9
