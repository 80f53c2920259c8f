"""The gradient is that of `fn` as it ran, whatever changes between forward and backward."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import wirelap as wl
from tests.projection import oracle
from tests.projection.cellwise.test_blocks import INDEX, Product, projector
from wirelap.projection.cellwise import NotFusedWarning, recording

PROGRAMS = {}


def program(function):
    """It takes a way there and back and a frame, and returns a loss and its other parameters."""
    PROGRAMS[function.__name__] = function
    return function


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@program
def loop_over_layers(way, x):
    layers = [nn.Conv2d(3, 1, (1, 3), padding=(0, 1)).double() for _ in range(3)]
    for layer in layers:
        x = way(lambda u, v, w: layer(torch.cat([u, v, w], 1)).tanh(), x)  # noqa: B023
    return x.sum(), [layer.weight for layer in layers]


@program
def number_changed(way, x):
    total = 0
    for temperature in (1.0, 0.3):
        total = total + way(lambda u, v, w: (u * v * w / temperature).sigmoid(), x).sum()  # noqa: B023
    return total, []


@program
def functional_call(way, x):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(number(1.0))

        def forward(self, x):
            return way(lambda u, v, w: (u * v * self.scale).tanh(), x)

    scale = number(2.0)
    return torch.func.functional_call(Net(), {"scale": scale}, x).sum(), [scale]


@program
def tensors_changed_in_place(way, x):
    shift, bias, table = torch.tensor(1.0), number(0.5), np.ones(1)
    out = way(lambda u, v, w: (u * v - shift + bias + torch.from_numpy(table)).sigmoid(), x)
    shift.mul_(3)
    bias.data.add_(1)
    table[:] = 7
    return out.sum(), [bias]


@program
def mode_and_attribute_changed(way, x):
    net = nn.Sequential(nn.BatchNorm2d(1).eval(), nn.LeakyReLU(0.3)).double()
    out = way(lambda u, v, w: net(u - v) * w, x)
    net.train()
    net[1].negative_slope = 2.0
    return out.sum(), list(net.parameters())


@program
def parameters_computed_from_each_other(way, x):
    first = number(0.7)
    second = first.sin()
    third = second * x.mean()
    for tensor in (first, third):
        tensor.register_hook(lambda grad: 2 * grad)
    second.retain_grad()
    return way(
        lambda u, v, w: Product.apply(third, u * first) + Product.apply(second, v), x
    ).sum(), [first]


@program
def cached_parametrization(way, x):
    layer = parametrizations.weight_norm(nn.Conv2d(3, 2, 1).double())
    with parametrize.cached():
        out = way(lambda *planes: layer(torch.cat(planes, 1)).tanh(), x)
    return out.square().sum(), list(layer.parameters())


@program
def lazy_layer(way, x):
    layer = nn.LazyConv2d(2, 1, dtype=torch.float64)
    return way(lambda *planes: layer(torch.cat(planes, 1)).tanh(), x).sum(), [layer.weight]


class Untidy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


@program
def tensor_kept_on_ctx(way, x):
    return way(lambda u, v, w: Untidy.apply(u * v) * w, x).sum(), []


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.detach().numpy())
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(ctx.slope)


@program
def array_kept_on_ctx(way, x):
    return way(lambda u, v, w: InNumpy.apply(u) * v * w, x).sum(), []


class InLists(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos().tolist()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.new_tensor(ctx.slope)


@program
def list_kept_on_ctx(way, x):
    return way(lambda u, v, w: InLists.apply(u * v) * w, x).sum(), []


@program
def inner_cellwise(way, x):
    index, gain = INDEX[:, :20] % 9, number(0.7)
    ticks = wl.Projector.from_cells_chans(index, 9, -1)

    def fn(u, v, w):
        return ticks.cellwise(lambda a, b, c: (gain * a * b).tanh() + c, u * v, block=8) * w

    return way(fn, x).sum(), [gain]


@program
def tensor_kept_by_a_hook(way, x):
    def fn(u, v, w):
        y, gate = u * v, w.detach() > 0.5
        y.register_hook(lambda grad: grad * gate)
        return y

    return way(fn, x).sum(), []


@program
def no_grad_and_changes_in_place(way, x):
    def fn(u, v, w):
        with torch.no_grad():
            gain = v.exp()
        out = torch.tensor([1.0, 2.0], dtype=u.dtype).mul_(2)[:, None, None] * u.add_(1)
        out[:, 0] += w[:, 0]
        return (out.relu_() * gain).square()

    return way(fn, x).sum(), []


@program
def along_ticks(way, x):
    lstm = nn.LSTM(1, 2, batch_first=True).double()

    def fn(u, v, w):
        spectrum = torch.fft.rfft(u) * torch.fft.rfft(v)
        return torch.fft.irfft(spectrum, 9).cumsum(-1) * lstm(w[0, 0, ..., None])[0].sum(-1)

    return way(fn, x).sum(), list(lstm.parameters())


@program
def special_tensors(way, x):
    return way(lambda u, v, w: (torch.complex(u, v).conj() * w).imag.square(), x).sum(), []


@program
def written_through_numpy(way, x):
    def fn(u, v, w):
        gain = torch.zeros_like(u)
        gain.numpy()[:] = u.detach().numpy() ** 3
        return gain * v

    return way(fn, x).sum(), []


@program
def inner_derivative(way, x):
    def fn(u, v, w):
        (slope,) = torch.autograd.grad((u * v).sin().sum(), u, create_graph=True)
        return slope * w

    return way(fn, x).sum(), []


@program
def inner_checkpoint(way, x):
    return way(lambda u, v, w: checkpoint(torch.sin, u * v, use_reentrant=False) * w, x).sum(), []


def plainly(reduce):
    return lambda fn, x: oracle.scatter(
        INDEX, 23, fn(*(p.clone() for p in oracle.gather(INDEX, x))), reduce
    )


def gradients(name, way):
    torch.manual_seed(0)
    frame = torch.rand(1, 1, 23, 9, dtype=torch.float64, requires_grad=True)
    loss, parameters = PROGRAMS[name](way, frame)
    return loss, torch.autograd.grad(loss, [frame, *parameters])


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradient_is_that_of_the_function_as_it_ran(name, reduce):
    ours = gradients(name, lambda fn, x: projector().cellwise(fn, x, reduce, block=64))
    torch.testing.assert_close(ours, gradients(name, plainly(reduce)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_where_fusing_is_tried(name, any_size):
    warnings.simplefilter("ignore", NotFusedWarning)
    ours = gradients(name, lambda fn, x: projector().cellwise(fn, x, "mean"))
    torch.testing.assert_close(ours, gradients(name, plainly("mean")))


def test_the_same_after_a_graph_break():
    def way(fn, x):
        def broken(*planes):
            torch._dynamo.graph_break()
            return fn(*planes)

        return torch.compile(proj.cellwise, backend="eager")(broken, x, "mean", block=64)

    proj = projector()
    torch.compiler.reset()
    torch.testing.assert_close(*(gradients("number_changed", w) for w in (way, plainly("mean"))))


@pytest.mark.parametrize("private", [False, True])
def test_draws_are_repeated_and_generators_left_as_they_were(private):
    generator = torch.Generator().manual_seed(1) if private else torch.default_generator

    def fn(u, v, w):
        noise = torch.rand(u.shape, generator=generator if private else None)
        return functional.dropout(u + v + w) * noise

    frame = torch.rand(23, 4, requires_grad=True)
    out = projector().cellwise(fn, frame, block=32)
    torch.rand(5, generator=generator)
    state = generator.get_state()
    (grad,) = torch.autograd.grad(out.sum(), frame)
    torch.testing.assert_close((grad * frame).sum(), out.sum())  # true of any linear map
    assert torch.equal(state, generator.get_state())


def test_the_first_call_draws_what_later_ones_do():
    def run():
        torch.manual_seed(0)
        return projector().cellwise(lambda u, v, w: functional.dropout(u, 0.123), torch.ones(23, 4))

    assert torch.equal(run(), run())


@pytest.mark.parametrize("name", ["frame", "mask", "weights", "cell_features"])
def test_an_argument_changed_in_place_raises(name):
    given = {
        "frame": torch.rand(23, 4, requires_grad=True).clone(),
        "mask": torch.rand(150) < 0.5,
        "weights": torch.rand(150),
        "cell_features": torch.rand(150, 1),
    }
    out = projector().cellwise(lambda u, v, w, a: u * v * a, **given, block=64)
    given[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_cell_features_are_not_changed():
    features, frame = torch.ones(150, 1), torch.ones(23, 4, requires_grad=True)
    out = projector().cellwise(lambda u, v, w, a: u * a.mul_(2), frame, "sum", features, block=64)
    assert torch.autograd.grad(out.sum(), frame)[0].sum() == out.sum() == 2 * 3 * 150 * 4
    assert (features == 1).all()


def test_a_tensor_that_escapes_has_no_silent_gradient():
    kept, frame = [], torch.rand(23, 4, requires_grad=True)
    projector().cellwise(lambda u, v, w: kept.append(u + v) or u, frame, block=64)
    with pytest.raises(RuntimeError, match="kept from inside cellwise"):
        kept[-1].sum().backward()


@torch.library.custom_op("wirelap_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


def test_blocks_share_their_recording_and_nothing_outlives_the_graph(monkeypatch):
    alive = weakref.WeakSet()
    start = recording.Recording.__init__
    monkeypatch.setattr(
        recording.Recording, "__init__", lambda s, *a: (alive.add(s), start(s, *a))[1]
    )
    layer = nn.Linear(4, 4)

    def fn(u, v, w):
        return functional.dropout(layer(u) * torch.tensor(2.0)).tanh() * Product.apply(
            v.sum(1, True), cube(w.detach())
        )

    cube(torch.ones(1))  # A first call imports the compiler, which leaves its callers in a cycle.
    gc.disable()
    try:
        out = projector().cellwise(fn, torch.rand(23, 4, requires_grad=True), block=4)
        assert len(alive) == 2  # the last of 38 blocks is shorter
        del out
        assert not alive
    finally:
        gc.enable()


def test_fn_is_not_called_in_backward():
    calls, frame = [], torch.rand(23, 4, requires_grad=True)
    out = projector().cellwise(
        lambda u, v, w: calls.append(len(u)) or wl.step(u) * v, frame, block=64
    )
    assert calls[-3:] == [64, 64, 22]
    calls.clear()
    first, second = (torch.autograd.grad(out.sum(), frame, retain_graph=True)[0] for _ in "12")
    assert torch.equal(first, second) and not calls
