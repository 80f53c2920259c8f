"""`coincidence(combine="sum")`, against every cell's sums written out."""

from functools import partial

import pytest
import torch

import wirelap as wl
from tests.projection import oracle
from tests.projection.compare import agree, awkward
from wirelap.projection.backends import backend_for, cpu

STAIRS, SIZE = oracle.staircase_index(4)
INDEXES = {"staircase": STAIRS, "random": oracle.random_index(SIZE, 40), "empty": STAIRS[:, :0]}


def check(index, frame, device, dim=-2, ties=False):
    proj = wl.Projector.from_cells_chans(index, SIZE, dim).to(device)
    ours, plain = partial(proj.coincidence, combine="sum"), partial(oracle.max_plus, index)
    # The CPU's kernels may pick any tied cell; `test_coincidence.py` checks that they pick one.
    for gradients in {False, not (ties and backend_for(torch.device(device)) is cpu)}:
        agree(ours, plain, [frame], device, dim, gradients)


@pytest.mark.parametrize(("name", "ticks"), [("staircase", 37), ("random", 1), ("empty", 2)])
def test_signed_frames(device, dim, name, ticks):
    check(INDEXES[name], torch.randn(2, SIZE, ticks) - 1, device, dim)


@pytest.mark.parametrize("specials", [(), (-torch.inf,) * 30, (torch.nan, torch.inf, -torch.inf)])
def test_ties_infinities_and_nan(device, specials):
    frame = awkward(1, SIZE, 33, specials=specials)
    frame[:, -1] = torch.nan  # in a row with no cells
    check(STAIRS, frame, device, ties=True)


def test_a_portable_copy_and_a_coarse_map():
    coarse = wl.build("toy").coarsen(8)
    proj, index = wl.Projector(coarse), torch.tensor(coarse.cells_chans).long()
    frame = torch.randn(1, proj.size, 33, generator=torch.Generator().manual_seed(0))
    for each in (proj, wl.portable(proj)):
        agree(
            partial(each.coincidence, combine="sum"),
            partial(oracle.max_plus, index),
            [frame],
            "cpu",
        )
