"""A function whose result would depend on the blocking is refused, and no other."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import wirelap as wl
from tests.projection.cellwise.test_blocks import Network, projector
from wirelap.projection.cellwise import tape


def silent(middle):
    net = Network(middle)
    nn.init.zeros_(net.layers[-1].weight)
    return net


def attending(u, v, w):
    return functional.scaled_dot_product_attention(u, v, w, dropout_p=0.1)


counter, noise = itertools.count(), np.random.default_rng(0)
MIXING = {
    "group norm": lambda: Network(nn.GroupNorm(2, 8)),
    "instance norm": lambda: Network(nn.InstanceNorm2d(8)),
    "batch norm": lambda: Network(nn.BatchNorm2d(8, track_running_stats=False).eval()),
    "behind dropout": lambda: Network(nn.Sequential(nn.Dropout(), nn.GroupNorm(2, 8))),
    "before dropout": lambda: Network(nn.Sequential(nn.GroupNorm(2, 8), nn.Dropout())),
    "behind a layer of zeros": lambda: silent(nn.GroupNorm(2, 8)),
    "convolution": lambda: Network(nn.Conv2d(8, 8, 3, padding=1)),
    "dilated": lambda: Network(nn.Conv2d(8, 8, (3, 1), padding=(16, 0), dilation=16)),
    "max": lambda: lambda u, v, w: u / u.max(),
    "item": lambda: lambda u, v, w: u - v.mean().item(),
    "numel": lambda: lambda u, v, w: u / u.numel(),
    "numel and dropout": lambda: lambda u, v, w: functional.dropout(u) / u.numel(),
    "position": lambda: lambda u, v, w: u + torch.arange(u.shape[-2])[:, None],
    "softmax": lambda: lambda u, v, w: u.softmax(-2),
    "roll": lambda: lambda u, v, w: u.roll(1, -2),
    "attention": lambda: attending,
    "counter": lambda: lambda u, v, w: u * next(counter),
    "numpy's draws": lambda: lambda u, v, w: u * torch.from_numpy(noise.random(u.shape)),
}
FRAMES = {
    "random": lambda: torch.randn(3, 2, 23, 4),
    "empty": lambda: torch.zeros(3, 2, 23, 4),
    "flat": lambda: torch.ones(3, 2, 23, 4).requires_grad_(),
    "long": lambda: 4000 * torch.rand(1, 2, 23, 600),
}


@pytest.fixture(autouse=True)
def nothing_remembered():
    tape._known.cache_clear()
    torch.manual_seed(0)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("name", MIXING)
def test_mixing_cells_is_refused(name, frame):
    with pytest.raises(wl.InputError, match="must treat each cell on its own"):
        projector().cellwise(MIXING[name](), FRAMES[frame]())


WAYS = {
    "no_grad": lambda call: torch.no_grad()(call),
    "inference": lambda call: torch.inference_mode()(call),
    "autocast": lambda call: torch.autocast("cpu")(call),
    "vmap": lambda call: lambda x: torch.vmap(call)(torch.stack([x, x])),
    "grad": lambda call: torch.func.grad(lambda x: call(x).sum()),
}


@pytest.mark.parametrize("way", [*WAYS, "fused", "portable"])
def test_it_is_refused_however_it_is_called(way, request):
    proj = wl.portable(projector()) if way == "portable" else projector()
    if way == "fused":
        request.getfixturevalue("any_size")

    def run(fn):
        return WAYS.get(way, lambda call: call)(lambda x: proj.cellwise(fn, x))(torch.rand(23, 4))

    assert run(lambda u, v, w: u / 8).isfinite().all()
    with pytest.raises(wl.InputError, match="must treat each cell on its own"):
        run(lambda u, v, w: u / u.numel())


@pytest.mark.parametrize(
    "middle",
    [
        lambda: nn.BatchNorm2d(8),
        lambda: nn.InstanceNorm2d(8, track_running_stats=True),
        lambda: parametrizations.spectral_norm(nn.Conv2d(8, 8, 1)),
    ],
)
def test_state_is_refused_before_it_changes(middle):
    net = Network(middle())
    before = {name: x.clone() for name, x in net.state_dict().items()}
    with pytest.raises(wl.InputError, match="fn keeps state"):
        projector().cellwise(lambda *planes: net(*planes), FRAMES["random"]())
    torch.testing.assert_close(dict(net.state_dict()), before, rtol=0, atol=0)
    assert projector().cellwise(net.eval(), FRAMES["random"]()).shape == (3, 1, 23, 4)


def test_functional_batch_norm_is_refused_before_it_changes_its_statistics():
    mean, variance = torch.zeros(2), torch.ones(2)
    with pytest.raises(wl.InputError, match="fn keeps state"):
        projector().cellwise(
            lambda u, v, w: functional.batch_norm(u, mean, variance, training=True),
            FRAMES["random"](),
        )
    assert not mean.any()


def test_a_buffer_that_is_replaced_is_refused():
    state = {"mean": torch.zeros(())}

    def fn(u, v, w):
        state["mean"] = 0.9 * state["mean"] + 0.1 * u.mean()
        return u * v

    with pytest.raises(wl.InputError, match="previous call"):
        projector().cellwise(fn, FRAMES["random"]())


def checked(u, v, w):
    assert u.isfinite().all() and 0 <= u.min() <= u.max() <= 1
    return functional.binary_cross_entropy(u, v, reduction="none")


cache = {}
ALLOWED = {
    "dropout": lambda: Network(nn.Dropout(0.01)),
    "dropout of features": lambda: Network(nn.Dropout2d()),
    "random slopes": lambda: Network(nn.RReLU()),
    "noise": lambda: lambda u, v, w: functional.gumbel_softmax(u + torch.randn_like(v), dim=1),
    "along ticks": lambda: Network(nn.Conv2d(8, 8, (1, 3), padding=(0, 1))),
    "norm over ticks": lambda: lambda u, v, w: functional.layer_norm(u, (4,)) / v.amax(-1, True),
    "assertions": lambda: checked,
    "thresholds": lambda: lambda u, v, w: wl.step(u - v) * w.round(),
    "undefined in places": lambda: lambda u, v, w: (u - v).log() / (w > 0.5),
    "masked assignment": lambda: lambda u, v, w: u.masked_scatter(v > 0.5, w[v > 0.5]),
    "a cache": lambda: lambda u, v, w: u * cache.setdefault(u.shape, torch.ones(u.shape)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ALLOWED)
def test_independent_cells_are_allowed(name, dtype):
    fn, frame = ALLOWED[name](), torch.rand(3, 2, 23, 4, dtype=dtype, requires_grad=True)
    fn = fn.to(dtype) if isinstance(fn, nn.Module) else fn
    out = projector().cellwise(fn, frame, block=64)
    assert torch.autograd.grad(out.sum(), frame)[0].any()


@pytest.mark.parametrize("portable", [False, True])
def test_a_function_of_certain_values_only_is_tried_on_the_frames_own(portable):
    def fn(u, v, w):
        return torch.distributions.Bernoulli(logits=v - w, validate_args=True).log_prob(u)

    proj, hits = projector(), (torch.rand(23, 4) < 0.5).float()
    proj = wl.portable(proj) if portable else proj
    torch.testing.assert_close(proj.cellwise(fn, hits), proj.scatter(fn(*proj.gather(hits))))
    with pytest.raises(wl.InputError, match="must treat each cell on its own"):
        proj.cellwise(lambda u, v, w: fn(u, v, w) / u.numel(), hits)
    with pytest.raises(ValueError, match="support"):
        proj.cellwise(fn, hits / 2)


def test_a_closure_over_all_the_cells_is_told_what_to_change():
    areas = torch.rand(150, 1)
    with pytest.raises(RuntimeError) as raised:
        projector().cellwise(lambda u, v, w: u * areas, torch.rand(23, 4))
    assert "cell_features" in raised.value.__notes__[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscripts_own_check_of_a_trace_refuses_mixing():
    proj = wl.portable(projector())
    with pytest.raises(torch.jit.TracingCheckError, match="must treat each cell on its own"):
        torch.jit._trace.trace(
            lambda x: proj.cellwise(lambda u, v, w: u / u.max(), x), torch.rand(23, 4)
        )
