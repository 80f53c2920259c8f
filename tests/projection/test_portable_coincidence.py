"""The coincidence of `wl.portable`, against every cell's product written out."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import wirelap as wl
from tests.projection import oracle
from wirelap.projection.ops import portable_coincidence

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
INDEX, SIZE = oracle.staircase_index(3)
SIZE += 2  # rows with no cells


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that even these few cells have several pieces a row, and several blocks."""
    monkeypatch.setattr(portable_coincidence, "PIECE", 2)


class Model(nn.Module):
    def __init__(self, *options, index=INDEX, size=SIZE):
        super().__init__()
        self.proj, self.options = wl.Projector.from_cells_chans(index, size), options

    def forward(self, x):
        return torch.stack(self.proj.coincidence(x, *self.options))


def frames(kind, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(*shape, dtype=torch.float64, generator=generator)
    x = x if "signed" in kind else x.relu()
    if "NaN" in kind:
        x[torch.rand(*shape, generator=generator) < 0.02] = torch.nan
        x[..., -1, :] = torch.nan
    if "infinity" in kind:
        x = x.round()  # for zeros
        x[x.abs() >= 2] *= torch.inf
    return x


def assert_exact(found, index, x, *options):
    wanted = torch.stack(oracle.coincidence(index, x, *options))
    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-12, atol=1e-12)


KINDS = ["positive", "signed", "positive with NaN", "signed with NaN"]
KINDS += ["positive with infinity", "signed with infinity"]


@pytest.mark.parametrize("reduce", ["amax", "sum", "mean"])
@given(st.integers(0, 99), st.sampled_from(KINDS), st.booleans(), st.booleans())
def test_any_index_and_frame(reduce, seed, kind, exclusive, scrambled):
    index, size = oracle.staircase_index(1 + seed % 4)
    if scrambled:
        index = torch.randint(size, (3, seed), generator=torch.Generator().manual_seed(seed))
    x = frames(kind, 2, size + 1, seed % 5, seed=seed)
    model = wl.portable(Model(reduce, exclusive, index=index, size=size + 1))
    assert_exact(model(x), index, x, reduce, exclusive)


@pytest.mark.parametrize("kind", KINDS)
def test_greatest_sums(kind):
    x = frames(kind, 2, SIZE, 30)
    u, v, w = oracle.gather(INDEX, x)
    mp2 = oracle.scatter(INDEX, SIZE, [v + w, u + w, u + v], "amax")
    mp3 = torch.where(torch.isin(torch.arange(SIZE), INDEX)[:, None], x + mp2, 0)
    pieces = wl.portable(Model()).proj._pieces
    found = portable_coincidence.coincidence(pieces, x, "amax", False, "sum")
    torch.testing.assert_close(found, (mp2, mp3), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("exclusive", [False, True])
def test_hits(exclusive):
    hits = frames("signed", 2, SIZE, 7) > 0.5
    wanted = torch.stack(oracle.coincidence(INDEX, hits.double(), "amax", exclusive)) > 0
    assert torch.equal(wl.portable(Model("amax", exclusive))(hits), wanted)


@pytest.mark.parametrize("reduce", ["amax", "sum"])
def test_infinity_times_zero_is_nan(reduce):
    index = torch.tensor([[0, 0, 0], [1, 1, 1], [2, 3, 4]])
    runs = [[-1, 0, 2], [0, 1, 2], [-1, 1, 2], [1, 2, 3]]
    x = torch.tensor([[1, torch.inf, *run] for run in runs]).T
    assert_exact(wl.portable(Model(reduce, index=index, size=5))(x), index, x, reduce)


def test_a_zero_product_has_its_gradient():
    x = torch.tensor([[1.0], [0.0], [3.0]], requires_grad=True)
    model = wl.portable(Model(index=torch.tensor([[0], [1], [2]]), size=3))
    assert torch.autograd.grad(model(x)[0, 0, 0], x)[0].flatten().tolist() == [0, 3, 0]


def saved(model, form):
    example, file = frames("positive", 2, SIZE, 4), io.BytesIO()
    if form == "ts":
        torch.jit._serialization.save(torch.jit._trace.trace(model, example), file)
        return torch.jit._serialization.load(io.BytesIO(file.getvalue()))
    ticks = ({2: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=ticks), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    ("reduce", "form"),
    [
        ("amax", "ts"),
        ("mean", "ts"),
        ("amax", "pt2"),
        pytest.param("mean", "pt2", marks=pytest.mark.long),
    ],
)
def test_a_file_takes_frames_unlike_its_example(reduce, form):
    model = saved(wl.portable(Model(reduce)), form)
    for kind, ticks in zip(KINDS, (2, 513, 3, 9, 20, 20), strict=True):
        x = frames(kind, 2, SIZE, ticks)
        assert_exact(model(x), INDEX, x, reduce)


@pytest.mark.parametrize("form", ["ts", pytest.param("pt2", marks=pytest.mark.long)])
@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_a_file_has_gradients(reduce, form):
    model, x = (
        saved(wl.portable(Model(reduce)), form),
        frames("signed", 2, SIZE, 3).requires_grad_(),
    )
    ours, wanted = model(x), torch.stack(oracle.coincidence(INDEX, x, reduce))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, wanted)))


@pytest.mark.parametrize("reduce", ["amax", "sum"])
def test_torchscript_follows_the_device_of_its_input(reduce):
    result = saved(wl.portable(Model(reduce)), "ts")(frames("signed", 2, SIZE, 5).to("meta"))
    assert result.is_meta and result.shape == (2, 2, SIZE, 5)
