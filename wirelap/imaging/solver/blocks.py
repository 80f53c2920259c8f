"""Lists the (block, slice) pairs that may hold charge, for the coarse solution to choose from.

Most are seen by three planes. The others lie on a dead row, or on a track along the drift, which
signal processing loses on one induction plane or on both.
"""

import torch
from torch import Tensor

from wirelap.imaging.solver.balance import Balance
from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Pairs, Pixels, Window, add_up, chosen, pick
from wirelap.imaging.solver.slopes import Slopes
from wirelap.imaging.solver.voxels import Voxels

_HIT = 400.0  # electrons in a merged pixel
_BRIGHT = 7000.0  # the same, where a plane is missing
_START = 15.0  # electrons a mm², before the first step

_LOST_SLOPE = 0.15  # the spread of such tracks' slopes, in that plane
_LEAST_STEEPNESS = 0.07  # in the other two, of which flatter tracks would give far too many pairs
_LEAST_WEIGHT = 0.025

_STEEP = 0.7  # the steepness in W of a track that U and V may both have lost
_UNEXPLAINED = 0.4  # of a W pixel's charge
_REACH = 16  # merged slices, about 100 mm
_FADING = 0.97  # of a block's claim, for each slice that it is carried
_FAINT = 1000.0  # electrons in a pair, at which its claim is halved
_LONG = 24  # merged slices in the voxels that weigh those claims


def _lit(grids: Grids, window: Window, hits: Tensor) -> Pairs:
    active = grids.finder.active(hits[:-1])
    cell, slices = active.cell.int(), active.tick.int()
    charge = pick(grids.blocks.areas, cell).float() * _START
    return Pairs(cell, slices, charge, *window.places(grids.blocks, cell, slices))


def _seen(grids: Grids, window: Window) -> Pairs:
    """The pairs with three hits, or two hits and a dead row."""
    hit = window.charge > _HIT
    pairs = _lit(grids, window, hit | window.dead)
    u, v, w = (pick(hit, places) for places in pairs[3:])
    return pairs.subset(chosen(u & v | w & (u | v)))


def _lost(grids: Grids, window: Window, slopes: Slopes, plane: int) -> Pairs:
    """The pairs with hits on the other two planes, whose slopes make a track that `plane` loses.

    Two planes' slopes give that in the third, and it loses only tracks that stay on a few wires.
    """
    hits = (window.charge > _BRIGHT) & (slopes.steepness > _LEAST_STEEPNESS)
    pairs = _lit(grids, window, hits | (grids.blocks.planes == plane)[:, None])
    crossings = [pick(of_plane, pairs.cell).float() for of_plane in grids.crossings]
    miss, variance = torch.zeros_like(pairs.charge), (_LOST_SLOPE * crossings[plane]).square_()
    for other in (1 - plane, 2):
        miss += crossings[other] * pick(slopes.slope, pairs[3 + other])
        variance += crossings[other].square_() * pick(slopes.variance, pairs[3 + other])
    # Nearly a Gaussian. `exp` itself would round differently from one processor to the next.
    weight = (1 - miss.square_() / (8 * variance)).clamp_(min=0).square_().square_()
    steepness = (pick(slopes.steepness, pairs[3 + other]) for other in (1 - plane, 2))
    weight *= torch.minimum(*steepness).sqrt_().sqrt_()
    pairs.charge.mul_(weight)
    pairs = pairs.subset(chosen(weight > _LEAST_WEIGHT))
    return pairs._replace(**{"uv"[plane]: window.blank(pairs.slice)})


def candidates(grids: Grids, window: Window, slopes: Slopes) -> Pairs:
    """The pairs of a merged window. A pair may occur once for each way to see it."""
    return Pairs.joined([_seen(grids, window), *(_lost(grids, window, slopes, k) for k in (0, 1))])


def extended(grids: Grids, window: Window, slopes: Slopes, solved: Balance) -> Pairs:
    """The solved pairs, with places for pixels, and more where U and V have both lost a track.

    Scraps of such a track survive. A steep W pixel that is unexplained gets the block, of those on
    its row in the slices nearby, along which the solution has put most charge.
    """
    grid, known = grids.blocks, solved.pixels.places
    pairs = Pairs(*solved.pairs[:3], *(pick(known, numbers) for numbers in solved.pairs[3:]))
    pixels = Pixels(grid, ((window.charge > _HIT) | window.dead) & (grid.planes == 2)[:, None])
    w, voxels = pixels.find(pairs.w), Voxels(grid, pairs, _LONG)
    around = voxels.around(pairs.charge, 1.0)
    claim = pick(around, voxels.of_pairs) * pairs.charge / (pairs.charge + _FAINT)
    # The greatest claim on each pixel, with its block in the lower bits.
    best = w.new_zeros(pixels.size, dtype=torch.int64)
    best.scatter_reduce_(0, w.long(), claim.clamp_(max=2**30).long() << 32 | pairs.cell, "amax")
    claim, block = (best >> 32).float(), (best & (2**31 - 1)).int()
    for _ in range(_REACH):
        for side in pixels.along:
            offer = pick(claim, side) * _FADING
            block, claim = pick(block, side).where(offer > claim, block), claim.maximum(offer)

    measured = pick(window.charge, pixels.places)
    left = measured - add_up(pairs.charge, w, pixels.size)
    steep = pick(slopes.steepness, pixels.places) > _STEEP
    new = chosen((left > _UNEXPLAINED * measured) & (left > _BRIGHT) & steep & (claim > 0))
    blank = window.blank(pixels.slices)
    added = Pairs(block, pixels.slices, left.minimum(claim / 10), blank, blank, pixels.places)
    return Pairs.joined([pairs, added.subset(new)])
