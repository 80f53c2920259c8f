import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import wirelap as wl
from tests.projection import oracle
from wirelap.projection.cellwise import NotFusedWarning, fusing, tape
from wirelap.projection.cellwise.fusing import rules
from wirelap.projection.cellwise.recording import Recording

INDEX = oracle.random_index()


@pytest.fixture(autouse=True)
def seeded(any_size):
    torch.manual_seed(0)


def fuse(fn, examples, dim):
    recording = Recording(fn, [x.detach().clone() for x in examples], [False] * 3)
    return fusing.fuse(recording, examples, dim, fn)


@pytest.fixture
def there(device):
    with torch.device(device):
        yield device


def on_both(test):
    """Run with each backend that fuses, and with its device as the default."""
    test = pytest.mark.usefixtures("there")(test)
    return pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)(test)


def on_each_device(test):
    """CUDA only on a real GPU: the interpreter rounds to 16 bits wrongly, and is slow."""
    test = pytest.mark.usefixtures("there")(test)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return pytest.mark.parametrize("device", devices, indirect=True)(test)


def compare(fn, frame, parameters=(), features=None, dim=-2, reduce="sum", tolerance=1e-12):
    """Check values and gradients against plain indexing. It raises if `fn` is not fused."""
    cells = []

    def counted(*args):
        cells.append(args[0].shape[dim])
        return fn(*args)

    index = INDEX.to(frame.device)
    proj = wl.Projector.from_cells_chans(index, 23, dim)
    ours = proj.cellwise(counted, frame.requires_grad_(), reduce, features)
    planes = [frame.index_select(dim, rows) for rows in index]
    values = fn(*planes) if features is None else fn(*planes, features)

    def moved(x):
        return None if x is None else x.movedim(dim, -2).to(ours.dtype)

    values = [moved(x) for x in values] if isinstance(values, tuple) else moved(values)
    plain = oracle.scatter(index, 23, values, reduce).movedim(-2, dim)
    leaves = [x for x in (frame, features, *parameters) if x is not None and x.requires_grad]
    seed = torch.randn_like(plain)
    actual, expected = (
        [y, *torch.autograd.grad(y, leaves, seed, materialize_grads=True)] for y in (ours, plain)
    )
    for a, e in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert (a - e).double().norm() <= tolerance * max(e.double().norm(), 1)
    return cells[-1] < 4  # A block has more cells than any trial.


def left_to_torch(reason, fn, *args, **options):
    with pytest.warns(NotFusedWarning, match=reason) as caught:
        fused = compare(fn, *args, **options)
    assert caught.pop(NotFusedWarning).filename == __file__
    return not fused


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def stacked(*layers):
    net = nn.Sequential(*layers).to(torch.get_default_device(), torch.float64)
    return lambda u, v, w: net(torch.stack([u, v, w], -1)).squeeze(-1), list(net.parameters())


@pytest.mark.parametrize(
    "middle",
    [
        nn.ReLU(inplace=True),
        nn.LeakyReLU(),
        nn.ELU(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.Softplus(),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.ReLU6(),
        nn.PReLU(),
        nn.LayerNorm(4),
        nn.RMSNorm(4),
        nn.Softmax(-1),
        nn.LogSoftmax(-1),
        nn.Dropout().eval(),
    ],
    ids=lambda layer: type(layer).__name__,
)
@on_both
def test_layers(middle, device):
    fn, parameters = stacked(nn.Linear(3, 4), middle, nn.Linear(4, 1))
    assert compare(fn, doubles(23, 5 if device == "cpu" else 1), parameters)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
@on_each_device
def test_convolutions_of_features_in_both_layouts(dim, reduce):
    layers = nn.Conv2d(6, 4, 1), nn.BatchNorm2d(4).eval(), nn.Tanh(), nn.Conv2d(4, 3, 1)
    net = nn.Sequential(*layers).double()
    frame = doubles(3, 2, 23, 5).movedim(-2, dim)
    fused = compare(lambda *x: net(torch.cat(x, 1)), frame, net.parameters(), None, dim, reduce)
    assert fused


@on_both
def test_features_last_with_an_embedding_of_the_cells():
    first, second = nn.Linear(2, 3).double(), nn.Linear(9, 2).double()

    def fn(u, v, w, embedding):
        own = first(embedding).tanh()
        return second(torch.cat([u, v, w, own.expand(len(u), -1, -1)], -1))

    parameters = [*first.parameters(), *second.parameters()]
    embedding = doubles(150, 2).requires_grad_()
    assert compare(fn, doubles(4, 23, 2), parameters, embedding)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


def overwriting(u, v, w):
    out = torch.zeros(*u.shape, 2, dtype=u.dtype)
    out[..., 0] = u.mul_(v)
    out[..., 1] += w
    return out.amax(-1)


SCALE = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
FORMULAS = {
    "three results": lambda u, v, w: (v * w, None, u),
    "step": lambda u, v, w: wl.step(u) * wl.step(v, SCALE) * w,
    "detached": lambda u, v, w: u * v.detach() + SCALE.exp(),
    "own backward": lambda u, v, w: Sign.apply(u * SCALE) * v,
    "in place": overwriting,
    "chi squared": lambda u, v, w: (-((u - v) ** 2) / (1 + w.abs()) / SCALE**2).exp(),
    "masks": lambda u, v, w: torch.where((u > 0) & ~(v >= w), u, 2.0) * (w < 1),
    "least": lambda u, v, w: torch.minimum(u, torch.maximum(v, w)).clamp(-1, 1),
    "extremes": lambda *x: torch.stack(x).max(0).values * torch.stack(x, -1).min(-1).values,
    "powers": lambda u, v, w: u.abs() ** 1.5 + v.abs().log10() + w.floor() * u.round(),
    "product": lambda *x: (
        torch.stack(x).detach().prod(0) * x[0].ceil() * x[1].trunc() * x[2].abs().log2()
    ),
    "waves": lambda u, v, w: (u * SCALE).sin() * (1e7 * v.detach()).cos() + w.cos(),
    "spread": lambda u, v, w: torch.stack([u, v, w]).var(0).add(1).log().rsqrt(),
}


@pytest.mark.parametrize("name", FORMULAS)
@on_both
def test_formulas(name, device):
    frame = doubles(2, 23, 20) if device == "cpu" else doubles(23, 1)
    if name == "own backward" and not frame.is_cpu:
        assert left_to_torch("custom Function", FORMULAS[name], frame, [SCALE])
    else:
        assert compare(FORMULAS[name], frame, [SCALE])


class ThroughPointers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        out = torch.zeros_like(grad)
        out.numpy()[:] = 2 * grad.numpy()
        return out


GAIN = torch.ones(20, dtype=torch.float64, requires_grad=True)
kept = []
BY_TORCH = {
    "mixes ticks.*aten.mul": lambda u, v, w: u * v.sum((0, -1), keepdim=True),
    "mixes ticks": lambda u, v, w: u.roll(1, -1) * v.flip(0),
    "ticks or samples differently": lambda u, v, w: u * GAIN * GAIN[:2, None, None],
    "samples differently": lambda u, v, w: u * torch.from_numpy(v.detach().numpy() > 1.5),
    "more than its operators show": lambda u, v, w: ThroughPointers.apply(u) * v,
    "aten.all|aten.any": lambda u, v, w: u * v if (w < 100).all() else u,
    "torch.func": lambda u, v, w: torch.func.grad(lambda x: x.square().sum())(u) * v,
    "no rule.*aten.lgamma": lambda u, v, w: (u * v).lgamma(),
    "empty": lambda u, v, w: u + v[..., :0].sum(-1, keepdim=True),
    "torch.int64": lambda u, v, w: u * (3 * v).long(),
    "keeps a tensor": lambda u, v, w: kept.append(u.detach()) or u * v,
    "random numbers.*aten.rand_like": lambda u, v, w: u + 0 * torch.rand_like(v),
    "random numbers.*aten.rand": lambda u, v, w: u + 0 * torch.rand(()),
}


@pytest.mark.parametrize("reason", BY_TORCH)
def test_what_cannot_be_fused_is_run_by_torch_with_one_warning(reason):
    assert left_to_torch(reason, BY_TORCH[reason], doubles(2, 23, 20), [GAIN])
    assert not compare(BY_TORCH[reason], doubles(2, 23, 20), [GAIN])


def test_a_fault_in_fusing_is_not_swallowed(monkeypatch):
    monkeypatch.setitem(rules.RULES, "lgamma", lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compare(lambda u, v, w: u.lgamma() * 1.234, doubles(23, 5))


def test_where_there_is_one_check_zeros_do_not_pass_it(monkeypatch):
    monkeypatch.setattr(fusing, "CHECKED_ALWAYS", ())

    warnings.simplefilter("ignore", NotFusedWarning)

    def cubing(u, v, w):  # as a compiled extension would
        out = torch.zeros_like(u)
        with torch._C.DisableTorchFunction():
            out.numpy()[:] = u.detach().numpy() ** 3
        return out + v

    for gain in (0.0, 1.0):
        assert not compare(cubing, gain * doubles(23, 5))
        assert not compare(lambda u, v, w, g=gain: ThroughPointers.apply(u) * g + v, doubles(23, 5))
        assert compare(FORMULAS["step"], gain * doubles(23, 5), [SCALE])


def test_a_short_axis_may_be_mixed_freely():
    assert compare(lambda u, v, w: (u * v.flip(-1)).softmax(-1) * w, doubles(23, 3))


def test_a_closure_over_a_tensor_with_a_history():
    proj, frame = wl.Projector.from_cells_chans(INDEX, 23), doubles(23, 100)
    width, calls = SCALE.exp(), []

    def fn(u, v, w):
        calls.append(len(u))
        return (u * v * SCALE / width).tanh()

    (ours,) = torch.autograd.grad(proj.cellwise(fn, frame).sum(), SCALE, retain_graph=True)
    assert max(calls) < 150 and calls[-1] < 4
    plain = oracle.scatter(INDEX, 23, fn(*oracle.gather(INDEX, frame)))
    torch.testing.assert_close(ours, torch.autograd.grad(plain.sum(), SCALE)[0])


@on_both
def test_new_values_of_parameters_and_closures_are_used():
    for gain in (2.0, 3.0):
        fn, parameters = stacked(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
        assert compare(lambda *x, fn=fn, gain=gain: gain * fn(*x), doubles(23, 5), parameters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_each_device
def test_narrow_types(dtype):
    net = nn.Sequential(nn.Linear(3, 4), nn.SiLU(), nn.Linear(4, 1)).to(dtype)

    def fn(*planes):
        return net(torch.stack(planes, -1))[..., 0]

    frame, tolerance = torch.randn(23, 5, dtype=dtype), 30 * torch.finfo(dtype).eps
    assert compare(fn, frame, net.parameters(), tolerance=tolerance)


@on_each_device
def test_autocast_and_casts_round_as_torch_does():
    net = nn.Linear(3, 1)

    def fn(*planes):
        return net(torch.stack(planes, -1))[..., 0]

    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        assert compare(fn, torch.randn(23, 5), net.parameters(), tolerance=0.02)
    planes = [100 * torch.randn(50, 3)] * 3
    fused = fuse(lambda u, v, w: u.half().float() - v.bfloat16(), [x[:2] for x in planes], -2)
    assert torch.equal(
        fused(*map(fused.source.arranged, planes)), planes[0].half().float() - planes[0].bfloat16()
    )


def test_inside_a_checkpoint_and_in_inference_mode():
    fn, _ = stacked(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
    proj, frame = wl.Projector.from_cells_chans(INDEX, 23), doubles(23, 5).requires_grad_()
    plain = proj.cellwise(fn, frame, block=32)
    out = checkpoint(proj.cellwise, fn, frame, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), frame) for y in (out, plain)))
    with torch.inference_mode():
        torch.testing.assert_close(proj.cellwise(fn, frame.clone()), plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "relu", "sin", "cos"]
)
@on_both
def test_functions_over_their_whole_range(name, dtype):
    info, function = torch.finfo(dtype), getattr(torch, name)
    sizes = torch.logspace(
        math.log10(info.tiny) - 5, math.log10(info.max) - 0.1, 2000, dtype=torch.float64
    )
    sizes = torch.cat([sizes, torch.linspace(0, 8, 2001), torch.linspace(80, 750, 2000)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])]).to(dtype)[:, None]
    fused = fuse(lambda u, v, w: function(u), [x[:2]] * 3, -2)
    exact = function(x.double()).to(dtype)
    torch.testing.assert_close(
        fused(*[fused.source.arranged(x)] * 3),
        exact,
        rtol=16 * info.eps,
        atol=info.tiny,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [math.sin, math.cos])
@on_each_device
def test_waves_near_their_zeros_and_peaks(function, dtype):
    quarters = torch.cat([torch.arange(4000), torch.randint(700_000, (8000,))]).double()
    x = quarters * (math.pi / 2)
    x = torch.cat([x, -x, x + 1e-4 * torch.randn_like(x), torch.tensor([-0.0])]).to(dtype)[:, None]
    fused = fuse(lambda u, v, w: getattr(u, function.__name__)(), [x[:2]] * 3, -2)
    ours = fused(*[fused.source.arranged(x)] * 3)
    exact = x.new_tensor([[function(value)] for value in x.flatten().tolist()])
    torch.testing.assert_close(ours, exact, rtol=3 * torch.finfo(dtype).eps, atol=0)
    assert ours.abs().max() == 1 and torch.equal(ours.signbit(), exact.signbit())


UNARY = [torch.tanh, torch.relu, torch.square, torch.neg, torch.detach, torch.clone, SCALE.mul]
UNARY += [lambda x, axis=axis: x.flip(axis) for axis in (0, 1, 3)]
UNARY += [lambda x, axis=axis: x.mean(axis, keepdim=True).expand_as(x) for axis in (0, 1, 3)]
UNARY += [lambda x: x.transpose(0, 1), lambda x: x[:1].expand_as(x), lambda x: x * GAIN[:3]]
EXPRESSIONS = st.recursive(
    st.integers(0, 2),
    lambda inner: (
        st.tuples(st.sampled_from(UNARY), inner)
        | st.tuples(st.sampled_from([torch.add, torch.sub, torch.mul]), inner, inner)
    ),
    max_leaves=5,
)


def evaluated(expression, planes):
    if isinstance(expression, int):
        return planes[expression]
    return expression[0](*(evaluated(inner, planes) for inner in expression[1:]))


def test_any_expression_is_right_whether_or_not_it_is_fused():
    warnings.simplefilter("ignore", NotFusedWarning)
    fused = []

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(EXPRESSIONS)
    def check(expression):
        frame = doubles(2, 2, 23, 3)
        fused.append(compare(lambda *x: evaluated(expression, x) * x[0], frame, [SCALE, GAIN]))

    check()
    assert sum(fused) > len(fused) / 2


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_cell_features_keep_their_precision(dtype):
    features = (2**30 + torch.arange(150)[:, None]).to(dtype)

    def fn(u, v, w, number):
        return u * (number > 2**30 + 70)

    assert left_to_torch(str(dtype), fn, torch.randn(23, 5), (), features, tolerance=1e-5)


def test_a_layer_shared_by_the_planes_with_an_unused_output():
    layer = nn.Linear(1, 2).double()

    def fn(*planes):
        return layer(torch.stack(planes, -1)[..., None])[..., 0].tanh().sum(-1)

    assert compare(fn, doubles(23, 40), layer.parameters())


def test_a_translation_is_reused_only_for_the_same_operations(monkeypatch):
    made, translated = [], fusing.translated
    monkeypatch.setattr(fusing, "translated", lambda *args: made.append(1) or translated(*args))
    tape._known.cache_clear()
    table, other = doubles(4), doubles(4)
    for gain, shift, scale, count in [
        (table[0], table[1], 2.0, 1),
        (other[0], other[1], 2.0, 1),
        (table[2], table[1], 2.0, 2),
        (table[0], other[1], 2.0, 3),
        (table[0], table[1], 2.001, 4),
    ]:
        assert compare(lambda u, v, w: (u * gain + shift) * scale, doubles(23, 5))  # noqa: B023
        assert len(made) == count


@on_both
def test_backward_is_taped_once_and_its_constants_follow_the_parameters(monkeypatch):
    gain = doubles().requires_grad_()

    def fn(u, v, w):
        return (u / gain).tanh() * v * gain.exp().sqrt()

    for _ in range(2):
        assert compare(fn, doubles(23, 1), [gain])
        gain.data += 0.25
        monkeypatch.setattr(fusing, "_with_backward", None)


def hooked(x, step):
    if step:
        x.register_hook(lambda grad: grad * (1 + step / 1000))
    return x


def hooked_at_its_node(x, step):
    if step:
        x.grad_fn.register_prehook(lambda grads: (grads[0] * (1 + step / 1000),))
    return x


def unpacked(x, step):
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda y: y * (1 + step / 1000)):
        y = x * SCALE.detach()
    return y + x * SCALE.detach()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        ctx.step = step
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.step if ctx.step else grad, None


def detached_in_turn(x, step):
    pairs = [(y, y.detach()) for y in (2 * x, 3 * x)]
    return pairs[0][step % 2] + pairs[1][1 - step % 2]


@pytest.mark.parametrize(
    "change", [hooked, hooked_at_its_node, unpacked, Reversal.apply, detached_in_turn]
)
def test_a_backward_that_changes_while_forward_does_not(change):
    def fn(u, v, w):
        return change(u * v, step) + w

    for step in range(3):  # noqa: B007
        assert compare(fn, doubles(23, 5))


def test_parameters_that_are_frozen_in_turn():
    gains = [doubles(), doubles()]
    for step in range(3):
        for number, gain in enumerate(gains):
            gain.requires_grad_(number == step % 2)
        assert compare(lambda u, v, w: u + gains[0] + v * w - gains[1], doubles(23, 5), gains)


def test_new_running_statistics_are_used_with_the_same_translation(monkeypatch):
    norm = nn.BatchNorm2d(2).double().eval()
    for _ in range(2):
        norm.running_var *= 1.001
        assert compare(lambda u, v, w: norm(u * v), doubles(3, 2, 23, 5), norm.parameters())
        monkeypatch.setattr(fusing, "translated", None)


def test_a_long_axis_is_not_taken_for_features():
    assert left_to_torch("softmax", lambda u, v, w: (u * v).softmax(-1), doubles(23, 40))


def test_overwriting_a_saved_tensor_raises_as_in_torch():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compare(lambda u, v, w: u.sigmoid().mul_(v), doubles(23, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_each_device
def test_a_threshold_is_rounded_to_the_tensors_type(dtype):
    def fn(u, v, w):
        return (u >= 0.9) * v + (u > torch.tensor(0.3)) * w

    x = torch.linspace(0, 1, 8000).to(dtype)[:, None]
    fused = fuse(fn, [x[:2]] * 3, -2)
    assert torch.equal(fused(*[fused.source.arranged(x)] * 3), fn(x, x, x))


def test_a_fractional_power_of_minus_infinity():
    x = torch.tensor([[-math.inf], [-1.0], [4.0]])
    fused = fuse(lambda u, v, w: u**1.5 + v**-1.5, [x[1:]] * 3, -2)
    torch.testing.assert_close(
        fused(*[fused.source.arranged(x)] * 3), x**1.5 + x**-1.5, equal_nan=True
    )


def test_long_sums_keep_their_precision():
    bias, x = torch.zeros((), requires_grad=True), torch.ones(2**21, 1)
    fused = fuse(lambda u, v, w: u + bias, [x[:2]] * 3, -2)
    fused(*[fused.source.arranged(x)] * 3).backward(0.1 * x)
    assert fused.parameters[bias].grad.item() == pytest.approx(0.1 * len(x), rel=2e-6)


def test_a_probe_leaves_its_surroundings_as_they_were():
    layer, examples = nn.Linear(1, 1), [torch.ones(2, 3)] * 3

    def fn(u, v, w):
        return layer(u[..., None])[..., 0]

    with torch.autocast("cpu"):
        assert fuse(fn, examples, -2) and fuse(fn, examples, -2)
    compilations = []
    compiled = torch.compile(
        torch.sin, backend=lambda graph, _: compilations.append(graph) or graph
    )
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: fuse(fn, examples, -2), range(12)))
    compiled(examples[0])
    assert compilations


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_functions_are_exact(dtype):
    def fn(u, v, w):
        return torch.stack(
            [u.round(), u.trunc(), u.floor(), u.ceil(), u / 3 + 0, -u, (u * u).sqrt()]
        )

    ends = torch.tensor([2.0**23 + 1, 2.0**52 + 1, 1e30, math.inf, math.nan], dtype=dtype)
    x = torch.cat([torch.arange(41) * 0.75, ends])[:, None]
    x = torch.cat([x, -x])
    fused = fuse(fn, [x[:2]] * 3, -2)
    ours, plain = fused(*[fused.source.arranged(x)] * 3).cpu(), fn(x.cpu(), x, x)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


@on_both
@pytest.mark.parametrize("columns", [20, 128, 230, 644])
def test_sums_take_each_column_once(columns, monkeypatch):
    monkeypatch.setattr("wirelap.projection.backends.cuda.codegen.PROGRAMS", 2)
    gain, x = torch.ones((), requires_grad=True), torch.arange(1.0, columns + 1)[:, None]
    fused = fuse(lambda u, v, w: gain * u * (u / v), [x[:2]] * 3, -2)  # which is NaN on padding
    fused(*[fused.source.arranged(x)] * 3).sum().backward()
    assert fused.parameters[gain].grad == x.sum()
