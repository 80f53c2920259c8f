"""Bad arguments are refused before any kernel runs, with a message that names the cause."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import wirelap as wl
from tests.projection import oracle

INDEX, SIZE, CELLS = oracle.random_index(size=23, cells=150), 23, 150
PROJ = wl.Projector.from_cells_chans(INDEX, SIZE)
FRAME, VALUES = torch.zeros(SIZE, 4), torch.zeros(CELLS, 4)


def refused(*phrases):
    return pytest.raises(wl.InputError, match=".*".join(map(re.escape, phrases)))


def first(u, *others):
    return u


TAKE_A_FRAME = {
    "gather": PROJ.gather,
    "coincidence": PROJ.coincidence,
    "cellwise": lambda x: PROJ.cellwise(first, x),
    "scatter_": lambda x: PROJ.scatter_(x, VALUES),
}
TAKE_VALUES = {
    "scatter": PROJ.scatter,
    "scatter of a list": lambda x: PROJ.scatter([VALUES, None, x]),
    "scatter_": lambda x: PROJ.scatter_(FRAME.clone(), x),
    "softmax": lambda x: PROJ.softmax(x, 0),
    "entropy": lambda x: PROJ.entropy(x, 0),
}
TAKE_OPTIONS = {
    "scatter": lambda **options: PROJ.scatter(VALUES, **options),
    "scatter_": lambda **options: PROJ.scatter_(FRAME.clone(), VALUES, **options),
    "cellwise": lambda **options: PROJ.cellwise(first, FRAME, **options),
}


def each(calls):
    return pytest.mark.parametrize("call", calls.values(), ids=calls)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
@pytest.mark.parametrize("row", [-1, 10, 2**16 + 3, 2**32 + 3])
def test_index_out_of_range(kind, row):
    with refused(f"index {row} (plane 1, cell 2)", "[0, 10)"):
        wl.PersistentIndex(kind([[0, 1, 2], [3, 4, row]]), 10)


@pytest.mark.parametrize(
    ("indices", "size", "phrase"),
    [
        (torch.zeros(3), 5, "integers, not torch.float32"),
        (torch.ones(3, dtype=torch.bool), 5, "integers, not torch.bool"),
        (np.zeros(3), 5, "integers, not float64"),
        (INDEX[None], SIZE, "(N,) or (K, N)"),
        (INDEX[:0], SIZE, "K > 0"),
        ([0], -1, "size must be from 0"),
        ([0], 2**31, "size must be from 0"),
        (torch.zeros(1, dtype=torch.int8).expand(2**31), 1, "2,147,483,648 entries"),
    ],
)
def test_bad_index(indices, size, phrase):
    with refused(phrase):
        wl.PersistentIndex(indices, size)


def test_a_projector_needs_a_map_or_three_planes():
    with refused("must be a CellMap", "from_cells_chans"):
        wl.Projector(INDEX)
    with refused("(3, N), not (150, 3)"):
        wl.Projector.from_cells_chans(INDEX.T, SIZE)


def check_tensor_is_checked(call, good):
    rows = len(good)
    for shape in [(rows + 1, 4), (4, rows), (rows,)]:
        with refused(str(shape)):
            call(torch.zeros(shape))
    for dtype in (torch.int64, torch.complex64):
        with refused(f"dtype {dtype}", "float32"):
            call(good.to(dtype))
    with refused("is on meta", "index is on cpu", ".to(device)"):
        call(good.to("meta"))
    with refused("real numbers or bools, not <U"):
        call(good.numpy().astype(str))
    with refused("must be a torch.Tensor, not str"):
        call("frame.npy")


@each(TAKE_A_FRAME)
def test_bad_frame(call):
    check_tensor_is_checked(call, FRAME)


@each(TAKE_VALUES)
def test_bad_values(call):
    check_tensor_is_checked(call, VALUES)


def test_a_wrong_channel_count_gives_both_counts():
    with refused("24 along dim=-2", "23 channels"):
        PROJ.gather(torch.zeros(24, 4))


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ([VALUES, VALUES], "2 items"),
        ([None] * 3, "at least one tensor"),
        ([VALUES, VALUES.double(), None], "dtype torch.float64"),
    ],
)
def test_bad_list_of_values(values, phrase):
    with refused(phrase):
        PROJ.scatter(values)


@each(TAKE_OPTIONS)
@pytest.mark.parametrize(
    ("name", "value", "phrase"),
    [
        ("reduce", "max", "'amax', 'amin', not 'max'"),
        ("weights", torch.ones(CELLS + 1), "(151,), not (150,) or (3, 150)"),
        ("weights", torch.ones(CELLS, 3), "(150, 3), not"),
        ("weights", torch.ones(CELLS).long(), "dtype torch.int64"),
        ("weights", torch.ones(CELLS, device="meta"), "on meta"),
        ("mask", torch.ones(CELLS), "must be bool"),
        ("mask", torch.ones(CELLS + 1).bool(), "151"),
        ("mask", torch.ones(CELLS, 5).bool(), "(150, 5)"),
        ("mask", torch.ones(2, CELLS, 4).bool(), "(2, 150, 4)"),
        ("mask", torch.ones(CELLS, device="meta").bool(), "on meta"),
    ],
)
def test_bad_option(call, name, value, phrase):
    with refused(name, phrase):
        call(**{name: value})


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: PROJ.gather(FRAME, "max"), "combine must be one of"),
        (lambda: PROJ.gather(FRAME, weights=torch.ones(3)), "weights has shape (3,)"),
        (lambda: PROJ.scatter_(FRAME.clone(), VALUES, "mean"), "not 'mean'"),
        (lambda: PROJ.coincidence(FRAME, "amin"), "not 'amin'"),
        (lambda: PROJ.coincidence(FRAME > 0, "sum"), "for a bool frame"),
        (lambda: PROJ.coincidence(FRAME, combine="amax"), "'prod', 'sum', not 'amax'"),
        (lambda: PROJ.coincidence(FRAME, "sum", combine="sum"), 'combine="sum" needs'),
        (lambda: PROJ.coincidence(FRAME > 0, combine="sum"), 'combine="sum" needs'),
        (lambda: PROJ.coincidence(FRAME, "amax", True, "sum"), 'combine="sum" needs'),
        (lambda: PROJ.softmax(VALUES, 3), "plane must be one of 0, 1, 2"),
        (lambda: PROJ.entropy(VALUES, "U"), "not 'U'"),
        (lambda: PROJ.cellwise(first, FRAME, cell_features=FRAME), "cell_features has shape"),
        (lambda: PROJ.cellwise(first, FRAME, block=0), "at least 1, not 0"),
        (lambda: PROJ.cellwise(lambda *_: None, FRAME), "the result of fn must be a torch.Tensor"),
        (lambda: PROJ.active(FRAME), "must be bool"),
        (lambda: PROJ.active(VALUES > 0), "23 channels"),
        (lambda: PROJ.active(FRAME[None, None] > 0), "at most one batch axis"),
        (lambda: PROJ.active(FRAME > 0).gather(FRAME[:, :3]), "the hits had (23, 4)"),
        (lambda: PROJ.active(FRAME > 0).points(1.6, range(4)), "made from a CellMap"),
        (lambda: wl.step(INDEX), "floating-point"),
    ],
)
def test_bad_argument_of_one_operation(call, phrase):
    with refused(phrase):
        call()


def test_a_refused_scatter_leaves_out_alone():
    out = torch.ones(SIZE, 5)
    with refused("out has shape (23, 5)", "(23, 4)"):
        PROJ.scatter_(out, VALUES + 1)
    assert out.eq(1).all()


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        wl.Projector.from_cells_chans(tmp_path / "absent.pt")


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_truncated_file(tmp_path, kept):
    path = tmp_path / "cut.pt"
    torch.save({"cells_chans_f0": INDEX}, path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with refused("cut.pt: damaged"):
        wl.Projector.from_cells_chans(path)


@pytest.mark.parametrize(
    ("stored", "phrase"),
    [
        (Path("an object that only pickle can load"), "plain tensors"),
        ({"weight": INDEX}, "no cells_chans_f0"),
        ({"cells_chans_f0": INDEX.T}, "(3, N) tensor, not (150, 3)"),
        ({"cells_chans_f0": [1, 2, 3]}, "not list"),
        ({"cells_chans_f0": INDEX.float()}, "integers"),
        ({"cells_chans_f0": INDEX + 2560}, "out of range"),
    ],
)
def test_file_with_other_contents(tmp_path, stored, phrase):
    torch.save(stored, tmp_path / "other.pt")
    with refused("other.pt: ", phrase):
        wl.Projector.from_cells_chans(tmp_path / "other.pt")
