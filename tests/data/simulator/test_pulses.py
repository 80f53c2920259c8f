import numpy as np
import pytest

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.data.simulator.pulses import keep_pulses

CELLS = wl.build("toy")


def test_a_pulse_loses_the_line_between_its_ends_and_may_be_split_at_a_valley():
    waves = np.array([[0, 1, 6, 9, 5, 8, 7, 2, 1, 4, 0]], np.float32)
    whole, split = (keep_pulses(waves, waves > 8, waves > 3, 0, split) for split in (False, True))
    np.testing.assert_allclose(whole[0, 2:7], waves[0, 2:7] - np.linspace(1, 2, 7)[1:-1], 1e-6)
    np.testing.assert_allclose(split[0, 2:7], [6 - 7 / 3, 9 - 11 / 3, 0, 4, 4], 1e-6)
    assert not whole[0, :2].any() and not whole[0, 7:].any()


@pytest.mark.parametrize(
    ("direction", "kept"), [((0.5, 0.4, 1), (0.85, 1.1)), ((1, 0, 0), (0, 0.2))]
)
def test_gauss_keeps_a_tracks_charge_unless_it_runs_along_the_drift(direction, kept, tmp_path):
    rows = np.zeros((200, 7))
    steps = np.arange(200)[:, None] * np.divide(direction, np.linalg.norm(direction))
    rows[:, 1], rows[:, 2:5] = 5000, steps + np.array([60, -50, -90])
    np.savez(tmp_path / "d.npz", depo_data_0=rows)
    simulator = Simulator(CELLS, SimulationConfig(deposits=tmp_path / "d.npz", dead_fraction=0))
    gauss, truth = simulator.event(0, ["gauss", "deposplat"]).data
    near = sum(np.roll(truth, (a, b), (0, 1)) for a in (-1, 0, 1) for b in (-4, 0, 4)) > 0
    u, v, w = ((gauss * near)[CELLS.planes == k].sum() / 1e6 for k in range(3))
    assert kept[0] < (u + v) / 2 < kept[1] and w == pytest.approx(truth.sum() / 3e6, rel=0.08)
    assert gauss.min() == 0 and (gauss > 0).mean() < 0.05


def test_gauss_changes_no_other_tag():
    simulator = Simulator(CELLS, SimulationConfig(ticks=100))
    everything = simulator.event(3)
    np.testing.assert_array_equal(
        everything.data[:-1], simulator.event(3, simulator.tags[:-1]).data
    )
    np.testing.assert_array_equal(everything.data[-1], simulator.event(3, "gauss").data)
