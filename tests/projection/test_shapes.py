"""Any tick count, axis, stride and floating type."""

import os
import subprocess
import sys
from math import prod

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree
from wirelap.projection.backends import backend_for

INDEX, SIZE = oracle.staircase_index(4)
CELLS = INDEX.shape[1]


def everything(proj, frame, values):
    return (
        proj.gather(frame, "sum"),
        proj.scatter(values),
        proj.scatter(values, "amax"),
        *proj.coincidence(frame, "sum"),
        *proj.coincidence(frame),
    )


def plainly(frame, values):
    return (
        oracle.gather(INDEX, frame, "sum"),
        oracle.scatter(INDEX, SIZE, values),
        oracle.scatter(INDEX, SIZE, values, "amax"),
        *oracle.coincidence(INDEX, frame, "sum"),
        *oracle.coincidence(INDEX, frame),
    )


@pytest.mark.parametrize("ticks", [0, 1, 2, 7, 33, 132])
def test_tick_counts(device, dim, ticks):
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, dim).to(device)
    inputs = [torch.randn(1, SIZE, ticks), torch.randn(1, CELLS, ticks)]
    agree(lambda *x: everything(proj, *x), plainly, inputs, device, dim)


def test_float64(device, dim):
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, dim).to(device)
    inputs = [torch.randn(2, n, 21, dtype=torch.float64) for n in (SIZE, CELLS)]
    agree(lambda *x: everything(proj, *x), plainly, inputs, device, dim, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(device, dim, dtype):
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, dim).to(device)
    agree(
        lambda *x: everything(proj, *x),
        lambda *x: [y.to(dtype) for y in plainly(*(t.float() for t in x))],
        [torch.randn(1, n, 24).to(dtype) for n in (SIZE, CELLS)],
        device,
        dim,
        rtol=2 * torch.finfo(dtype).eps,
        atol=16 * torch.finfo(dtype).eps,
    )


def test_autocast_returns_sums_in_float32(device):
    proj = wl.Projector.from_cells_chans(INDEX, SIZE).to(device)
    values = torch.full((CELLS, 2), 60000.0, dtype=torch.float16, device=device)
    with torch.autocast(device, torch.float16):
        total, top = proj.scatter(values), proj.scatter(values, "amax")
    assert (total.dtype, top.dtype) == (torch.float32, torch.float16)
    assert total.sum() == 60000.0 * 2 * 3 * CELLS


def test_no_cells(device):
    proj = wl.Projector.from_cells_chans(INDEX[:, :0], SIZE).to(device)
    frame = torch.randn(SIZE, 3, device=device, requires_grad=True)
    values = torch.randn(0, 3, device=device, requires_grad=True)
    gathered, *frames = everything(proj, frame, values)
    assert gathered.shape == (0, 3)
    assert all(torch.equal(y, torch.zeros_like(frame)) for y in frames)
    assert not torch.autograd.grad(sum(y.sum() for y in frames), frame)[0].any()


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_axis_and_strides(device, data):
    # Larger batches would only give Triton's interpreter many more programs of the same kind.
    sizes = st.lists(st.sampled_from([1, 2, 3, 9]), max_size=2)
    interpreted = backend_for(torch.device("cpu")).__name__.endswith("cuda")
    free = data.draw(sizes.filter(lambda free: not interpreted or prod(free) <= 9))
    free += [data.draw(st.sampled_from([1, 5, 18]))]
    axis = data.draw(st.integers(0, len(free)))

    def strided(length):
        shape = [*free[:axis], length, *free[axis:]]
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
        base = torch.randn([shape[i] * steps[i] + 1 for i in order], device=device)
        base = base.permute([order.index(i) for i in range(len(shape))])
        return base[tuple(slice(1, None, s) if s else slice(1) for s in steps)].expand(shape)

    frame, values = strided(SIZE), strided(CELLS)
    proj = wl.Projector.from_cells_chans(INDEX, SIZE, axis).to(device)
    actual = [y.movedim(axis, -2).cpu() for y in everything(proj, frame, values)]
    expected = plainly(frame.movedim(axis, -2).cpu(), values.movedim(axis, -2).cpu())
    torch.testing.assert_close(actual, list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_ticks_first_with_an_index_of_no_order(device, monkeypatch):
    monkeypatch.setattr("wirelap.projection.backends.cuda.cells.scatter.TRANSPOSED", 1)
    rows = oracle.random_index(60, 1001, 2)
    index = wl.PersistentIndex(rows, 60).to(device)
    frame, values, keep = torch.randn(1, 60, 17), torch.randn(1, 1001, 17), torch.rand(1001) < 0.5
    agree(
        lambda x, y, mask: (index.gather(x, "sum"), index.scatter(y, "amax", mask=mask)),
        lambda x, y, mask: (
            oracle.gather(rows, x, "sum"),
            oracle.scatter(rows, 60, y, "amax", None, mask),
        ),
        [frame, values, keep],
        device,
        dim=-1,
    )


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("cells", "dtype"), [(2047, torch.float32), (2050, torch.float16)])
def test_ticks_first_rows_that_start_anywhere_in_a_sector(device, cells, dtype, monkeypatch):
    monkeypatch.setattr("wirelap.projection.backends.cuda.cells.to_cells.ALONG", 2)
    monkeypatch.setattr("wirelap.projection.backends.cuda.tuning.GATHER", {"narrow": (256, 4, 4)})
    rows, frame = torch.arange(cells) // 3, torch.randn(35, cells).to(device, dtype)
    assert torch.equal(wl.PersistentIndex(rows, cells).to(device).gather(frame), frame[:, rows])


def test_tensors_beyond_the_cache_take_other_tiles(dim):
    index = INDEX.repeat(1, 2**13 // CELLS + 1)
    proj = wl.Projector.from_cells_chans(index, SIZE, dim)
    agree(
        lambda x: proj.gather(x, "sum"),
        lambda x: oracle.gather(index, x, "sum"),
        [torch.randn(1, SIZE, 128)],
        "cpu",
        dim,
        rtol=1e-4,
        atol=2e-3,
    )


@pytest.mark.long
def test_processor_that_cannot_convert_float16(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "half_types and cpu"]
    assert subprocess.run(command, env=os.environ | generic).returncode == 0
