from itertools import permutations
from math import inf, nan

import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward

INDEX = oracle.random_index()
REDUCES = ["sum", "mean", "amax", "amin"]


def check(device, dim, reduce, *inputs, rows=INDEX, size=23, **options):
    index = wl.PersistentIndex(rows, size, dim).to(device)
    agree(
        lambda values, *rest: index.scatter(values, reduce, *rest),
        lambda values, *rest: oracle.scatter(rows, size, values, reduce, *rest),
        inputs,
        device,
        dim,
        **options,
    )


@pytest.mark.parametrize(
    ("reduce", "gradients"),
    [*((reduce, True) for reduce in REDUCES), ("amax", False), ("amin", False)],
)
def test_one_tensor(device, dim, reduce, gradients):
    check(device, dim, reduce, torch.randn(2, 150, 19) - 2, gradients=gradients)


@pytest.mark.parametrize("reduce", REDUCES)
def test_list_that_skips_a_plane(device, reduce):
    values = [torch.randn(1, 150, 19), None, torch.randn(1, 150, 19)]
    check(device, -2, reduce, values, torch.randn(3, 150))


@pytest.mark.parametrize(
    ("reduce", "mask"),
    [
        ("sum", (150,)),
        ("sum", (1, 150, 19)),
        ("mean", (150,)),
        ("mean", (2, 1, 19)),
        ("amax", (1, 150, 19)),
        ("amin", (2, 1, 19)),
    ],
    ids=str,
)
def test_masked_entries_are_left_out_even_if_nan(device, dim, reduce, mask):
    keep = torch.rand(mask) < 0.3
    values = torch.randn(2, 150, 19).masked_fill(~(keep[:, None] if keep.ndim == 1 else keep), nan)
    check(device, dim, reduce, values, torch.randn(150), keep)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("listed", [False, True])
def test_one_winner_among_ties_and_nan(device, reduce, listed):
    values = [awkward(2, 150, 19) for _ in range(3)]
    check(device, -2, reduce, values if listed else values[0], gradients=False)
    check(device, -2, reduce, values if listed else values[0])


@pytest.mark.parametrize("gradients", [False, True])
def test_minus_infinity_is_not_an_empty_row(device, gradients):
    values = torch.tensor([-inf, -inf, -0.0, 0.0], device=device, requires_grad=gradients)
    out = wl.PersistentIndex([0, 0, 2, 2], 3).to(device).scatter(values, "amax")
    assert out.tolist() == [-inf, 0.0, 0.0]
    if gradients:
        assert torch.autograd.grad(out.sum(), values)[0].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_skewed_rows(device, dim, reduce):
    rows = (torch.rand(1, 3000) ** 12 * 30).long()
    check(device, dim, reduce, awkward(1, 3000, 17, specials=()), rows=rows, size=30)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_many_pieces(device, dim, reduce):
    rows, size = oracle.staircase_index(30)
    check(device, dim, reduce, awkward(1, rows.shape[1], 16, specials=()), rows=rows, size=size)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("reduce", "masked", "dtype"),
    [("sum", True, torch.float32), ("sum", False, torch.float16), ("amax", False, torch.float32)],
)
def test_staged_through_shared_memory(device, reduce, masked, dtype, monkeypatch):
    monkeypatch.setattr("wirelap.projection.backends.cuda.cells.staged_scatter.PADDING", 100)
    monkeypatch.setattr("wirelap.projection.backends.cuda.cells.staged_scatter.FEWEST_COLUMNS", 1)
    rows, size = oracle.staircase_index(30)
    values = awkward(rows.shape[1], 7, specials=())
    values[5, 0], values[9, 6] = nan, -inf
    mask = torch.rand_like(values) < 0.7 if masked else None
    index = wl.PersistentIndex(rows, size + 1).to(device)
    ours = index.scatter(
        values.T.contiguous().to(device, dtype), reduce, mask=mask.T.to(device) if masked else None
    )
    plain = oracle.scatter(rows, size + 1, values, reduce, None, mask)
    torch.testing.assert_close(ours.cpu().T, plain.to(dtype), equal_nan=True)


def test_is_the_adjoint_of_gather(device, dim):
    index = wl.PersistentIndex(INDEX, 23, dim).to(device)
    x = torch.randn(5, 23, dtype=torch.float64, device=device).movedim(-1, dim)
    y = torch.randn(5, 150, dtype=torch.float64, device=device).movedim(-1, dim)
    torch.testing.assert_close((index.gather(x, "sum") * y).sum(), (x * index.scatter(y)).sum())


@pytest.mark.parametrize("reduce", ["sum", "amax", "amin"])
def test_calls_accumulate_into_slices_of_one_output(device, reduce):
    planes = [wl.PersistentIndex(rows, 23, -2).to(device) for rows in INDEX]

    def ours(start, values):
        out = start.clone()
        for plane in planes:
            for ticks in (slice(0, 3), slice(3, 7)):
                view = out[..., ticks]
                assert plane.scatter_(view, values[..., ticks], reduce) is view
        return out

    def plain(start, values):
        empty = {"sum": 0.0, "amax": -inf, "amin": inf}[reduce]
        parts = [oracle.scatter(rows[None], 23, values, reduce, empty=empty) for rows in INDEX]
        stack = torch.stack([start, *parts])
        return stack.sum(0) if reduce == "sum" else oracle.first_extreme(stack, reduce, 0)

    agree(ours, plain, [awkward(1, 23, 7), awkward(1, 150, 7)], device)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("ticks", [1, 19])
def test_long_runs_of_a_row_that_other_planes_share(device, reduce, ticks):
    rows = torch.cat([INDEX[:1] // 6, INDEX[1:]]).sort(1).values.repeat(1, 9)
    check(device, -2, reduce, awkward(1, 1350, ticks, specials=()), rows=rows, gradients=False)


@pytest.mark.parametrize("reduce", ["sum", "amax", "amin"])
@pytest.mark.parametrize("ticks", [19, 1500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_in_place_is_the_same_without_gradients(reduce, ticks, dtype):
    index = wl.PersistentIndex(INDEX, 23, -2)
    start, values = awkward(23, ticks).to(dtype), awkward(150, ticks)
    expected = index.scatter_(start.clone().requires_grad_() * 1, values, reduce)
    with torch.no_grad():
        assert index.scatter_(start.requires_grad_(), values, reduce) is start
    torch.testing.assert_close(start, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("order", list(permutations(range(4))))
@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_axes_in_any_order_in_memory(dim, order, reduce):
    shape = [2, 3, 150, 5] if dim == -2 else [2, 3, 5, 150]
    values = torch.empty_permuted(shape, order).normal_().requires_grad_()
    plain, keep = values.detach().contiguous().requires_grad_(), torch.rand(shape[2:]) < 0.5
    index = wl.PersistentIndex(INDEX, 23, dim)
    actual, expected = (index.scatter(x, reduce, mask=keep) for x in (values, plain))
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected)
    grads = torch.autograd.grad([actual, expected], [values, plain], [expected, expected])
    torch.testing.assert_close(*grads)
    assert grads[0].stride() == values.stride()


def test_a_window_of_ticks_in_a_batch_is_not_copied():
    index, values = wl.PersistentIndex(INDEX, 23), torch.randn(2, 30, 150)[:, 4:23]
    with torch.profiler.profile(record_shapes=True) as profile:
        out = index.scatter_(torch.zeros(2, 19, 23), values)
    assert not [e for e in profile.events() if "copy" in e.name and 150 in e.input_shapes[0]]
    torch.testing.assert_close(out, oracle.scatter(INDEX, 23, values.mT).mT)


@pytest.mark.parametrize("ticks", [2, 3, 4, 5, 8, 9, 16, 31, 33, 70])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_window_of_a_tensor_that_is_nan_elsewhere(dim, batch, ticks):
    """Tiles overlap, or reach past the window. The gradient of the weights sums their lanes."""
    index = wl.PersistentIndex(INDEX, 23, dim)

    def ours(values, weights):
        padded = torch.nn.functional.pad(values, (1, 2, 1, 2), value=nan)
        return index.scatter(padded[..., 1:-2, 1:-2], "sum", weights)

    inputs = [torch.randn(batch, 150, ticks), torch.randn(3, 150)]
    agree(ours, lambda x, w: oracle.scatter(INDEX, 23, x, "sum", w), inputs, "cpu", dim)


MANY = INDEX.repeat(1, 219)  # enough cells for tiles of 2 and 4 lanes


@pytest.mark.parametrize(
    "shape", [(1, 3), (1, 4), (2, 2), pytest.param((1, 2), marks=pytest.mark.long)]
)
def test_many_cells_and_few_ticks(dim, shape):
    values = awkward(shape[0], MANY.shape[1], shape[1], specials=())
    check("cpu", dim, "sum", values, rows=MANY)


@pytest.mark.long
@pytest.mark.parametrize("ticks", [2, 3])
def test_softmax_of_many_cells_and_few_ticks(dim, ticks):
    proj, logits = wl.Projector.from_cells_chans(MANY, 23, dim), torch.randn(MANY.shape[1], ticks)
    totals = torch.zeros(23, ticks).index_add(0, MANY[1], logits.exp())
    actual = proj.softmax(logits.movedim(0, dim).contiguous(), 1).movedim(dim, 0)
    torch.testing.assert_close(actual, logits.exp() / totals[MANY[1]], rtol=1e-4, atol=0)
