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


def some_pairs(toy, device, seed, dim=-2, occupancy=0.25):
    hits = torch.rand(2, len(toy.channel_ids), 3, generator=torch.Generator().manual_seed(seed))
    return wl.Projector(toy, dim).to(device).active(hits.movedim(-2, dim).to(device) < occupancy)


# Triton's interpreter would only be slow to find the pairs: what follows is the same as in torch.
on_backends = pytest.mark.parametrize(
    "device", ["reference", "cpu", *["cuda"] * torch.cuda.is_available()], indirect=True
)


@on_backends
def test_a_subset_keeps_its_order_and_can_gather(toy, device, dim):
    active = some_pairs(toy, device, 0, dim)
    frame = torch.rand(2, len(toy.channel_ids), 3, device=device).movedim(-2, dim)
    whole, mask = active.gather(frame)[1], torch.rand(len(active), device=device) < 0.3
    for chosen in (mask, mask.cpu().numpy(), mask.nonzero()[:, 0], [0, 5, -1], slice(3, 9), []):
        part = active[chosen]
        for name in ("batch", "tick", "cell"):
            assert torch.equal(getattr(part, name), getattr(active, name)[chosen])
        assert torch.equal(part.gather(frame)[1], whole[chosen])
        assert torch.equal(part.points(1, range(3)), active.points(1, range(3))[chosen])
    for bad in ([5, 2], [2, 2], 3, mask[1:], [len(active)], torch.ones(2), "U"):
        with pytest.raises(wl.InputError, match="pairs"):
            active[bad]


@pytest.mark.parametrize("kind", ["u1", "i2", "u4", "u8"])
def test_indices_may_have_any_integer_type(toy, kind):
    active, every = some_pairs(toy, "cpu", 0)[:9], np.arange(9, dtype=kind)
    assert torch.equal(active[every].cell, active.cell)  # torch would take uint8 for a mask
    assert torch.equal(active[every[2:4]].cell, active.cell[2:4])
    assert active.find(active.cell[0], every[active.tick[0]], every[0]) == 0


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_find_can_be_traced_and_mapped(toy):
    active = some_pairs(toy, "cpu", 1)
    pairs = torch.stack([active.cell, active.tick, active.batch])
    traced = torch.jit._trace.trace(lambda *x: active.find(*x), pairs[:, :4].unbind())
    for find in (traced, torch.vmap(active.find)):
        assert find(*pairs[:, 4:8]).tolist() == [4, 5, 6, 7]


@on_backends
def test_find_gives_each_pair_s_index_or_minus_one(toy, device):
    active = some_pairs(toy, device, 1)
    table = torch.full((4, 5, len(toy) + 2), -1, device=device)  # one too many at each end
    table[active.batch + 1, active.tick + 1, active.cell + 1] = torch.arange(len(active)).to(device)
    batch, tick, cell = np.ogrid[-1:3, -1:4, -1 : len(toy) + 1]
    assert torch.equal(active.find(cell, tick, batch), table)
    order = torch.randperm(len(active)).to(device)
    assert torch.equal(
        active.find(active.cell[order], active.tick[order], active.batch[order]), order
    )
    assert active[:0].find([0, 1], 0, 0).tolist() == [-1, -1] and active.find([], 0, 0).shape == (
        0,
    )
    for arguments, cause in [
        ((0, 0), "needs `batch`"),
        ((0.5, 0, 0), "cell must be integers"),
        ((0, None, 0), "tick must be integers"),
        (([0, 1], [0, 1, 2], 0), "shape"),
    ]:
        with pytest.raises(wl.InputError, match=cause):
            active.find(*arguments)


@on_backends
@pytest.mark.parametrize(
    ("wires", "ticks"), [(1, 1), (0, 2), (2, 0), (0, 0), (7, 1), (10**30, 10**30)]
)
def test_neighbors_are_those_of_comparing_every_two_pairs(toy, device, wires, ticks):
    for seed, occupancy in enumerate([0.0, 0.08, 0.2, 1.0]):
        active = some_pairs(toy, device, seed, occupancy=occupancy)
        active = active[active.cell % (len(toy) // 2) < 90] if occupancy == 1 else active
        cell = active.cell.cpu()
        places = [
            active.batch.cpu(),
            active.tick.cpu(),
            *torch.tensor([toy.face.tolist(), *toy.wires.tolist()])[:, cell],
        ]
        joined = ~torch.eye(len(active), dtype=torch.bool)
        for place, reach in zip(places, [0, ticks, 0, wires, wires, wires], strict=True):
            joined &= (place[:, None] - place).abs() <= min(reach, 999)
        assert torch.equal(active.neighbors(wires, ticks).cpu(), joined.nonzero().T)


@on_backends
def test_too_many_neighbors_are_refused_with_the_count(toy, device, monkeypatch):
    active = some_pairs(toy, device, 0, occupancy=1)[::2]
    count = active.neighbors(2).shape[1]
    monkeypatch.setattr("wirelap.projection.active.BYTES_AN_EDGE", (2**40, 2**40))
    with pytest.raises(wl.InputError, match="edges needs"):
        active.neighbors(2)
    seen = []
    monkeypatch.setattr("wirelap.projection.active._admit_edges", lambda _, n: seen.append(n))
    assert active.neighbors(2).shape[1] == seen[-1] == count


def test_neighbors_need_wires_and_whole_numbers(toy):
    with pytest.raises(wl.InputError, match="wires must be a whole number"):
        some_pairs(toy, "cpu", 0).neighbors(1.5)
    with pytest.raises(wl.InputError, match="need wire numbers"):
        some_pairs(toy.coarsen(2), "cpu", 0).neighbors()
