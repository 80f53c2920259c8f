import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward
from wirelap.projection import pages
from wirelap.projection.backends import cpu
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.coincidence import plan as visits
from wirelap.projection.backends.cpu.coincidence import tasks
from wirelap.projection.coincidence import Coincidence
from wirelap.projection.plan import planned

INDEXES = {"staircase": oracle.staircase_index(), "random": (oracle.random_index(), 23)}


def lattice(wires):
    """Neighbouring rows cross the same wires. Planes start mid-bundle; the last row is empty."""
    u, v, step = torch.cartesian_prod(*map(torch.arange, (wires, wires, 3))).T
    index = torch.stack([u, wires + v, 2 * wires + (u + v) // 2 + step])
    return index, int(index.max()) + 2


@pytest.fixture(params=INDEXES)
def cells(request):
    return INDEXES[request.param]


def check(cells, device, dim, frame, reduce, exclusive=False, **options):
    proj = wl.Projector.from_cells_chans(*cells, dim).to(device)
    agree(
        lambda x: proj.coincidence(x, reduce, exclusive),
        lambda x: oracle.coincidence(cells[0], x, reduce, exclusive),
        [frame],
        device,
        dim,
        **options,
    )


@pytest.mark.parametrize(
    ("reduce", "draw", "name"),
    [
        ("amax", torch.rand, "staircase"),
        ("amax", torch.randn, "staircase"),
        ("amax", torch.randn, "random"),
        ("sum", torch.randn, "staircase"),
        ("mean", torch.randn, "random"),
    ],
)
def test_matches_gather_then_scatter(device, dim, reduce, draw, name):
    cells = INDEXES[name]
    check(cells, device, dim, draw(2, cells[1], 37), reduce, exclusive=dim == -1)


def test_mp3_is_the_reduction_of_triple_products(cells, device):
    frame = torch.randn(cells[1], 70)
    mp3 = wl.Projector.from_cells_chans(*cells).to(device).coincidence(frame.to(device)).mp3
    expected = oracle.scatter(*cells, oracle.gather(cells[0], frame, "prod"), "amax")
    torch.testing.assert_close(mp3.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "ticks", "kind"),
    [
        ("staircase", 70, "signed"),
        ("random", 3, "signed"),
        ("staircase", 3, "nonnegative"),
        ("random", 37, "nonnegative"),
        ("staircase", 37, "sparse"),
        ("random", 3, "sparse"),
    ],
)
def test_ties_go_to_the_lowest_cell(device, name, ticks, kind):
    cells = INDEXES[name]
    frame = awkward(1, cells[1], ticks, specials=())
    if kind != "signed":
        frame = frame.abs()
    if kind == "sparse":
        frame[:, torch.rand(cells[1]) < 0.7] = 0
        check(cells, device, -2, frame, "sum")
    check(cells, device, -2, frame, "amax")


@pytest.mark.parametrize("reduce", ["amax", "sum"])
@pytest.mark.parametrize("tracked", [False, True])
def test_nan_and_infinity(cells, device, reduce, tracked):
    frame = awkward(2, cells[1], 20)
    proj = wl.Projector.from_cells_chans(*cells).to(device)
    actual = proj.coincidence(frame.to(device).requires_grad_(tracked), reduce)
    expected = oracle.coincidence(cells[0], frame.detach(), reduce)
    torch.testing.assert_close(tuple(actual), expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize(("ticks", "exclusive"), [(1, True), (301, False)])
def test_bool(cells, device, dim, exclusive, ticks):
    proj = wl.Projector.from_cells_chans(*cells, dim).to(device)
    agree(
        lambda x: proj.coincidence(x, exclusive=exclusive),
        lambda x: [y > 0 for y in oracle.coincidence(cells[0], x.float(), "amax", exclusive)],
        [torch.rand(2, cells[1], ticks) < 0.2],
        device,
        dim,
        gradients=False,
    )


def test_more_rows_than_sixteen_bits_can_number(device):
    index, size = INDEXES["staircase"]
    frame = torch.randn(size, 4)
    if device == "cpu" and wl.projection.operators.backend_for(frame.device).__name__.endswith(
        "cuda"
    ):
        pytest.skip("too slow for the interpreter")
    proj = wl.Projector.from_cells_chans(index + 70000, 70000 + size).to(device)
    padded = torch.cat([torch.ones(70000, 4), frame]).to(device)
    actual = [y[70000:].cpu() for y in proj.coincidence(padded, "sum")]
    torch.testing.assert_close(actual, list(oracle.coincidence(index, frame, "sum")))


@pytest.fixture
def small_bundles(monkeypatch):
    """Plan a small index as if it were large."""
    monkeypatch.setattr(visits, "MANY", 0)
    monkeypatch.setattr(visits, "SAMPLE", 1000)
    torch.manual_seed(0)


def test_cpu_bundles_rows_only_where_they_share_wires(small_bundles):
    index, size = lattice(41)
    assert visits.quickest(planned(index, size)).width == visits.WIDTH
    assert visits.quickest(planned(torch.arange(300).view(3, 100), 300)).width == 1


@pytest.mark.parametrize("kind", ["nonnegative", "signed", "negative plane", "nonfinite"])
@pytest.mark.parametrize("occupancy", [1, 0.03])
@pytest.mark.parametrize("reduce", ["amax", "sum"])
def test_cpu_on_rows_of_many_visits(small_bundles, kind, occupancy, reduce):
    index, size = lattice(41)
    frame = awkward(1, size, 37) if kind == "nonfinite" else torch.randn(1, size, 37)
    if kind in ("nonnegative", "negative plane"):
        frame = frame.abs()
        frame[:, :41] *= 1 if kind == "nonnegative" else -1
    frame[:, torch.rand(size) > occupancy] = 0
    check((index, size), "cpu", -2, frame, reduce, gradients=kind != "nonfinite")


def test_cpu_skips_dark_rows_along_falling_wires(small_bundles):
    index, size = lattice(41)
    frame = torch.rand(1, size, 37) * (torch.rand(size, 1) < 0.2)
    for reduce in ("amax", "sum"):
        check((index.flip(1), size), "cpu", -2, frame, reduce)


@pytest.mark.parametrize("used", [["mp2"], ["mp3"], ["mp2", "mp3"]])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("count", [1, 5])
def test_cpu_gradient_of_amax_for_each_result(monkeypatch, used, create_graph, count):
    monkeypatch.setattr(threads, "threads_for", lambda _: count)
    torch.manual_seed(0)
    index, size = lattice(41)
    frame, weights = torch.randn(size, 37), torch.randn(2, size, 37)
    frame[-1] = weights[:, -1] = torch.nan  # The row has no cells, so nothing of it may spread.

    def gradient(function, x, weights):
        results = Coincidence(*function(x.requires_grad_()))
        outputs = [getattr(results, name) for name in used]
        return torch.autograd.grad(outputs, x, list(weights[: len(used)]), None, create_graph)[0]

    actual = gradient(wl.Projector.from_cells_chans(index, size).coincidence, frame, weights)
    clean = frame.detach().nan_to_num(), weights.nan_to_num()
    expected = gradient(lambda x: oracle.coincidence(index, x, "amax", False), *clean)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(size=st.integers(1, 14), cells=st.integers(1, 600), seed=st.integers(0, 99))
def test_cpu_on_repeated_cells_and_planes_that_share_rows(small_bundles, size, cells, seed):
    torch.manual_seed(seed)
    index, frame = torch.randint(size, (3, cells)), awkward(1, size, 37, specials=())
    for reduce in ("amax", "sum"):
        check((index, size), "cpu", -2, frame, reduce, gradients=False)


@pytest.mark.parametrize("seed", range(3))
def test_cpu_in_bundles_whose_planes_share_rows(small_bundles, seed):
    """A row is then kept by its own bundle, and two visits add to it at once."""
    torch.manual_seed(seed)
    index = (lattice(41)[0][torch.randperm(3)] + torch.randint(41, (3, 1))) % 45
    assert visits.quickest(planned(index, 45)).width == visits.WIDTH
    frame = torch.randint(4, (1, 45, 37)).float()
    check((index, 45), "cpu", -2, frame, "sum", gradients=False)
    check((index, 45), "cpu", -2, frame * torch.rand(frame.shape), "amax", gradients=False)


def max_plus_by_bundles(index, size, frame, *grads):
    """`mp2`, `mp3` and the frame's gradient, from the kernels that note their winners."""
    plan, runs = planned(index, size), torch.empty(frame.shape, dtype=torch.int32)
    assert plan.derived(visits.quickest).width == (1 if visits.MANY else visits.WIDTH)
    results = cpu.mp2_and_mp3(plan, frame, "amax", "sum", runs)
    plain = cpu.mp2_and_mp3(plan, frame, "amax", "sum")
    torch.testing.assert_close(results, plain, rtol=0, atol=0, equal_nan=True)
    return *results, cpu.coincidence_gradient(plan, frame, *grads, "sum", runs)


def max_plus_plainly(index, size, frame):
    u, v, w = oracle.gather(index, frame)
    mp2 = oracle.scatter(index, size, [v + w, u + w, u + v], "amax")
    return mp2, mp2 + frame * torch.isin(torch.arange(size), index)[:, None]


@pytest.mark.parametrize(("used", "count"), [([0], 1), ([1], 5), ([0, 1], 2)])
def test_cpu_max_plus_in_bundles(small_bundles, monkeypatch, used, count):
    monkeypatch.setattr(threads, "threads_for", lambda _: count)
    index, size = lattice(41)
    frame, weights = torch.randn(1, size, 37) - 3, torch.randn(2, 1, size, 37).relu()
    grads = [weights[i] if i in used else None for i in range(2)]
    expected = max_plus_plainly(index, size, frame.requires_grad_())
    gradient = torch.autograd.grad([expected[i] for i in used], frame, list(weights[used]))
    actual = max_plus_by_bundles(index, size, frame, *grads)
    torch.testing.assert_close(actual, (*expected, *gradient))


@pytest.mark.parametrize("specials", [(), (-torch.inf,) * 150, (torch.nan, torch.inf, -torch.inf)])
@pytest.mark.parametrize("many", [0, 2**20], ids=["bundles", "single runs"])
def test_cpu_max_plus_gives_a_tie_to_one_of_the_tied_cells(small_bundles, specials, many):
    visits.MANY = many  # which the fixture restores
    index, size = lattice(41)
    frame = awkward(1, size, 37, specials=specials)
    frame[:, 40:60] = 0  # A row of zeros is no reason to skip a sum.
    row, column = torch.randint(size - 1, (37,)), torch.arange(37)
    grad = torch.zeros_like(frame)
    grad[0, row, column] = 1
    mp2, _, gradient = max_plus_by_bundles(index, size, frame, grad, None)
    torch.testing.assert_close(mp2, max_plus_plainly(index, size, frame)[0], equal_nan=True)
    cells = {frozenset(cell) for cell in index.T.tolist()}
    for r, c in zip(row.tolist(), column.tolist(), strict=True):
        partners = gradient[0, :, c].nonzero().flatten().tolist()
        assert frozenset([r, *partners]) in cells
        torch.testing.assert_close(frame[0, partners, c].sum(), mp2[0, r, c], equal_nan=True)


def test_cpu_on_one_column(monkeypatch):
    monkeypatch.setattr(tasks, "MANY", 0)
    torch.manual_seed(0)
    frame = awkward(1, 200, 1, specials=())
    check((torch.randint(200, (3, 400)), 200), "cpu", -1, frame, "amax", gradients=False)


@pytest.mark.long
@pytest.mark.parametrize("ticks", [1, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["lattice", "shuffled", "past 16 bits"])
def test_cpu_on_large_indices(dtype, ticks, layout):
    torch.manual_seed(0)
    index, size = lattice(70)
    if layout == "shuffled":
        index = torch.randperm(size)[index]
    offset = 70001 * (layout == "past 16 bits")
    proj = wl.Projector.from_cells_chans(index + offset, size + offset)
    frame = torch.randn(size + offset, ticks, dtype=dtype)
    for reduce, x in [("sum", frame), ("amax", frame), ("amax", frame > 2)]:
        expected = oracle.coincidence(index, x[offset:].to(dtype), reduce)
        for tracked in {False, x.is_floating_point()}:
            actual = proj.coincidence(x.clone().requires_grad_(tracked), reduce)
            actual = tuple(y[offset:].to(dtype) for y in actual)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduce", ["amax", "sum", "mean"])
@pytest.mark.parametrize("tracked", [False, True])
def test_large_results_match_small_ones(monkeypatch, dim, reduce, tracked):
    monkeypatch.setattr(pages, "LARGE", 1)
    index, size = INDEXES["staircase"]
    check((index, size), "cpu", dim, torch.randn(2, size, 37), reduce, True, gradients=tracked)


def test_step_is_hard_forward_and_a_sigmoid_backward():
    x = torch.tensor([-1.0, 0.5, 0.6, torch.inf], requires_grad=True)
    y = wl.step(x, threshold=0.5, slope=3.0)
    assert y.tolist() == [0, 1, 1, 1]
    soft = torch.sigmoid(3 * (x.detach() - 0.5))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * soft * (1 - soft))


def test_the_frame_may_take_in_its_own_mp2(device):
    index, size = oracle.staircase_index(4)
    proj = wl.Projector.from_cells_chans(index, size).to(device)

    def ours(x):
        x = x * 1
        return x.add_(proj.coincidence(x).mp2)

    agree(ours, lambda x: x + oracle.coincidence(index, x)[0], [torch.randn(1, size, 7)], device)
