import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward

INDEX = oracle.random_index()
COMBINES = [None, "sum", "mean", "prod", "amin", "amax"]
WEIGHTS = {"plain": None, "N": (150,), "KN": (3, 150)}
# Each combine with and without weights. The two layouts take turns, since they meet no arithmetic.
CASES = [
    (combine, weights, -1 - (i + j) % 2)
    for i, combine in enumerate(COMBINES)
    for j, weights in enumerate(["plain", "KN", "N"][: 3 if combine in (None, "sum") else 2])
]


@pytest.mark.parametrize(("combine", "weights", "dim"), CASES)
def test_matches_indexing(device, dim, combine, weights):
    weights = WEIGHTS[weights]
    index = wl.PersistentIndex(INDEX, 23, dim).to(device)
    agree(
        lambda x, w: index.gather(x, combine, w),
        lambda x, w: oracle.gather(INDEX, x, combine, w),
        [torch.randn(2, 23, 19), weights and torch.randn(weights)],
        device,
        dim,
    )


@pytest.mark.parametrize("combine", ["amin", "amax"])
def test_ties_and_nan_go_to_the_first_plane(device, combine):
    index = wl.PersistentIndex(INDEX, 23, -2).to(device)
    agree(
        lambda x: index.gather(x, combine),
        lambda x: oracle.gather(INDEX, x, combine),
        [awkward(2, 23, 19)],
        device,
    )


def test_product_with_zeros_has_a_finite_gradient(device):
    index = wl.PersistentIndex(INDEX, 23, -2).to(device)
    frame = awkward(2, 23, 19, specials=())
    agree(
        lambda x: index.gather(x, "prod"),
        lambda x: oracle.gather(INDEX, x, "prod"),
        [frame],
        device,
    )


def test_flat_index_gives_one_tensor(device):
    index = wl.PersistentIndex([2, 0, 2], 3).to(device)
    assert index.gather(torch.tensor([1.0, 2.0, 3.0], device=device)).tolist() == [3.0, 1.0, 3.0]


def test_ray_tracer_shape(device):
    rays = oracle.random_index(size=70000, cells=50, planes=130)
    index = wl.PersistentIndex(rays, 70000).to(device)
    agree(
        lambda x, w: index.gather(x, "sum", w),
        lambda x, w: (x[rays] * w).sum(0),
        [torch.randn(70000), torch.randn(130, 50)],
        device,
    )


def test_a_gradient_that_torch_knows_to_be_zero():
    frame = torch.randn(4, requires_grad=True)
    wl.PersistentIndex([3, 0, 3], 4).gather(frame).sgn().sum().backward()
    assert frame.grad.tolist() == [0] * 4


@pytest.mark.parametrize("shape", [(1, 3), (1, 9), (2, 5), (3, 2), (5, 2), (2, 19)])
def test_threads_do_not_spill_into_each_others_cells(monkeypatch, dim, shape):
    def backwards(function, tasks, *shared):
        for task in reversed(tasks):
            function(task, *shared)

    monkeypatch.setattr("wirelap.projection.backends.cpu.cells.tasks.threads_for", lambda _: 3)
    monkeypatch.setattr("wirelap.projection.backends.cpu.threads.run", backwards)
    rows = INDEX.repeat(1, 9)
    index = wl.PersistentIndex(rows, 23, dim)
    frame = torch.randn(shape[0], 23, shape[1])
    agree(lambda x: index.gather(x, "sum"), lambda x: x[:, rows].sum(1), [frame], "cpu", dim)


@pytest.mark.parametrize("ticks", [8, 13, 37, 64])
@pytest.mark.parametrize("combine", ["sum", "prod"])
def test_rows_that_are_read_seldom_from_a_sliced_frame(device, ticks, combine):
    index, frame = torch.randint(50, (2, 70)), torch.randn(2, 100, ticks + 3)
    rows = wl.PersistentIndex(index, 50, dim=-2).to(device)
    agree(
        lambda x: rows.gather(x[:, ::2, 3:], combine),
        lambda x: getattr(x[:, ::2, 3:][:, index], combine)(1),
        [frame],
        device,
    )
