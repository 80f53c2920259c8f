import numpy as np
import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree

INDEX, SIZE = oracle.staircase_index()


def lit_pairs(hits):
    """(batch, tick, cell), from (batch, rows, ticks)."""
    return hits[:, INDEX].all(1).mT.nonzero().T


@pytest.mark.parametrize(("ticks", "occupancy"), [(0, 0.5), (1, 1.0), (70, 0.4), (9, 0.0)])
def test_pairs_are_complete_and_sorted(device, dim, ticks, occupancy):
    hits = torch.rand(2, SIZE, ticks) < occupancy
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, dim).to(device)
    found = proj.active(hits.movedim(-2, dim).to(device))
    assert torch.equal(torch.stack([found.batch, found.tick, found.cell]).cpu(), lit_pairs(hits))
    single = proj.active(hits[1].movedim(-2, dim).to(device))
    assert torch.equal(single.cell, found.cell[found.batch == 1])
    assert torch.equal(single.tick, found.tick[found.batch == 1])


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_features_go_there_and_back(device, dim, reduce):
    hits = torch.rand(2, SIZE, 5) < 0.5
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, dim).to(device)
    found = proj.active(hits.movedim(-2, dim).to(device))

    def ours(frame):
        u, v, w = found.gather(frame)
        assert u.shape == (4, len(found))
        return found.scatter(u * v + w, reduce)

    def dense(frame):
        u, v, w = oracle.gather(INDEX, frame)
        return oracle.scatter(INDEX, SIZE, u * v + w, reduce, mask=hits[:, INDEX].all(1)[:, None])

    agree(ours, dense, [torch.randn(2, 4, SIZE, 5)], device, dim)


def test_too_busy_a_frame_is_refused_with_the_count(device, monkeypatch):
    monkeypatch.setattr("wirelap.projection.active.BYTES_A_PAIR", 2**50)
    proj = wl.Projector.from_cells_chans(INDEX, SIZE).to(device)
    with pytest.raises(wl.InputError, match=f"{40 * INDEX.shape[1]:,} .cell, tick. pairs; raise"):
        proj.active(torch.ones(SIZE, 40, dtype=torch.bool, device=device))


def test_the_limit_is_the_memory_left_to_this_process(monkeypatch):
    hits = torch.ones(SIZE, 6000, dtype=torch.bool)
    needed = 128 * 6000 * INDEX.shape[1]
    proj = wl.Projector.from_cells_chans(INDEX, SIZE)
    monkeypatch.setattr("wirelap.memory.available_memory", lambda: needed - 1)
    with pytest.raises(wl.InputError, match="memory available"):
        proj.active(hits)
    monkeypatch.setattr("wirelap.memory.available_memory", lambda: needed)
    assert len(proj.active(hits)) == 6000 * INDEX.shape[1]


@pytest.fixture(scope="module")
def toy():
    return wl.build("toy")


def one_cell_lit(toy, ticks, **times):
    """A frame in which cell 100 is lit at the last tick, and its pairs."""
    data = np.zeros((len(toy.channel_ids), ticks), np.float32)
    data[toy.cells_chans[:, 100], -1] = 1
    return wl.Frame(0, data, toy.channel_ids, data < 0, **times), wl.Projector(toy).active(data > 0)


def test_points_lie_along_the_drift_in_any_consistent_units(toy):
    frame, active = one_cell_lit(toy, 41)
    expected = toy.centers[100] + 32 * toy.drift[toy.face[100]]  # 40 ticks of 0.5 µs at 1.6 mm/µs
    for speed, times in [
        (1.6, frame.drift_times),
        (1.6, 0.5 * torch.arange(41)),
        (0.8, range(41)),
        (0.0016, frame.tick_times),
    ]:
        points = active.points(speed, times)
        assert points.dtype == torch.float32
        np.testing.assert_allclose(points[active.cell == 100][0], expected, atol=1e-4)


@pytest.mark.parametrize(("ticks", "first_tick"), [(2, 0), (600, 0), (1, 3000)])
def test_points_refuse_nanoseconds_with_a_speed_in_microseconds(toy, ticks, first_tick):
    frame, active = one_cell_lit(toy, ticks, first_tick=first_tick)
    with pytest.raises(wl.InputError, match=r"units must differ.*frame\.drift_times"):
        active.points(1.6, frame.tick_times)
