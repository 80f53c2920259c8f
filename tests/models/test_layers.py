import copy

import numpy as np
import pytest
import torch
from torch import nn

import wirelap as wl
from tests.imaging.test_hits import MAPS
from wirelap.projection import pages


def by_definition(layer, cells, frame):
    """For each channel and hidden unit, the greatest relu(own + a + b) over its cells."""
    x = frame.permute(2, 0, 3, 1)
    own, partner = (
        [linears[plane](row) for plane, row in zip(cells.planes, x, strict=True)]
        for linears in (layer.own, layer.partner)
    )
    candidates = [[torch.zeros_like(row)] for row in own]
    for u, v, w in cells.cells_chans.T:
        for mine, a, b in [(u, v, w), (v, u, w), (w, u, v)]:
            candidates[mine].append((own[mine] + partner[a] + partner[b]).relu())
    hidden = torch.stack([torch.stack(row).max(0).values for row in candidates])
    return layer.out(hidden).permute(1, 3, 0, 2)


def with_gradients(function, layer, frame):
    out = function(frame.requires_grad_())
    return out, torch.autograd.grad(out.sin().sum(), [frame, *layer.parameters()])


def made(cells, ticks=3, dtype=torch.float64):
    torch.manual_seed(0)
    frame = torch.randn(2, 3, len(cells.planes), ticks, dtype=dtype)
    return wl.CellConv(cells, 3, 2, hidden=5).to(dtype), frame


KINDS = {
    "flat": lambda: MAPS[0],
    "wrapped, coarse": lambda: MAPS[1].coarsen(3),
    "channels with no cells": lambda: MAPS[3].select(np.arange(len(MAPS[3])) < 20),
}


@pytest.fixture(params=["small", "as if large"])
def either_size(request, monkeypatch):
    monkeypatch.setattr(pages, "LARGE", 2**20 if request.param == "small" else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_equals_its_definition(kind, device, either_size):
    cells = KINDS[kind]()
    layer, frame = made(cells)
    expected = with_gradients(lambda x: by_definition(layer, cells, x), layer, frame)
    actual = with_gradients(layer.to(device), layer, frame.to(device))
    torch.testing.assert_close(actual, expected, check_device=False)
    assert actual[0].is_contiguous()


def test_weights_serve_any_map():
    wl.CellConv(MAPS[0], 3, 2).load_state_dict(wl.CellConv(MAPS[1].coarsen(2), 3, 2).state_dict())
    assert sum(p.numel() for p in wl.CellConv(MAPS[0], 3, 2, 5).parameters()) == 3 * 35 + 12


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_was_emptied_keeps_its_map(kind):
    cells = KINDS[kind]()
    layer, frame = made(cells)
    model = nn.Sequential(layer, *[wl.CoarsePool(cells.coarsen(3))] if "coarse" not in kind else [])
    expected, state = model(frame), copy.deepcopy(model.state_dict())
    model._apply(lambda x: torch.full_like(x, 1))  # as `to_empty` may
    model.load_state_dict(state)
    assert torch.equal(model(frame), expected)


def test_a_move_to_where_a_layer_is_leaves_it_fit_for_training():
    layer, frame = made(MAPS[1])
    expected, buffers = with_gradients(layer, layer, frame), [*layer.buffers()]
    with torch.inference_mode():
        layer.cpu()
    assert all(new is old for new, old in zip(layer.buffers(), buffers, strict=True))
    torch.testing.assert_close(with_gradients(layer, layer, frame), expected)


def test_a_frozen_layer_keeps_no_input(either_size):
    cells = MAPS[0].coarsen(1)
    layer, frame = made(cells)
    assert not layer.requires_grad_(False)._moves  # which would copy the input
    (expected,) = torch.autograd.grad(
        by_definition(layer, cells, frame.requires_grad_()).sum(), frame
    )
    out = layer(x := frame.clone())
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), frame)[0], expected)


def test_a_batch_of_gradients(either_size):
    layer, frame = made(MAPS[0], ticks=1)
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: by_definition(layer, MAPS[0], x), frame, vectorize=True)
    torch.testing.assert_close(jacobian(layer, frame, vectorize=True), expected)


def test_a_frame_may_be_an_array():
    layer, frame = made(MAPS[0])
    assert torch.equal(layer(frame.numpy()), layer(frame))


def test_second_derivatives(either_size):
    layer, frame = made(MAPS[0], ticks=1)
    names = [name for name, _ in layer.named_parameters()]

    def call(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    inputs = frame.requires_grad_(), *layer.parameters()
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_autocast(either_size):
    layer, frame = made(MAPS[0], dtype=torch.float32)
    with torch.autocast("cpu"):
        out = layer(frame)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), layer(frame), atol=0.05, rtol=0.05)
    out.sum().backward()
    assert all(p.grad.any() for p in layer.parameters())


def test_compile_and_portable(either_size):
    layer, frame = made(MAPS[1])
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    expected = with_gradients(layer, layer, frame)
    torch.testing.assert_close(with_gradients(compiled, layer, frame), expected)
    portable, longer = wl.portable(layer), made(MAPS[1], ticks=7)[1]
    torch.testing.assert_close(with_gradients(portable, portable, frame), expected)
    ticks = ({3: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(portable, (frame.detach(),), dynamic_shapes=ticks)
    for exported in (program.module(), torch.jit._trace.trace(portable, frame.detach())):
        torch.testing.assert_close(exported(longer), layer(longer))


def test_under_ddp(tmp_path):
    layer, frame = made(MAPS[0])
    alone = copy.deepcopy(layer)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for model in (nn.parallel.DistributedDataParallel(layer), alone):
            for _ in range(2):  # the second would raise had a parameter been left out
                model(frame).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, alone)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.CellConv(MAPS[0], 3, 2, hidden=0), "hidden must be a whole number"),
        (lambda: wl.CellConv("toy", 3, 2), "must be a map"),
        (lambda: wl.CellConv(MAPS[0], 3, 2)(torch.zeros(1, 3, 5, 4)), "the layer takes"),
        (lambda: wl.CellConv(MAPS[0], 3, 2)([1.0]), "torch.Tensor, not list"),
        (lambda: made(MAPS[0])[0].float()(made(MAPS[0])[1]), "dtype torch.float64, but the layer"),
        (lambda: wl.CoarsePool(MAPS[0]), "cells.coarsen"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize("cells", MAPS[:2])
def test_pooling(cells, device):
    coarse = cells.coarsen(3)
    pool, frame = wl.CoarsePool(coarse).to(device), made(cells)[1].float().to(device)
    rows = [frame[:, :, coarse.parents == row] for row in range(len(coarse.planes))]
    torch.testing.assert_close(pool(frame), torch.stack([x.mean(2) for x in rows], 2))
    torch.testing.assert_close(pool.pool(frame, "amax"), torch.stack([x.amax(2) for x in rows], 2))
    torch.testing.assert_close(pool.unpool(pool(frame)), pool(frame)[:, :, coarse.parents.tolist()])
