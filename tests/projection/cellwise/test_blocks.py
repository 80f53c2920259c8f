import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward
from wirelap.projection.cellwise import tape

INDEX = oracle.random_index()


def projector(dim=-2):
    return wl.Projector.from_cells_chans(INDEX, 23, dim)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_equals_gather_then_scatter(device, reduce):
    proj = projector().to(device)

    def run(cellwise):
        def call(frame, features, scale, weights, mask):
            def fn(u, v, w, area):  # `scale` is reached only through the closure
                return u * v + scale * w * area[:, None], None, w.square()

            return cellwise(fn, frame, reduce, features, weights, mask)

        return call

    def plainly(fn, frame, reduce, features, weights, mask):
        return oracle.scatter(
            INDEX, 23, fn(*oracle.gather(INDEX, frame), features), reduce, weights, mask
        )

    inputs = [torch.randn(2, 23, 5), torch.randn(150), torch.randn(()), torch.randn(3, 150)]
    inputs.append(torch.rand(2, 150, 5) < 0.5)
    agree(run(lambda *args: proj.cellwise(*args, block=64)), run(plainly), inputs, device)


@pytest.mark.parametrize("block", [1, 32, None])
def test_ties_across_blocks_go_to_the_lowest_cell(dim, block):
    agree(
        lambda x: projector(dim).cellwise(lambda u, v, w: u + v - w, x, "amax", block=block),
        lambda x: oracle.scatter(
            INDEX, 23, x[:, INDEX[0]] + x[:, INDEX[1]] - x[:, INDEX[2]], "amax"
        ),
        [awkward(2, 23, 5)],
        "cpu",
        dim,
    )


class Network(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(6, 8, 1), middle, nn.Conv2d(8, 1, 1))

    def forward(self, u, v, w):
        return self.layers(torch.cat([u, v, w], 1))


@pytest.mark.parametrize("autocast", [False, True])
def test_parameters_get_gradients_and_features_may_change(autocast):
    torch.manual_seed(0)
    net, frame = Network(nn.Tanh()), torch.randn(3, 2, 23, 4)
    with torch.autocast("cpu", enabled=autocast):
        ours = projector().cellwise(net, frame, block=32)
        plain = oracle.scatter(INDEX, 23, net(*oracle.gather(INDEX, frame)).float())
    assert ours.shape == (3, 1, 23, 4)
    assert ours.dtype == torch.float32
    actual, expected = (
        torch.autograd.grad(y.square().sum(), list(net.parameters())) for y in (ours, plain)
    )
    for a, e in zip(actual, expected, strict=True):
        assert (a - e).norm() < (2e-2 if autocast else 1e-5) * e.norm()


def test_backward_keeps_nothing_of_the_cells_size():
    saved = []
    frame = torch.rand(23, 40, requires_grad=True)

    def pack(x):
        x = x.detach()
        saved.append(weakref.ref(x))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = projector().cellwise(lambda u, v, w: (u * v * w).exp(), frame, "amax", block=16)
    assert 0 < sum(ref().nbytes for ref in saved if ref() is not None) < 3 * out.nbytes


@pytest.mark.parametrize("block", [32, None])
def test_a_first_call_inside_a_checkpoint_which_frees_the_frame(block, any_size):
    tape._known.cache_clear()
    memory, x = [], torch.rand(23, 4, requires_grad=True)

    def layer(x):
        frame = x.sin()
        memory.append(StorageWeakRef(frame.untyped_storage()))
        return projector().cellwise(torch.addcmul, frame, "amax", block=block)

    out = checkpoint(layer, x, use_reentrant=False)
    assert memory[0].expired()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, layer(x))))


def test_a_16_bit_parameter_adds_up_all_the_blocks():
    gain = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
    frame, weights = torch.ones(23, 1, dtype=torch.bfloat16), torch.ones(150)
    weights[0] = 1024  # to which 1 cannot be added
    projector().cellwise(lambda u, v, w: gain * u, frame, weights=weights, block=2).sum().backward()
    assert gain.grad.item() == pytest.approx(3 * (1024 + 149), rel=0.01)


def test_a_sparse_embedding_gets_a_sparse_gradient():
    table, frame, kinds = nn.Embedding(9, 4, sparse=True), torch.rand(23, 4), torch.arange(150) % 7
    ours = projector().cellwise(lambda u, v, w, k: u * table(k), frame, "sum", kinds, block=32)
    plain = oracle.scatter(INDEX, 23, frame[INDEX[0]] * table(kinds))
    actual, expected = (torch.autograd.grad(y.sum(), table.weight)[0] for y in (ours, plain))
    torch.testing.assert_close(actual.coalesce(), expected.coalesce())


def test_training_on_what_was_made_in_inference_mode():
    with torch.inference_mode():
        frame, areas = torch.rand(23, 4), torch.rand(150, 1)
    gain = torch.ones((), requires_grad=True)
    out = projector().cellwise(lambda u, v, w, a: gain * (u + a), frame, "amax", areas).sum()
    torch.testing.assert_close(torch.autograd.grad(out, gain)[0], out)


def test_a_function_that_drops_cells_is_refused():
    with pytest.raises(wl.InputError, match="the result of fn has shape"):
        projector().cellwise(lambda u, v, w: u[:1], torch.randn(23, 4))


def test_a_mask_of_ticks_is_not_taken_for_a_block_of_cells():
    proj, frame, mask = projector(), torch.randn(23, 4), torch.tensor([True, False, True, True])
    blocked = proj.cellwise(lambda u, v, w: u * v * w, frame, mask=mask, block=4)
    torch.testing.assert_close(blocked, proj.scatter(proj.gather(frame, "prod"), mask=mask))


@pytest.mark.parametrize("block", [0, 1e3])
def test_block_must_be_a_count(block):
    with pytest.raises(wl.InputError, match="block must be a whole number"):
        projector().cellwise(lambda u, v, w: u, torch.randn(23, 4), block=block)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x):
        ctx.save_for_backward(scale, x)
        return scale * x

    @staticmethod
    def backward(ctx, grad):
        scale, x = ctx.saved_tensors
        return (grad * x).sum(), grad * scale


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("kind", ["leaf", "derived", "hooked", "custom"])
def test_closure_tensors_that_also_feed_the_frame(reduce, kind):
    def run(cellwise):
        def call(frame, scale):
            if kind == "hooked":
                scale.register_hook(lambda grad: 2 * grad)
            shift = scale.sin() if kind in ("derived", "custom") else 1
            times = Product.apply if kind == "custom" else torch.mul
            return cellwise(lambda u, v, w: scale * u * v + times(shift, w), frame * scale)

        return call

    ours = run(lambda fn, x: projector().cellwise(fn, x, reduce, block=32))
    plain = run(lambda fn, x: oracle.scatter(INDEX, 23, fn(*oracle.gather(INDEX, x)), reduce))
    inputs = [torch.randn(23, 5, dtype=torch.float64), torch.tensor(0.7, dtype=torch.float64)]
    gradients = []
    for function in (ours, plain):
        leaves = [x.clone().requires_grad_() for x in inputs]
        function(*leaves).square().sum().backward()
        gradients.append([x.grad for x in leaves])
    torch.testing.assert_close(*gradients)


def test_graph_does_not_grow_with_the_blocks():
    def nodes(block):
        frame = torch.rand(23, 4, requires_grad=True)
        gain = frame.mean()
        found = [projector().cellwise(lambda u, v, w: gain * u * v, frame, block=block).grad_fn]
        for node in found:
            found += [
                earlier for earlier, _ in node.next_functions if earlier and earlier not in found
            ]
        return len(found)

    assert nodes(2) == nodes(256)


def test_a_mask_of_cells_holds_when_the_function_adds_an_axis():
    proj, frame, mask = projector(0), torch.randn(23, 4), torch.rand(150) < 0.5

    def fn(*planes):
        return torch.stack(planes, -1)

    plain = proj.scatter(fn(*proj.gather(frame)), mask=mask)
    torch.testing.assert_close(proj.cellwise(fn, frame, mask=mask, block=32), plain)
