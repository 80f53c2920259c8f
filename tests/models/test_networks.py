import numpy as np
import pytest
import torch

import wirelap as wl
from wirelap.configs.training import ModelConfig
from wirelap.geometry import Detector
from wirelap.models.loss import SignalLoss
from wirelap.models.networks import KINDS, build_network

CELLS = Detector(wl.DetectorConfig(extends="toy", height=100.0, width=60.0)).build()
C = len(CELLS.planes)


def network(kind, cells=CELLS, depth=2):
    torch.manual_seed(0)
    return build_network(cells, 2, ModelConfig(kind=kind, width=4, depth=depth))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ticks", [1, 7, 16])
def test_any_tick_count_and_no_dependence_on_the_batch(kind, ticks):
    model, x = network(kind), torch.randn(3, 2, C, ticks)
    logits = model(x)
    assert logits.shape == (3, 1, C, ticks)
    torch.testing.assert_close(logits[1:2], model(x[1:2]))
    logits.sum().backward()
    assert all(weights.grad.abs().sum() > 0 for weights in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_only_cross_plane_networks_see_other_planes(kind):
    x = torch.randn(1, 2, C, 8, requires_grad=True)
    network(kind)(x)[:, :, torch.tensor(CELLS.planes == 0)].sum().backward()
    reached = [bool(x.grad[:, :, torch.tensor(CELLS.planes == p)].any()) for p in range(3)]
    assert reached == [True] + ["unet" not in kind] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_row_order_does_not_matter(kind):
    order, x = np.random.default_rng(0).permutation(C), torch.randn(1, 2, C, 8)
    shuffled = network(kind, CELLS.with_rows(CELLS.channel_ids[order]))
    torch.testing.assert_close(shuffled(x[:, :, order]), network(kind)(x)[:, :, order])


def test_convolutions_stop_at_the_edge_of_a_group():
    x, rows = torch.randn(1, 2, C, 8, requires_grad=True), CELLS.groups[2]
    network("unet", depth=0)(x)[:, :, rows[-1]].sum().backward()
    assert set(x.grad.abs().sum((0, 1, 3)).nonzero().ravel().tolist()) == set(rows[-3:])


def test_a_crop_gives_what_the_whole_frame_does():
    model, x = network("cross-plane", depth=1), torch.randn(1, 2, C, 100)
    torch.testing.assert_close(model(x[..., 20:80])[..., 20:40], model(x)[..., 40:60])


def test_the_stacked_baseline_has_the_same_parameters():
    stacked, cross = (network(kind).state_dict() for kind in ("stacked-unet", "cross-plane"))
    torch.testing.assert_close(stacked, cross)


@pytest.mark.parametrize("kind", ["cross-plane", "cellwise", "cell-conv"])
def test_autocast_is_close_to_float32(kind):
    model, x = network(kind), torch.randn(1, 2, C, 8)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    logits.sum().backward()
    torch.testing.assert_close(logits, model(x), atol=0.2, rtol=0)


@pytest.mark.parametrize("shape", [(2, C, 8), (1, 3, C, 8), (1, 2, C + 1, 8)])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises(wl.InputError, match=f"2 tags, {C} channels"):
        network("unet")(torch.zeros(shape))


def test_the_loss_is_weighted_cross_entropy_over_live_pixels():
    torch.manual_seed(0)
    signal, live = torch.rand(2, 3, 1, 4, 5) > 0.5
    logits = torch.randn(3, 1, 4, 5).where(live, torch.nan).requires_grad_()
    p = logits.sigmoid()
    expected = torch.where(signal, -3 * p.log(), -(1 - p).log()).where(live, 0).mean((1, 2, 3))
    loss = SignalLoss(pos_weight=3.0)(logits, signal, live)
    torch.testing.assert_close(loss, expected)
    loss.sum().backward()
    assert not logits.grad[~live].any()
