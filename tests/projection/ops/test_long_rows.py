"""On a GPU, a coincidence cuts the rows of a skewed index into stretches, and merges those."""

import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward

walks = pytest.importorskip("wirelap.projection.backends.cuda.coincidence.plan")

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

STAIRS, SIZE = oracle.staircase_index(5)
# Row 0 has runs of every length, row 1 is empty, and so is the last.
INDEX = torch.stack([STAIRS[0] * (STAIRS[0] > 3), *STAIRS[1:]])


@pytest.fixture
def proj(device, monkeypatch):
    monkeypatch.setattr(walks, "SHORTEST", 2)
    proj = wl.Projector.from_cells_chans(INDEX, SIZE).to(device)
    assert len(proj._plan.derived(walks._device_runs)[0]) == 2
    return proj


@pytest.mark.parametrize("ticks", [3, 40])
@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("signed", [False, True])
def test_values_and_gradients_with_ties(proj, device, reduce, ticks, signed):
    frame = awkward(1, SIZE, ticks, specials=())
    agree(
        lambda x: proj.coincidence(x, reduce),
        lambda x: oracle.coincidence(INDEX, x, reduce),
        [frame if signed else frame.abs()],
        device,
    )


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("tracked", [False, True])
def test_nan_and_infinity(proj, device, reduce, tracked):
    frame = awkward(2, SIZE, 8).double()
    actual = proj.coincidence(frame.to(device).requires_grad_(tracked), reduce)
    expected = oracle.coincidence(INDEX, frame.detach(), reduce)
    torch.testing.assert_close(tuple(actual), expected, equal_nan=True, check_device=False)


def test_max_plus_and_bool(proj, device):
    frame = awkward(1, SIZE, 5, specials=())
    frame[..., 0] = -torch.inf
    agree(
        lambda x: proj.coincidence(x, combine="sum"),
        lambda x: oracle.max_plus(INDEX, x),
        [frame],
        device,
    )
    hits = torch.rand(SIZE, 70) < 0.2
    expected = oracle.coincidence(INDEX, hits.float(), "amax")[0] > 0
    assert torch.equal(proj.coincidence(hits.to(device)).mp2.cpu(), expected)


def test_stretches_are_bounded_and_a_detector_has_none(device):
    ends = torch.tensor([0, 0, 10**6, 10**6 + 5])
    runs, firsts = walks._stretched(ends)
    assert torch.equal(runs[firsts], ends)
    assert 0 < runs.diff().min() <= runs.diff().max() <= 1000
    plan = wl.Projector(wl.build("iceberg")).to(device)._plan
    assert len(plan.derived(walks._device_runs)[0]) == 1
