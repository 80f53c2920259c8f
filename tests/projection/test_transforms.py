"""torch's own tools, applied to every operation."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wirelap as wl
from tests.projection import oracle

INDEX, SIZE = oracle.staircase_index(3)
CELLS = INDEX.shape[1]
WEIGHTS = torch.linspace(0.5, 2, CELLS, dtype=torch.float64)
MASK = torch.arange(CELLS) % 4 > 0


def cells(p, x):
    return p.gather(x, "sum", x[..., 0, 0].sum() * WEIGHTS).sin()


OPERATIONS = {
    "planes": lambda p, x: p.scatter([y.square() for y in p.gather(x)], "mean", mask=MASK),
    "weights": lambda p, x: p.scatter(cells(p, x), "sum", x[..., 1, 0].sum() * WEIGHTS, MASK),
    "prod": lambda p, x: p.gather(x, "prod", WEIGHTS),
    "amin": lambda p, x: p.gather(x, "amin").square(),
    "scatter amax": lambda p, x: p.scatter(cells(p, x), "amax", WEIGHTS),
    "scatter_": lambda p, x: p.scatter_(p.scatter_(x * 1, cells(p, x)), cells(p, x), "amax"),
    "coincidence sum": lambda p, x: sum(p.coincidence(x, "mean", exclusive=True)),
    "coincidence amax": lambda p, x: sum(p.coincidence(x)) * p.coincidence(x > 0).mp2,
    "max-plus": lambda p, x: torch.mul(*p.coincidence(x, combine="sum")),
    "softmax": lambda p, x: p.softmax(cells(p, x), 2, MASK),
    "entropy": lambda p, x: p.entropy(cells(p, x), 0, MASK),
    "cellwise": lambda p, x: p.cellwise(lambda u, v, w: (u * v).sin() + w, x, "amax", block=16),
    "fused": lambda p, x: p.cellwise(lambda u, v, w: (u * v).tanh() + w, x),
}


class Model(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.proj, self.names = wl.Projector.from_cells_chans(INDEX, SIZE), names

    def forward(self, x):
        results = [OPERATIONS[name](self.proj, x) for name in self.names]
        return results[0] if len(results) == 1 else tuple(results)


@pytest.fixture(params=OPERATIONS)
def model(request):
    if request.param == "fused":
        request.getfixturevalue("any_size")
    return Model(request.param)


def frame(*shape, ticks=2):
    generator = torch.Generator().manual_seed(ticks)
    return torch.randn(
        *shape, SIZE, ticks, dtype=torch.float64, generator=generator
    ).requires_grad_()


def with_gradient(function, x):
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x)


def test_first_and_second_derivatives(model):
    assert torch.autograd.gradcheck(model, frame(), fast_mode=True)
    if model.names[0] in ("cellwise", "fused"):
        with pytest.raises(RuntimeError, match="second derivatives of cellwise"):
            torch.autograd.gradgradcheck(model, frame(), fast_mode=True)
    else:
        assert torch.autograd.gradgradcheck(model, frame(), fast_mode=True)


def test_vmap_and_per_sample_gradients(model):
    batch = frame(3)
    each = [with_gradient(model, x) for x in batch]
    torch.testing.assert_close(torch.vmap(model)(batch), torch.stack([y for y, _ in each]))
    per_sample = torch.vmap(torch.func.grad(lambda x: model(x).sin().sum()))(batch)
    torch.testing.assert_close(per_sample, torch.stack([grad for _, (grad,) in each]))


@pytest.mark.parametrize("model", ["coincidence amax", "max-plus", "entropy"], indirect=True)
def test_a_backward_with_shortcuts_can_be_mapped(model):
    x = frame(ticks=1)
    y = model(x)
    seeds = torch.randn(3, *y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))

    def backward(seed):
        return torch.autograd.grad(y, x, seed, retain_graph=True)[0]

    torch.testing.assert_close(torch.vmap(backward)(seeds), torch.stack([*map(backward, seeds)]))


def test_jacrev(model):
    expected = torch.autograd.functional.jacobian(model, frame(ticks=1))
    torch.testing.assert_close(torch.func.jacrev(model)(frame(ticks=1)), expected)


def test_forward_mode_raises_rather_than_give_zeros(model):
    x = frame().detach()
    with pytest.raises(NotImplementedError):
        torch.func.jvp(model, (x,), (x,))
    with pytest.raises(NotImplementedError), torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x))


def test_activation_checkpointing(model):
    recomputed = with_gradient(lambda x: checkpoint(model, x, use_reentrant=False), frame())
    torch.testing.assert_close(recomputed, with_gradient(model, frame()))


def test_one_compilation_serves_any_tick_count(model):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for ticks in (5, 2, 37):
        x = frame(ticks=ticks)
        with torch.compiler.set_stance("default" if ticks == 5 else "fail_on_recompile"):
            torch.testing.assert_close(with_gradient(compiled, x), with_gradient(model, x))


def test_active_inside_a_compiled_function():
    proj = Model().proj

    def run(x):
        found = proj.active(x > 0)
        return found.scatter(sum(found.gather(x)))

    compiled = torch.compile(run, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, frame()), with_gradient(run, frame()))


def test_opcheck(device):
    entries = Model().proj.to(device)._entries()
    x, y = (torch.randn(2, rows, 3, device=device) for rows in (SIZE, CELLS))
    ops, head = torch.ops.wirelap, (entries.rows, entries.span)
    for op, args in [
        (ops.gather, (*head, x, None, y > 0, "prod", torch.float32)),
        (ops.scatter, (*head, y, None, None, "amax", 0.0, True)),
        (ops.dot, (*head, x, y, None)),
        (ops.moments, (entries.rows, entries.of_plane(1).span, y, None, True)),
        (
            ops.exponentials,
            (entries.rows, entries.of_plane(1).span, -y.abs(), x.abs().repeat(1, 2, 1), None),
        ),
        (ops.pair, (*head, x, x)),
        (ops.pair_extremes, (*head, x, True)),
        (ops.pair_extremes, (*head, x, False, "sum")),
        (ops.route, (x, x.abs().int(), 9)),
        (ops.counts, head),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


LOAD = """
import sys, torch
sys.modules["wirelap"] = None
x, expected = torch.load("example.pt")
torch.testing.assert_close(torch.jit._serialization.load("model.ts")(x), expected)
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)
"""


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_portable_model_loads_without_wirelap(tmp_path, monkeypatch):
    # A portable copy never fuses, and test_portable_coincidence saves an amax coincidence.
    model = Model(
        *[name for name in OPERATIONS if name not in ("fused", "coincidence amax", "max-plus")]
    )
    copy, x, other = wl.portable(model), frame(2, ticks=5).detach(), frame(2, ticks=9).detach()
    torch.save((other, model(other)), tmp_path / "example.pt")
    with pytest.warns() as seen:
        torch.jit._trace.trace(copy, x).save(tmp_path / "model.ts")
    assert not [w for w in seen if "boolean" in str(w.message) or "integer" in str(w.message)]
    program = torch.export.export(copy, (x,), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    assert not copy.state_dict()


def test_portable_model_has_the_same_gradients(model):
    torch.testing.assert_close(
        with_gradient(wl.portable(model), frame()), with_gradient(model, frame())
    )
