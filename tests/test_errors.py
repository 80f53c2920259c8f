"""Arguments that a new user mixes up are named, whichever layer takes them."""

import pytest

import wirelap as wl
from wirelap.data.simulator import Simulator


@pytest.mark.parametrize(
    "call",
    [
        lambda cells: wl.plot_map("toy"),
        lambda cells: Simulator("toy"),
        lambda cells: Simulator(cells, {"ticks": 100}),
        lambda cells: wl.read_frames("frames.h5", cells),
    ],
)
def test_a_new_users_mixed_up_arguments_are_named(call):
    with pytest.raises(wl.InputError, match=r"not (str|CellMap)"):
        call(wl.build("toy"))
