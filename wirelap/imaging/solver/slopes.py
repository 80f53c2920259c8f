"""Merges a window's pixels into those of the blocks, and finds which way a track crosses each.

The direction is the main axis of the structure tensor: the products of the charge's gradients,
summed over the merged pixel. `blocks.py` uses it to place the tracks that U or V has lost.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Pixels, Window, add_up, chosen, pick
from wirelap.projection.backends.solving import solving_for

_LEAST_ERROR = 0.05  # radians, of a direction
_CROSSED = 0.2  # radians² more, where two tracks cross or a pixel has no direction
_SMOOTH = 0.19  # the weight of each neighbour of a gradient, at right angles to it


class Slopes(NamedTuple):
    """Each is (merged rows + 1, merged slices)."""

    slope: Tensor  # mm against the pitch, for each mm of drift
    variance: Tensor  # of the slope
    steepness: Tensor  # cos² of the angle to the drift: 1 for a track that stays on one wire


def merge(grids: Grids, window: Window, slices: int, mm: float) -> tuple[Window, Slopes]:
    """Merge rows, and that many slices of `mm` each."""
    mix, lit = solving_for(window.charge.device).mix, window.charge > 0
    shape = len(grids.blocks.planes), lit.shape[1] // slices
    # With the rows beside them, where the gradient of a track on one wire lies.
    before, after = (lit.index_select(0, rows) for rows in grids.cells.beside)
    pixels = Pixels(grids.cells, before.bitwise_or_(after).bitwise_or_(lit))
    parents = pick(grids.parents, pixels.rows) * shape[1] + pixels.slices // slices

    def merged(values: Tensor) -> Tensor:
        return add_up(values, parents, shape[0] * shape[1]).view(shape)

    # W is blurred to the width of U and V. The root keeps a bright track from hiding a faint one.
    charge = pick(window.charge, pixels.places)
    level = mix(charge, *pixels.across, 0.5, 0.25).where(pixels.planes == 2, charge).sqrt_()
    before, after = (pick(level, side) for side in pixels.across)
    across = mix(after - before, *pixels.along, 1 - 2 * _SMOOTH, _SMOOTH)
    across /= pick(grids.pitches, pixels.rows)
    before, after = (pick(level, side) * (side != pixels.own) for side in pixels.along)
    along = mix(after - before, *pixels.across, 1 - 2 * _SMOOTH, _SMOOTH) / mm

    xx, tt, xt = merged(across * across) + 1e-9, merged(along * along), merged(across * along)
    trace, split = xx + tt, ((xx - tt).square_() + 4 * xt * xt).sqrt_()
    run = xx - tt + split + 1e-12
    steepness = run / (2 * split + 1e-12)
    variance = _LEAST_ERROR**2 + _CROSSED * (trace - split) / (trace + split)

    dead = torch.zeros(shape, dtype=torch.bool, device=lit.device)
    rows = chosen(window.dead.view(torch.uint8).amax(1) > 0)
    row, column = window.dead[rows].nonzero().unbind(1)
    dead[grids.parents[rows][row], column // slices] = True
    slopes = Slopes(2 * xt / run, variance / steepness.square(), steepness)
    return Window(merged(charge), dead, dead), slopes
