"""The CPU's loops for an index of one plane: row by row, and with one crowded row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.cells import gather, rowwise, scatter


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(threads, "threads_for", lambda _: 3)


@pytest.fixture
def by_rows(monkeypatch):
    monkeypatch.setattr(scatter, "sweep", None)
    monkeypatch.setattr(gather, "to_cells", None)


@pytest.mark.parametrize("reduce", ["sum", "amax", "amin"])
def test_any_rows_and_ticks_with_ties_and_nans(reduce, by_rows):
    ticks = st.sampled_from([8, 13, 16, 45, rowwise.CHUNK + 5])

    @given(st.integers(1, 60), st.integers(1, 2), ticks)
    def check(cells, batch, ticks):
        rows = oracle.random_index(5, cells, 1, seed=cells)  # up to three batches of cells a row
        index = wl.PersistentIndex(rows, 5, -2)
        agree(
            lambda x, y: (index.gather(x, "sum"), index.scatter(y[..., 1:], reduce)),
            lambda x, y: (
                oracle.gather(rows, x, "sum"),
                oracle.scatter(rows, 5, y[..., 1:], reduce),
            ),
            [awkward(batch, 5, ticks), awkward(batch, cells, ticks + 1)],
            "cpu",
        )

    check()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weighted", [False, True])
def test_types_and_weights(device, dtype, weighted):
    rows = oracle.random_index(9, 40, 1)
    index, eps = wl.PersistentIndex(rows, 9, -2).to(device), torch.finfo(dtype).eps

    def ours(x, y, w=None):
        return index.gather(x, "sum", w), index.scatter(y, "sum", w), index.scatter(y, "amax", w)

    def plain(*inputs):
        x, y, w = *(x.double() for x in inputs), *[None] * (not weighted)
        found = (oracle.scatter(rows, 9, y, reduce, w) for reduce in ("sum", "amax"))
        return [z.to(dtype) for z in (oracle.gather(rows, x, "sum", w), *found)]

    inputs = [torch.randn(1, 9, 20), torch.randn(1, 40, 20), torch.randn(1, 40)][: 2 + weighted]
    agree(ours, plain, [x.to(dtype) for x in inputs], device, rtol=4 * eps, atol=32 * eps)


def test_a_gather_keeps_every_bit(by_rows):
    frame = torch.tensor([[-0.0, 6e-8, -torch.inf, 65504] * 5]).half()
    copies = wl.PersistentIndex([0, 0], 1, -2).gather(frame)
    assert torch.equal(copies.view(torch.int16), frame.view(torch.int16).expand(2, -1))


@pytest.mark.parametrize("ticks", [1, 3])
def test_a_row_with_most_of_the_cells(dim, ticks):
    rows = (torch.rand(2, 2**15 + 3) ** 8 * 7).long()
    index, mask = wl.PersistentIndex(rows, 8, dim), torch.rand(rows.shape[1]) < 0.7
    agree(
        lambda x, w: index.scatter(x, "mean", w, mask),
        lambda x, w: oracle.scatter(rows, 8, x, "mean", w, mask),
        [torch.rand(1, rows.shape[1], ticks), torch.rand(rows.shape)],
        "cpu",
        dim,
    )
    assert index._plan.derived(scatter._spread).size == 8 * scatter.COPIES
