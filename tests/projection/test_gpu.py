"""What only a real GPU can show."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import wirelap as wl
from tests.projection import oracle

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

INDEX, SIZE = oracle.staircase_index(30)


def step(proj, frame):
    """Every primitive but `active`, forward and backward."""
    x, weights = frame.detach().requires_grad_(), frame.new_ones(proj.n_cells).requires_grad_()
    cells = proj.gather(x, "prod", weights)
    outs = [proj.scatter(cells, reduce) for reduce in ("mean", "amax")]
    outs += [proj.coincidence(x, reduce).mp3 for reduce in ("sum", "amax")]
    outs += proj.coincidence(x, combine="sum")
    outs += [proj.entropy(cells, 1), proj.cellwise(lambda u, v, w: u * v + w, x, "amax")]
    total = sum(outs) * proj.coincidence(x > 0).mp2
    return total.detach(), *torch.autograd.grad(total.square().sum(), [x, weights])


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def proj():
    return wl.Projector.from_cells_chans(INDEX, SIZE).cuda()


def test_results_repeat_to_the_bit_and_match_the_cpu(proj):
    frame = torch.randn(SIZE, 40, device="cuda", dtype=torch.float64)
    first = step(proj, frame)
    torch.testing.assert_close(step(proj, frame), first, rtol=0, atol=0)
    torch.testing.assert_close(step(proj.cpu(), frame.cpu()), first, check_device=False)


def test_kernels_follow_the_current_stream(proj):
    frame = torch.randn(SIZE, 40, device="cuda")
    expected, late = step(proj, frame), torch.zeros_like(frame)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        actual = step(proj, late.copy_(frame))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_step_never_waits_for_the_host_and_replays_as_a_graph(proj):
    frame = torch.rand(SIZE, 40, device="cuda")
    step(proj, frame)
    with never_waiting():
        step(proj, frame)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(proj, frame)
    frame.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(proj, frame), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_fused_function_never_waits_and_replays_as_a_graph(proj, dtype, any_size):
    net = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1)).cuda()
    frame = torch.randn(SIZE, 40, device="cuda", requires_grad=True)

    def fn(*planes):
        return 0.3 * net(torch.stack(planes, -1))[..., 0]

    def train(block=None):
        with torch.autocast("cuda", dtype, dtype is not None, cache_enabled=False):
            out = proj.cellwise(fn, frame, block=block)
        return out.detach(), *torch.autograd.grad(out.square().sum(), [frame, *net.parameters()])

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        train()
        with never_waiting():
            train()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = train()
    for tensor in (frame, *net.parameters()):
        tensor.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, train(), rtol=0, atol=0)
    for ours, plain in zip(captured, train(block=4096), strict=True):
        assert (ours - plain).norm() <= (0.03 if dtype else 1e-5) * plain.norm()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(proj, mode):
    def loss(x):
        return (proj.coincidence(x).mp3 + proj.scatter(proj.gather(x, "sum"))).square().sum()

    compiled = torch.compile(loss, fullgraph=True, mode=mode)
    for _ in range(4):
        x = torch.randn(SIZE, 40, device="cuda", dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, loss)))


def test_tensor_past_two_billion_elements(dim):
    cells, ticks = 2**21 + 5, 1040
    rows = (torch.arange(cells, device="cuda") // torch.tensor([[700], [300]], device="cuda")) % 999
    index = wl.PersistentIndex(rows, 999, dim)
    frame = torch.randint(4, (999, ticks), device="cuda").half().movedim(0, dim)
    values = index.gather(frame, "sum")
    assert values.numel() > 2**31
    with torch.autocast("cuda"):
        total, top = index.scatter(values), index.scatter(values.requires_grad_(), "amax")
    (grad,) = torch.autograd.grad(top.sum(), values)
    for tick in (0, ticks - 1):
        x, y, summed, most, back = (
            t.movedim(dim, 0)[:, tick].float() for t in (frame, values, total, top, grad)
        )
        assert torch.equal(y, x[rows].sum(0))
        for result, reduce in ((summed, "sum"), (most, "amax")):
            assert torch.equal(
                result, x.mul(0).scatter_reduce(0, rows.flatten(), y.repeat(2), reduce)
            )
        assert back.sum() == 999


@pytest.mark.parametrize("options", [("amax",), ("mean", True), ("amax", False, "sum")])
def test_a_portable_copy_matches_the_kernels(proj, options):
    frame = torch.randn(2, SIZE, 40, device="cuda", dtype=torch.float64, requires_grad=True)
    found = []
    for each in (proj, wl.portable(proj), wl.portable(proj).cpu().cuda()):
        both = torch.stack(each.coincidence(frame, *options))
        found.append((both, *torch.autograd.grad(both.square().sum(), frame)))
    torch.testing.assert_close(found[1:], 2 * found[:1])


def test_a_replay_follows_the_stream_and_the_alignment(proj):
    memory = torch.randn(proj.n_cells * 32 + 1, device="cuda")
    for first in (0, 0, 0, 1, 1, 1):
        values = memory[first:][: proj.n_cells * 32].view(-1, 32)
        expected, late = oracle.scatter(INDEX, SIZE, values.cpu(), "amax"), values.clone()
        values.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            actual = proj.scatter(values.copy_(late), "amax")
        torch.cuda.synchronize()
        assert torch.equal(actual.cpu(), expected)


def test_frame_on_another_device_is_refused(proj):
    with pytest.raises(wl.InputError, match="on cpu but the index is on cuda"):
        proj.gather(torch.zeros(SIZE, 2))
