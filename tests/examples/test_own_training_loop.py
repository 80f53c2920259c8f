import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_training_loop.py"


def test_the_example_learns_to_find_tracks():
    assert runpy.run_path(str(EXAMPLE))["main"](steps=120) > 0.7
