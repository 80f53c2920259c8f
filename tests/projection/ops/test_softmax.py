from math import inf, log, nan

import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree

INDEX = oracle.random_index()


@pytest.mark.parametrize("masked", [False, True])
def test_matches_a_softmax_of_each_row(device, dim, masked):
    proj = wl.Projector.from_cells_chans(INDEX, 23, dim).to(device)
    logits = 3 * torch.randn(2, 150, 19)
    logits[torch.rand_like(logits) < 0.3] = -inf
    logits[:, INDEX[1] == 4] = -inf
    mask = torch.rand(2, 150, 19) < 0.5 if masked else None
    if masked:
        logits[~mask] = nan
    agree(
        lambda x, m: (proj.softmax(x, 1, m), proj.entropy(x, 1, m)),
        lambda x, m: (oracle.softmax(INDEX[1], x, m), oracle.entropy(INDEX[1], 23, x, m)),
        [logits, mask],
        device,
        dim,
    )


def test_large_logits_are_stable(device):
    proj = wl.Projector.from_cells_chans([[0, 0, 0], [1, 1, 2], [3, 3, 3]], 4, -1).to(device)
    logits = torch.tensor([1e30, 1e30, -1e30], device=device)
    assert proj.softmax(logits, 0).tolist() == [0.5, 0.5, 0]
    assert proj.softmax(logits, 1).tolist() == [0.5, 0.5, 1]
    assert proj.entropy(logits, 1).tolist() == pytest.approx([0, log(2), 0, 0])


def test_nan_stays_in_its_row(device):
    proj = wl.Projector.from_cells_chans([[0, 0, 0, 1], [2] * 4, [3] * 4], 4, -1).to(device)
    logits = torch.tensor([nan, 1, 1, 5], device=device)
    p = proj.softmax(logits, 0, torch.tensor([True, True, False, True], device=device))
    torch.testing.assert_close(p.cpu(), torch.tensor([nan, nan, 0, 1]), equal_nan=True)


def test_an_infinite_logit_has_no_entropy(device):
    proj = wl.Projector.from_cells_chans([[0, 0, 1, 1], [2] * 4, [3] * 4], 4, -1).to(device)
    nats = proj.entropy(torch.tensor([1, inf, 5, 5], device=device), 0)
    torch.testing.assert_close(nats.cpu(), torch.tensor([nan, log(2), 0, 0]), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_probabilities_keep_their_precision(device, dtype):
    logits = torch.linspace(-80, 0, 150, dtype=dtype)[:, None].repeat(1, 35)
    proj = wl.Projector.from_cells_chans(INDEX * 0, 23).to(device)
    actual = proj.softmax(logits.to(device), 0).cpu()
    torch.testing.assert_close(actual, logits.softmax(0), rtol=100 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(("ticks", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_few_ticks(device, ticks, dtype):
    index = INDEX.sort(1).values
    proj = wl.Projector.from_cells_chans(index, 23).to(device)
    logits = torch.randn(1, 150, ticks).to(dtype)
    logits[:, ::7] = -inf

    def plain(x):
        results = oracle.softmax(index[0], x.float(), None), oracle.entropy(index[0], 23, x.float())
        return [y.to(dtype) for y in results]

    def ours(x):
        return proj.softmax(x, 0), proj.entropy(x, 0)

    tolerance = dict.fromkeys(["rtol", "atol"], max(1e-5, 2 * torch.finfo(dtype).eps))
    agree(ours, plain, [logits], device, **tolerance)
    agree(ours, plain, [logits], device, gradients=False, **tolerance)
