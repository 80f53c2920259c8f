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
    monkeypatch.setattr("wirelap.projection.active._memory", lambda _: 10000)
    proj = wl.Projector.from_cells_chans(INDEX, SIZE).to(device)
    with pytest.raises(wl.InputError, match=f"{40 * INDEX.shape[1]:,} .cell, tick. pairs"):
        proj.active(torch.ones(SIZE, 40, dtype=torch.bool, device=device))
