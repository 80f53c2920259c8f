"""Fused dropout draws other masks than torch would, so its masks are read out and then judged."""

import warnings

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import wirelap as wl
from tests.projection.cellwise.test_fusing import doubles, on_both
from wirelap.projection.backends import backend_for
from wirelap.projection.cellwise import NotFusedWarning, blocks, fusing, tape, whole


@pytest.fixture(autouse=True)
def seeded(any_size):
    torch.manual_seed(0)


@pytest.fixture
def there(device):
    with torch.device(device):
        yield device


def apart(cells, dim=-2):
    """No two cells share a row, so the first `cells` rows of a result are the cells' own."""
    return wl.Projector.from_cells_chans(torch.arange(3 * cells).view(3, -1), 3 * cells, dim)


def as_on_a_gpu(x, p):
    return torch.native_dropout(x, p, True)[0]


def masks(cells, ticks, drop=functional.dropout, p=0.3, units=26):
    """(units, 2 samples, cells, ticks) from two dropouts, the first of which fills two words."""

    def fn(u, v, w):
        return torch.cat([drop(u.expand(n, -1, -1, -1), p) for n in (units, 2)])

    out = apart(cells).cellwise(fn, torch.ones(2, 3 * cells, ticks))
    return out[:, :, :cells]


@on_both
def test_the_bits_are_splitmix64s():
    def splitmix64(state):
        z = state % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        return (z ^ z >> 27) * 0x94D049BB133111EB % 2**64

    def mix(key, n):
        return splitmix64(key + n * 0x9E3779B97F4A7C15)

    z = mix(1234567, 1)
    assert z ^ z >> 31 == 6457827717110365317  # its published first output
    out, seed, start, below = torch.empty(2, 1030), 2**62 + 12345, 2**33 - 5, 2**31 + 2**30
    backend_for(out.device).random_bits(out, torch.tensor(seed), start, 48, 24, below)
    keys = [[mix(mix(seed, row), 48 + k) for k in range(24)] for row in range(2)]
    assert out.tolist() == [
        [
            sum((mix(key, start + i) >> 32 < below) << k for k, key in enumerate(row))
            for i in range(1030)
        ]
        for row in keys
    ]


@pytest.mark.parametrize("drop", [functional.dropout, as_on_a_gpu])
def test_draws_are_independent_between_calls_samples_cells_ticks_and_units(drop):
    x = torch.stack([masks(256, 64, drop) for _ in range(2)]).double()
    torch.testing.assert_close(x.unique(), x.new_tensor([0, 1 / 0.7]))
    z = ((x > 0).double() - 0.7) / (0.7 * 0.3) ** 0.5
    assert abs(z.mean()) * z.numel() ** 0.5 < 4
    for axis, n in enumerate(z.shape):  # Each pair of slices has a correlation like that of noise.
        rows = z.movedim(axis, 0).flatten(1)
        scores = (rows @ rows.T)[*torch.triu_indices(n, n, 1)] / rows.shape[1] ** 0.5
        assert scores.abs().max() < 5 and stats.kstest(scores, "norm").pvalue > 1e-3
        assert (rows.sum(1).abs() < 4.5 * rows.shape[1] ** 0.5).all()


@pytest.mark.parametrize("ticks", [1, 64])
def test_masks_follow_from_the_seed_and_not_from_blocks_or_threads(ticks, monkeypatch):
    def seeded_masks(seed, block, threads):
        monkeypatch.setattr(blocks, "FUSED_BLOCK", block)
        monkeypatch.setattr(whole, "serves", lambda _: block == 2**22)
        monkeypatch.setattr(
            "wirelap.projection.backends.cpu.threads.threads_for", lambda _: threads
        )
        torch.manual_seed(seed)
        return masks(51, ticks)

    tape._known.cache_clear()
    first = seeded_masks(1, 2**15, 1)
    assert torch.equal(first, seeded_masks(1, 2**22, 3))
    assert not torch.equal(first, seeded_masks(2, 2**15, 1))


@pytest.mark.parametrize("drop", [functional.dropout, functional.alpha_dropout, as_on_a_gpu])
@on_both
def test_values_and_gradients_are_torchs_for_the_same_mask(drop, dim, monkeypatch):
    """The function also returns what dropout gave, which shows the mask."""
    for name in ("FUSED_BLOCK", "FUSED_GPU_BLOCK"):
        monkeypatch.setattr(blocks, name, 256)
    drop = drop if drop is as_on_a_gpu else lambda x, p, f=drop: f(x, p, True)
    gain, frame = doubles(2).requires_grad_(), doubles(30, 3).movedim(-2, dim).requires_grad_()

    def hidden(u, v, w):
        return gain[:, None, None] * torch.stack([u * v, w])

    def fn(*planes):
        dropped = drop(hidden(*planes), 0.4)
        return torch.cat([dropped.tanh(), dropped.detach()]), None, None

    ours, dropped = apart(10, dim).cellwise(fn, frame).narrow(dim, 0, 10).split(2)
    x, seed = hidden(*frame.split(10, dim)), torch.randn_like(ours)
    table = drop(torch.arange(2.0).double().repeat(100, 1), 0.4)
    lost, offset = table.min(), table[:, 0].max()
    kept = ~dropped.isclose(lost)
    plain = torch.where(kept, x * (table.max() - offset) + offset, lost).tanh()
    assert 0.35 < kept.double().mean() < 0.85
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, [frame, gain], seed)] for y in (ours, plain))
    )


SHARED = {
    "dropout1d": lambda u, a: functional.dropout1d(u),
    "of cell features": lambda u, a: u * functional.dropout(a),
    "of one tick": lambda u, a: u * functional.dropout(u[:, :1]),
}


@pytest.mark.parametrize("ticks", [3, 40])
@pytest.mark.parametrize("name", SHARED)
def test_a_draw_that_the_ticks_share_stays_shared(name, ticks):
    warnings.simplefilter("ignore", NotFusedWarning)
    frame, features = torch.ones(600, ticks), torch.ones(200, 1)
    out = apart(200).cellwise(lambda u, v, w, a: SHARED[name](u, a), frame, "sum", features)[:200]
    assert (out == out[:, :1]).all() and 0.75 < out.mean() < 1.25 and out.min() == 0


class MaskedThroughPointers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out, mask = torch.native_dropout(x, 0.5, True)
        ctx.save_for_backward(mask)
        return out

    @staticmethod
    def backward(ctx, grad):
        out = grad * 2
        out.numpy()[:] *= ctx.saved_tensors[0].numpy()
        return out


OWN = torch.Generator()
LEFT = {
    "more than its operators show": MaskedThroughPointers.apply,
    "random numbers": lambda u: u * torch.empty_like(u).bernoulli_(generator=OWN),
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_draws_are_left_to_torch(reason):
    frame = torch.ones(60, 40, requires_grad=True)
    with pytest.warns(NotFusedWarning, match=reason):
        out = apart(20).cellwise(lambda u, v, w: (LEFT[reason](u), None, None), frame)
    assert torch.equal(*torch.autograd.grad(out.sum(), frame), out)


def test_dropout_and_an_eval_mode_batch_norm_are_translated_once(monkeypatch):
    layers = nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2).eval(), nn.Dropout(), nn.Conv2d(2, 1, 1)
    net, outs = nn.Sequential(*layers), []
    for _ in range(2):
        outs.append(apart(9).cellwise(lambda *x: net(torch.cat(x, 1)), torch.ones(1, 1, 27, 40)))
        monkeypatch.setattr(fusing, "translated", None)
    assert not torch.equal(*outs)
