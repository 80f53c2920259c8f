"""The CPU's one kernel for gather, function and scatter, against plain indexing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward
from wirelap.projection.backends.cpu import fused, threads
from wirelap.projection.cellwise import replay

INDEX = oracle.random_index(cells=151)


@pytest.fixture(autouse=True)
def in_one_kernel(any_size, monkeypatch):
    """On three threads, which start within tiles, and in many rounds."""
    torch.manual_seed(0)
    monkeypatch.setattr(replay, "run", None)
    monkeypatch.setattr(threads, "threads_for", lambda _: 3)
    monkeypatch.setattr(fused, "ROUND", 5000)


def agrees(fn, inputs, reduce, dim=-2, index=INDEX, features=None, weights=None, mask=None):
    """`fn` takes the inputs after the frame as its last arguments."""
    proj, own = wl.Projector.from_cells_chans(index, 23, dim), [features] * (features is not None)

    def ours(x, *rest):
        return proj.cellwise(lambda *a: fn(*a, *rest), x, reduce, features, weights, mask)

    def plain(x, *rest):
        values = fn(*oracle.gather(index, x), *own, *rest)
        return oracle.scatter(index, 23, values, reduce, weights, mask)

    agree(ours, plain, inputs, "cpu", dim)


def test_any_cells_and_columns_are_each_counted_once():
    @given(st.integers(2, 151), st.integers(1, 3), st.integers(1, 40), st.sampled_from([-2, -1]))
    def check(cells, batch, ticks, dim):
        inputs = [torch.rand(batch, 23, ticks) + 1, torch.tensor(0.5)]
        # The function is NaN in spare lanes.
        agrees(lambda u, v, w, gain: gain * u / v + w, inputs, "sum", dim, INDEX[:, :cells])

    check()


@pytest.mark.parametrize("ticks", [1, 4, 40])
@pytest.mark.parametrize("reduce, dtype", [("amax", torch.float32), ("amin", torch.float64)])
def test_ties_nans_and_infinities(reduce, dtype, ticks):
    frame = awkward(1, 23, ticks).to(dtype)
    frame[:, 3] = -torch.inf if reduce == "amax" else torch.inf  # and its row has nothing better
    agrees(lambda u, v, w: u + v + w, [frame], reduce)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("ticks", [2, 19])
def test_cell_features_weights_a_mask_and_a_result_for_two_planes(reduce, ticks):
    def fn(u, v, w, own, gain):
        return u * v + gain * own[:, :1], None, w.square() * own[:, 1:]

    features, weights, mask = torch.randn(151, 2), torch.randn(3, 151), torch.rand(151) < 0.3
    inputs = [torch.randn(2, 23, ticks), torch.randn(())]
    agrees(fn, inputs, reduce, -2, INDEX, features, weights, mask)


@pytest.mark.parametrize("reduce", ["sum", "amin"])
def test_features_in_and_out(reduce, dim):
    def fn(u, v, w, mixing):
        return torch.einsum("of,bf...->bo...", mixing, u * v + w)

    agrees(fn, [torch.randn(3, 2, 23, 5), torch.randn(4, 2)], reduce, dim)


def test_parameters_alone_and_more_rows_than_16_bits_number():
    index, frame = torch.randint(2**16 - 30, 2**16, (3, 37)), torch.rand(2**16, 2)
    gain = torch.tensor(2.0, requires_grad=True)
    out = wl.Projector.from_cells_chans(index, 2**16).cellwise(lambda u, v, w: gain * u, frame)
    plain = torch.zeros_like(frame).index_add(0, index.flatten(), frame[index[0]].repeat(3, 1))
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out.sum(), gain)], [2 * plain, plain.sum()]
    )


@pytest.mark.parametrize("shape", [(23, 40), (2, 23, 16)])
def test_the_result_and_the_gradient_are_contiguous_and_a_step_has_a_gradient_of_0(shape):
    proj, gain = wl.Projector.from_cells_chans(INDEX, 23), torch.ones((), requires_grad=True)
    x = torch.rand(shape, requires_grad=True)
    for fn, flat in ((torch.addcmul, False), (lambda u, v, w: (u > v) * gain, True)):
        y = proj.cellwise(fn, x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert y.is_contiguous() and gradient.is_contiguous() and gradient.any() != flat
