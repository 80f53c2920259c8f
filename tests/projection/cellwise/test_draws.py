"""Random numbers are distributed as in one call of `fn`, and follow from the generator alone."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import wirelap as wl
from tests.projection.cellwise.test_dropout import apart, as_on_a_gpu
from tests.projection.cellwise.test_fusing import INDEX, doubles
from wirelap.projection.cellwise import NotFusedWarning, blocks, tape


@pytest.fixture(autouse=True)
def seeded(any_size, monkeypatch):
    torch.manual_seed(0)
    tape._known.cache_clear()
    warnings.simplefilter("ignore", NotFusedWarning)
    monkeypatch.setattr(blocks, "CPU_BLOCK", 2048)


class OddGain(torch.autograd.Function):
    """A product whose second gradient cannot be fused."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return grad * gain, None
        return grad * gain, (grad * x + 0 * (grad.abs() + 1).lgamma()).sum()


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad + 0 * torch.rand_like(grad)


def slope(x):
    return torch.func.grad(lambda y: (y * y).sum())(x)


def many_units(u, gain):
    """With more draws than a word holds, and the cells in the middle of a flattened axis."""
    units = torch.stack([u * k for k in range(26)], -1).flatten(0, -2)
    return OddGain.apply(as_on_a_gpu(units, 0.2).sum(-1).view(u.shape), gain)


def cached(u, gain, cache={}):  # noqa: B006
    if cache.get("gain") is not gain.untyped_storage():  # which only the first call cannot fuse
        cache["gain"] = gain.untyped_storage()
        torch.eye(2).mul_(2)
    return drop(u) * gain


def picky(u, gain):
    y = drop(u) * gain
    assert u.shape[-2] < 67 or (u == u.round()).all()
    return y


def conjugated_at_last(u, gain):
    z = (drop(u) + 1).lgamma() * gain * 1j
    return z.conj().imag if u.shape[-2] == 150 % 64 else -z.imag


def drop(x):
    return functional.dropout(x, 0.3)


FUNCTIONS = {
    "fused": lambda u, gain: drop(u * gain).tanh(),
    "fused without the gain's gradient": lambda u, gain: drop(OddGain.apply(drop(u), gain)),
    "the same, with many units": many_units,
    "fused without a backward that draws": lambda u, gain: NoisyBackward.apply(u * gain),
    "fused without torch.func's gradient": lambda u, gain: drop(slope(u) * gain),
    "fused from the second call on": cached,
    "noise": lambda u, gain: u * gain * torch.randn_like(u) * torch.rand(()),
    "noise around torch.func": lambda u, gain: slope(drop(u) * gain) * torch.randn_like(u),
    "noise and a conjugate": lambda u, gain: (drop(u) * gain * 1j).conj().imag * torch.rand(()),
    "a conjugate in the last block": conjugated_at_last,
    "refusing made-up cells": picky,
}


@pytest.mark.parametrize(  # Torch refuses torch.func within the other kind.
    "name, reentrant",
    [(name, True) for name in FUNCTIONS] + [(x, False) for x in FUNCTIONS if "torch.func" not in x],
)
def test_a_checkpoint_has_the_gradient_of_what_it_returned(name, reentrant):
    proj = wl.Projector.from_cells_chans(INDEX, 23)
    frame = (doubles(2, 23, 9).abs() * 2 + 1).round().requires_grad_()
    gain, seed = torch.tensor(0.3).double().requires_grad_(), doubles(2, 23, 9)

    def layer(x, gain):
        inner = 2 * gain
        return drop(proj.cellwise(lambda u, v, w: FUNCTIONS[name](u, inner), x * 1))

    def at(step, mode=torch.no_grad):
        torch.manual_seed(1)
        with mode():
            return layer(frame, gain + step)

    torch.manual_seed(1)
    out = checkpoint(layer, frame, gain, use_reentrant=reentrant)
    out.backward(seed)
    torch.testing.assert_close(gain.grad, ((at(1e-6) - at(-1e-6)) * seed).sum() / 2e-6)
    for mode in (torch.enable_grad, torch.inference_mode):
        torch.testing.assert_close(at(0, mode), out)
    torch.testing.assert_close(
        frame.grad, *torch.autograd.grad(at(0, torch.enable_grad), frame, seed)
    )


def own_generator(u):
    generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())))
    return torch.rand((), generator=generator) + torch.rand(u.shape, generator=generator)


def fixed_seed(u):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return drop(u)


NOISES = {
    "a seed from torch": own_generator,
    "a fixed seed": fixed_seed,
    "a fixed seed and torch.func": lambda u: slope(fixed_seed(u)),
    "a table of fixed size": lambda u: torch.rand(100, 200)[: len(u)],
    "a loop over the cells": lambda u: torch.stack([drop(cell) for cell in u]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", NOISES)
def test_a_cells_own_noise_does_not_repeat_from_block_to_block(name, mode):
    frame, state = torch.ones(120, 200, requires_grad=True), torch.get_rng_state()
    with mode():
        first, second = (
            apart(40).cellwise(lambda u, v, w: (NOISES[name](u) * v, None, None), frame)[:40]
            for _ in range(2)
        )
    assert first.corrcoef().triu(1).abs().max() < 0.4
    assert (
        torch.equal(first, second)
        == torch.equal(state, torch.get_rng_state())
        == ("fixed seed" in name)
    )
    if first.requires_grad:
        assert torch.equal(torch.autograd.grad(first.sum(), frame)[0][40:80], first)


def test_a_mask_that_is_drawn_twice_is_the_same():
    def fn(u, v, w):
        with torch.random.fork_rng():
            first = drop(u)
        return first, drop(v), None

    first, second, _ = apart(40).cellwise(fn, torch.ones(120, 200)).split(40)
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 40


def test_a_checkpoint_within_fn_must_not_draw():
    frame = torch.ones(120, 200, requires_grad=True)
    with pytest.raises(wl.InputError, match="Remove that checkpoint"):
        apart(40).cellwise(lambda u, v, w: checkpoint(drop, u, use_reentrant=False), frame)
    out = apart(40).cellwise(
        lambda u, v, w: (drop(checkpoint(torch.relu, u, use_reentrant=False)), None, None), frame
    )
    assert torch.equal(*torch.autograd.grad(out.sum(), frame), out)


@pytest.mark.parametrize("last", [drop, slope])
def test_lazy_layers_start_from_different_weights(last):
    layers = [nn.LazyConv2d(2, 1) for _ in range(2)]
    for layer in layers:
        apart(40).cellwise(lambda u, v, w: last(layer(u)), torch.ones(1, 1, 120, 40))  # noqa: B023
    assert not torch.isin(layers[0].weight, layers[1].weight).any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, "func"])
@pytest.mark.parametrize("block", [None, 7])
def test_a_draw_that_the_cells_share_is_the_same_in_every_block(block, mode):
    def fn(u, v, w):
        shared = functional.dropout2d(u) * torch.rand(())
        return torch.cat([functional.dropout(v), shared]), None, None

    def call(x):
        return proj.cellwise(fn, x, block=block)[:, :, :30]

    proj, frame, seen = apart(30), torch.ones(1, 40, 90, 3, requires_grad=True), []
    for _ in range(2):
        own, shared = out = (
            torch.func.vjp(call, frame)[0] if mode == "func" else mode()(call)(frame)
        )
        assert (shared == shared[:, :1, :1]).all() and len(shared.unique()) == 2
        assert len(own.unique(dim=1)[0]) == 30
        seen.append(shared.detach() > 0)
    assert not torch.equal(*seen)
    if out.requires_grad:
        (grad,) = torch.autograd.grad(out.sum(), frame)
        assert torch.equal(grad[0, :, :60], torch.cat([shared, own], 1))
