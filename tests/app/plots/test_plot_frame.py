from dataclasses import replace

import numpy as np
import pytest

import wirelap as wl
from wirelap.app.plots.frames import plot_frame


def test_each_tag_and_plane_has_a_panel_that_keeps_single_pixels():
    cells = wl.build("toy")
    data, dead = np.zeros((2, 252, 3000), np.float32), np.zeros((252, 3000), bool)
    data[0, -1, 1234], data[1, 0, 7], dead[5] = 9, -4, True
    frame = wl.Frame(3, data, cells.channel_ids, dead, first_tick=100, tags=("a", r"$\bad{$"))
    figure = plot_frame(frame, cells)
    pictures = [axes.images[0] for axes in figure.axes if axes.images]
    values = [(p.get_array().min(), p.get_array().max()) for p in pictures]
    assert values == [(0, 0), (0, 0), (0, 9), (-4, 0), (0, 0), (0, 0)]
    assert pictures[0].get_array().mask[:, 5].all() and pictures[0].get_extent()[2] == 99.5
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert sum(bool(axes.images) for axes in plot_frame(frame).axes) == 2
    for bad in (data, replace(frame, data=data[..., :0], dead=dead[:, :0])):
        with pytest.raises(wl.InputError):
            plot_frame(bad)
