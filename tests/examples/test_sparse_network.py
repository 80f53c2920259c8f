import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse_network.py"


def test_the_example_learns_to_take_charge_from_ghosts():
    _, before, after = runpy.run_path(str(EXAMPLE))["main"]("toy", 4, 60, ticks=96, tracks=14)
    assert before > 0.05 and after < 0.95 * before
