"""NumPy arrays stand for tensors, whatever their memory is like."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import wirelap as wl
from tests.projection import oracle

pytestmark = pytest.mark.filterwarnings("error")

INDEX, SIZE = oracle.staircase_index(4)
CELLS = INDEX.shape[1]
RANDOM = np.random.default_rng(0)
FRAME, VALUES = (RANDOM.random((rows, 33), np.float32) for rows in (SIZE, CELLS))
WEIGHTS, MASK = RANDOM.random(CELLS), RANDOM.random(CELLS) < 0.7


def through_active(proj, hits, frame):
    found = proj.active(hits)
    values = found.gather(frame)[0]
    return values, found.scatter(values.cpu().numpy() if isinstance(frame, np.ndarray) else values)


CALLS = {
    "gather": (lambda p, x, w: p.gather(x, "sum", w), FRAME, WEIGHTS),
    "scatter": (lambda p, *rest: p.scatter(rest[0], "sum", *rest[1:]), VALUES, WEIGHTS, MASK),
    "planes": (lambda p, planes: p.scatter(planes), [VALUES, None, VALUES]),
    "scatter_": (lambda p, y: p.scatter_(torch.ones(SIZE, 33, device=p.device), y), VALUES),
    "coincidence": (lambda p, x, hits: (p.coincidence(x), p.coincidence(hits)), FRAME, FRAME > 0.5),
    "cellwise": (
        lambda p, x, *rest: p.cellwise(lambda u, v, w, a: u * v + w * a, x, "sum", *rest),
        *(FRAME, VALUES, WEIGHTS, MASK),
    ),
    "softmax": (lambda p, y, mask: (p.softmax(y, 1, mask), p.entropy(y, 1, mask)), VALUES, MASK),
    "active": (through_active, FRAME > 0.5, FRAME),
    "step": (lambda p, x, threshold: wl.step(x, threshold).cpu(), FRAME, FRAME[::-1].copy()),
}
KINDS = {
    "ordinary": lambda x: x,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


# The conversion comes before any backend, so one that needs no compiling will do.
@pytest.mark.parametrize(
    "device", ["reference", *["cuda"] * torch.cuda.is_available()], indirect=True
)
@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_what_tensors_do(device, name):
    (call, *arrays), proj = CALLS[name], wl.Projector.from_cells_chans(INDEX, SIZE).to(device)
    given = tree_map_only(np.ndarray, lambda x: torch.tensor(x, device=device), arrays)
    expected = tree_leaves(call(proj, *given))
    for kind in KINDS.values():
        actual = tree_leaves(call(proj, *tree_map_only(np.ndarray, kind, arrays)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_array_that_changes_before_backward_leaves_the_gradient_alone():
    frame, weights = FRAME.copy(), torch.ones(CELLS, requires_grad=True)
    out = wl.PersistentIndex(INDEX[0], SIZE, -2).gather(frame, weights=weights)
    frame[:] = 0
    out.sum().backward()
    np.testing.assert_allclose(weights.grad, FRAME[INDEX[0]].sum(1), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_inside_a_compiled_function():
    proj, frame = wl.Projector.from_cells_chans(INDEX, SIZE), torch.tensor(FRAME)
    compiled = torch.compile(
        lambda x: proj.gather(x, "sum", WEIGHTS), backend="eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(frame), proj.gather(frame, "sum", WEIGHTS))


def test_an_array_as_out_is_written_in_place_or_refused():
    proj, out = wl.Projector.from_cells_chans(INDEX, SIZE), np.ones((SIZE, 40), np.float32)
    proj.scatter_(out[:, :33], VALUES)
    np.testing.assert_allclose(out[:, :33], 1 + proj.scatter(VALUES), rtol=1e-6)
    for kind in list(KINDS.values())[1:]:
        with pytest.raises(wl.InputError, match="out is an array that is read-only"):
            proj.scatter_(kind(FRAME), VALUES)
