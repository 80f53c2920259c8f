"""A small event whose right answers are known."""

import numpy as np

import wirelap as wl


def event(cells, ident, ticks=40):
    """Two random cells are lit at each tick."""
    random = np.random.default_rng(ident)
    data = np.zeros((len(cells.planes), ticks), np.float32)
    for cell in random.integers(len(cells), size=(2, ticks)):
        data[cells.cells_chans[:, cell], np.arange(ticks)] += random.integers(1, 9, ticks)
    dead = np.zeros(data.shape, bool)
    dead[3, 5:20] = True
    return wl.Frame(ident, data, cells.channel_ids, dead, -2000.0, 500.0, 8, ("gauss0",))
