"""A projector as part of a program: copied, converted, and shared among threads and processes."""

import gzip
import multiprocessing
import pickle
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree
from wirelap.projection.backends.cpu import threads
from wirelap.projection.cellwise import blocks

INDEX, SIZE = oracle.staircase_index(12)
CELLS = INDEX.shape[1]
# Enough for three planes' entries to be shared between two threads, and no multiple of a tile.
TICKS = 2**20 // INDEX.numel() + 37


def projector(dim=-2):
    return wl.Projector.from_cells_chans(INDEX, SIZE, dim)


def integers(*shape, seed=0):
    """Floats whose sums are exact in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()


def round_trip(proj, frame):
    return proj.scatter(proj.gather(frame, "sum"))


def plain_round_trip(frame):
    return oracle.scatter(INDEX, SIZE, oracle.gather(INDEX, frame, "sum"))


def assert_works(proj):
    frame = integers(SIZE, 40)
    assert torch.equal(proj.indices, INDEX)
    assert torch.equal(round_trip(proj, frame), plain_round_trip(frame))


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("copy", [deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_outlives_a_used_original(copy):
    original = projector()
    assert_works(original)
    twin = copy(original)
    del original
    assert_works(twin)


@pytest.mark.parametrize(
    "convert",
    [
        nn.Module.half,
        nn.Module.double,
        nn.Module.share_memory,
        lambda model: model.to("cpu", torch.bfloat16),
        lambda model: model.type(torch.float16),
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
)
@pytest.mark.parametrize("kind", [deepcopy, wl.portable], ids=["tuned", "portable"])
def test_conversions_leave_the_index_alone(kind, convert):
    # Rows above 2048 would be rounded by float16.
    rows, frame = INDEX[0] + 4001, integers(4001 + SIZE, 40)
    model = convert(kind(nn.Sequential(wl.PersistentIndex(rows, len(frame), -2))))
    assert torch.equal(model[0].gather(frame), frame[rows])


def test_a_checkpoint_holds_no_index():
    model = nn.Sequential(projector())
    assert not model.state_dict()
    assert not [*model.parameters(), *model.buffers()]
    model.load_state_dict({})
    assert_works(model[0])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_changing_the_source_or_the_copy_has_no_effect(dtype, as_numpy):
    source = INDEX.to(dtype, copy=True, memory_format=torch.contiguous_format)
    proj = wl.Projector.from_cells_chans(source.numpy() if as_numpy else source, SIZE)
    source.numpy().fill(60_000)
    proj.indices.fill_(60_000)
    assert_works(proj)


def test_inference_mode_then_training():
    def loss(proj, x):
        results = round_trip(proj, x), *proj.coincidence(x, "mean"), proj.cellwise(torch.addcmul, x)
        return sum(y.square().mean() for y in results)

    x = integers(SIZE, 40).requires_grad_()
    with torch.inference_mode():
        proj = projector()
        loss(proj, x)
    gradients = [torch.autograd.grad(loss(p, x), x) for p in (proj, projector())]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = projector()

    def forward(self, frame):
        return frame + round_trip(self.proj, frame)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture", [torch.jit._trace.trace, lambda model, x: torch.export.export(model, (x,)).module()]
)
def test_a_captured_graph_never_gives_a_wrong_gradient(capture):
    frame = integers(SIZE, 40)
    try:
        graph = capture(Residual(), frame)
        (gradient,) = torch.autograd.grad(graph(frame.requires_grad_()).sum(), frame)
    except (RuntimeError, wl.InputError) as error:
        assert "portable" in str(error)
    else:
        assert torch.equal(gradient, 1 + plain_round_trip(torch.ones_like(frame)))


def test_several_threads_at_once(use_threads):
    use_threads(2)
    proj, frames = projector(), [integers(SIZE, TICKS, seed=seed) for seed in range(4)]

    def step(frame):
        x = frame.clone().requires_grad_()
        y = round_trip(proj, x)
        return y.detach(), torch.autograd.grad(y, x, frame)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, frames * 5))
    # The round trip is its own adjoint.
    expected = [(plain_round_trip(frame),) * 2 for frame in frames]
    torch.testing.assert_close(results, expected * 5, rtol=0, atol=0)


def test_forked_loader_worker_after_the_parent_used_its_threads(use_threads):
    use_threads(2)
    proj, frames = projector(), [integers(SIZE, TICKS, seed=seed) for seed in range(2)]
    round_trip(proj, frames[0])

    def project(frame):
        # A worker starts with one thread. More can hang torch's own, so only ours are raised.
        torch.get_num_threads = lambda: 2
        return round_trip(proj, frame)

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    results = list(DataLoader(frames, batch_size=None, collate_fn=project, **options))
    torch.testing.assert_close(results, [plain_round_trip(x) for x in frames], rtol=0, atol=0)


def plain_active(frame):
    u, v, w = oracle.gather(INDEX, frame > 1)
    return oracle.scatter(INDEX, SIZE, oracle.gather(INDEX, frame, "sum") * (u & v & w))


def active(proj, frame):
    found = proj.active(frame > 1)
    return found.scatter(sum(found.gather(frame)))


# Each has the rows of its input, our call, and the same in plain torch.
OPERATIONS = {
    "gather": (SIZE, lambda p, x: p.gather(x), lambda x: oracle.gather(INDEX, x)),
    "gather prod": (
        SIZE,
        lambda p, x: p.gather(x, "prod"),
        lambda x: oracle.gather(INDEX, x, "prod"),
    ),
    "scatter": (CELLS, lambda p, x: p.scatter(x), lambda x: oracle.scatter(INDEX, SIZE, x)),
    "scatter amax": (
        CELLS,
        lambda p, x: p.scatter(x, "amax"),
        lambda x: oracle.scatter(INDEX, SIZE, x, "amax"),
    ),
    "scatter_": (
        SIZE,
        lambda p, x: p.scatter_(x.clone(), p.gather(x, "sum")),
        lambda x: x + plain_round_trip(x),
    ),
    "coincidence sum": (
        SIZE,
        lambda p, x: p.coincidence(x, "sum"),
        lambda x: oracle.coincidence(INDEX, x, "sum"),
    ),
    "coincidence amax": (
        SIZE,
        lambda p, x: p.coincidence(x),
        lambda x: oracle.coincidence(INDEX, x),
    ),
    "cellwise": (
        SIZE,
        lambda p, x: p.cellwise(torch.addcmul, x, block=CELLS),
        lambda x: oracle.scatter(INDEX, SIZE, torch.addcmul(*oracle.gather(INDEX, x))),
    ),
    "softmax": (CELLS, lambda p, x: p.softmax(x, 2), lambda x: oracle.softmax(INDEX[2], x)),
    "entropy": (CELLS, lambda p, x: p.entropy(x, 2), lambda x: oracle.entropy(INDEX[2], SIZE, x)),
    "active": (SIZE, active, plain_active),
}


@pytest.fixture
def shares(monkeypatch):
    """Share out even the work that packs or skips entries, and list each call's task count."""
    counts, run = [], threads.run
    monkeypatch.setattr(threads, "GRAIN", 2**8)
    monkeypatch.setattr(threads, "run", lambda *given: (counts.append(len(given[1])), run(*given)))
    return counts


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_and_two_threads_match_plain_torch(use_threads, shares, dim, name):
    rows, ours, plain = OPERATIONS[name]
    inputs = [integers(1, rows, TICKS)]
    for count in (1, 2):
        use_threads(count)
        agree(partial(ours, projector(dim)), plain, inputs, "cpu", dim, rtol=1e-4, atol=2e-3)
        assert max(shares, default=1) == count


@pytest.mark.parametrize("count", [1, 2])
def test_threads_share_bool_coincidence(use_threads, shares, dim, count):
    hits = torch.rand(1, SIZE, TICKS, generator=torch.Generator().manual_seed(0)) < 0.15
    expected = [y > 0 for y in oracle.coincidence(INDEX, hits.float(), "sum")]
    use_threads(count)
    actual = projector(dim).coincidence(hits.movedim(-2, dim).contiguous())
    torch.testing.assert_close([y.movedim(dim, -2) for y in actual], expected)
    assert max(shares, default=1) == count


@pytest.mark.parametrize("count", [1, 2])
def test_threads_share_the_gradient_of_weights(use_threads, dim, count):
    use_threads(count)
    agree(
        lambda x, weights: projector(dim).gather(x, "sum", weights),
        lambda x, weights: oracle.gather(INDEX, x, "sum", weights),
        [integers(1, SIZE, TICKS), integers(3, CELLS)],
        "cpu",
        dim,
        rtol=1e-4,
        atol=2e-3,
    )


class CellNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.proj, self.layer = projector(), nn.Linear(3, 1)

    def score(self, *planes):
        return self.layer(torch.stack(planes, -1))[..., 0].tanh()

    def forward(self, frame, block):
        return self.proj.cellwise(self.score, frame, block=block)


def gradients_of_one_rank(rank, folder, network):
    """With the function run by torch, and fused."""
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    model, found = DistributedDataParallel(deepcopy(network)), []
    # DDP finds a parameter that was left out, or reported twice, only at the next step.
    for block in (128, None, 128):
        model.zero_grad()
        model(integers(SIZE, 40, seed=rank), block).square().mean().backward()
        found.append([p.grad.clone() for p in model.parameters()])
    distributed.destroy_process_group()
    return found


def spawned_rank(folder, network, index, found):
    torch.set_num_threads(1)
    blocks.FUSE_CELLS, blocks.FUSE_ELEMENTS = 2, {"cpu": 1}
    warnings.simplefilter("error", wl.NotFusedWarning)
    results = index.indices, found.gather(integers(SIZE, 40))
    torch.save([gradients_of_one_rank(1, folder, network), *results], folder / "spawned.pt")


def test_ddp_with_a_spawned_process_that_is_sent_its_indexes(tmp_path, monkeypatch, any_size):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    model, frames = CellNetwork(), torch.stack([integers(SIZE, 40, seed=rank) for rank in (0, 1)])
    out = oracle.scatter(INDEX, SIZE, model.score(*oracle.gather(INDEX, frames)))
    expected = [torch.autograd.grad(out.square().mean(), list(model.parameters()))] * 3
    index, found = wl.PersistentIndex([70_000, 1], 70_001), model.proj.active(frames[0] > 0)
    gathered = found.gather(frames[0])

    arguments = tmp_path, model, index, found
    other = multiprocessing.get_context("spawn").Process(target=spawned_rank, args=arguments)
    other.start()
    ours = gradients_of_one_rank(0, tmp_path, model)
    other.join()
    theirs, *results = torch.load(tmp_path / "spawned.pt")
    torch.testing.assert_close([ours, theirs], [expected] * 2, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(results, [index.indices, gathered])


@pytest.mark.parametrize("kind", [deepcopy, wl.portable], ids=["tuned", "portable"])
def test_sharing_with_a_process_does_not_move_the_memory_that_kernels_read(kind):
    index = kind(wl.PersistentIndex([70_000, 1], 70_001))
    address = index._plan.index.data_ptr()
    ForkingPickler.dumps(index._plan)
    assert index.share_memory()._plan.index.data_ptr() == address


@pytest.mark.parametrize("device", ["reference"], indirect=True)
def test_what_the_first_release_pickled_still_works(device):
    """Each object was saved with what it then gave, for a wrapped anode of 50 x 30 mm."""
    with gzip.open(Path(__file__).parent / "fixtures/saved-0.1.pt.gz") as file:
        old = torch.load(file, weights_only=False)
    cells, frame, found = old["cells"], old["frame"], old["active"]
    assert cells.fingerprint == old["fingerprint"]
    for proj in (
        old["projector"],
        old["portable"],
        wl.portable(old["projector"]),
        wl.Projector(cells),
    ):
        torch.testing.assert_close(proj.coincidence(frame), old["coincidence"])
        assert torch.equal(proj.active(frame > 0.4).cell, found.cell)
    assert old["index"].gather(torch.arange(70_001.0)).tolist() == [70_000, 1, 70_000]
    torch.testing.assert_close(found.gather(frame), old["gathered"])
    torch.testing.assert_close(found.points(1.6, 0.5 * torch.arange(4)), old["points"])
    outputs = {kind: network(old["input"]) for kind, network in old["networks"].items()}
    torch.testing.assert_close(outputs, old["outputs"])


def test_reprs_are_one_short_line():
    proj = projector()
    assert repr(proj) == f"Projector(planes=3, cells={CELLS}, size={SIZE}, dim=-2)"
    found = proj.active(torch.ones(SIZE, 2, dtype=torch.bool))
    assert repr(found) == f"ActiveCells({2 * CELLS} pairs of hits with shape ({SIZE}, 2))"


HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def every_number(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(2048, 32)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@HALVES
def test_every_half_precision_number_passes_unchanged(dtype):
    numbers, identity = every_number(dtype), wl.PersistentIndex(torch.arange(2048), 2048, -2)
    gathered, real = identity.gather(numbers), ~numbers.isnan()
    assert_same(gathered, numbers)
    assert torch.equal(gathered.view(torch.int16)[real], numbers.view(torch.int16)[real])
    assert_same(identity.scatter(numbers), numbers)


@HALVES
def test_rounding_to_half_precision_is_torchs(dtype):
    numbers, identity = every_number(dtype), wl.PersistentIndex(torch.arange(2048), 2048, -2)
    eps = torch.finfo(dtype).eps
    # Ties, their two sides, overflow, and the way down into the subnormal numbers.
    for scale in (1.5, 0.5, 1 + eps / 2, 1 + eps / 2 + 2**-23, 1 + eps / 2 - 2**-23, 1 / 3, 2**-11):
        weights = torch.full((2048,), scale)
        expected = (numbers.float() * weights[:, None]).to(dtype)
        assert_same(identity.gather(numbers, weights=weights), expected)


def test_a_large_half_precision_result():
    # At 64 MB it gets fresh pages, on which malloc starts 16 bytes past a cache line.
    index = wl.PersistentIndex(torch.zeros(2**20, dtype=torch.int64), 1, -2)
    assert index.gather(torch.ones(1, 32, dtype=torch.float16)).eq(1).all()


def test_from_the_file_that_build_writes(cli, tmp_path):
    assert cli("build", "toy", "-o", tmp_path / "toy.pt").returncode == 0
    cells = wl.build("toy")
    proj = wl.Projector.from_cells_chans(tmp_path / "toy.pt", len(cells.channel_ids))
    index, frame = torch.tensor(cells.cells_chans).long(), integers(proj.size, 40)
    assert torch.equal(proj.indices, index)
    assert torch.equal(proj.gather(frame, "sum"), frame[index].sum(0))
