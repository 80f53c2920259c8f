"""The electrons that arrive in each cell and tick, for `Simulator.truth`.

A deposit arrives as a Gaussian cloud. Its share of each W strip is put on a few lines along that
strip, and each line is cut exactly where it passes from one U or V strip to the next.
"""

from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training_simulation import SimulationConfig
from wirelap.data.simulator.deposits import Deposits, Floats
from wirelap.data.simulator.drift import REACH, Arrivals, share_below, shares
from wirelap.geometry import CellMap, Face

Ints = NDArray[np.int64]

_LINES = 8  # in each strip
_BLOCK = 2**19  # pieces of lines at a time
_CHANCES = (np.arange(4096) + 0.5) / 4096
_QUANTILES = np.array([NormalDist().inv_cdf(chance) for chance in _CHANCES])


class Truth(NamedTuple):
    """The n pairs that hold charge, sorted by tick and cell."""

    cell: Ints
    tick: Ints  # after rebinning
    electrons: NDArray[np.float32]
    track: Ints  # the one that gave most of them


def _pieces(face: Face, deposits: Deposits) -> tuple[Ints, list[Ints], Floats]:
    """Each piece's deposit, its U, V and W wire, and its share of the deposit's charge."""
    w, flat = face.planes[2], deposits.points[:, face.axes]
    sigmas, centres = np.maximum(deposits.sigmas[:, 1], 1e-6), flat @ w.direction
    strips, parts = shares(w.edges, centres, sigmas)
    deposit, nth = np.nonzero(parts)
    strip, part, sigma = strips[deposit, nth], parts[deposit, nth], sigmas[deposit, None]
    below = share_below((w.edges[strip] - centres[deposit]) / sigmas[deposit])
    chances = below[:, None] + part[:, None] * (np.arange(_LINES) + 0.5) / _LINES
    offsets = np.interp(chances, _CHANCES, _QUANTILES) * sigma
    middles = (flat[deposit, None] + offsets[..., None] * w.direction).reshape(-1, 2)
    deposit, strip, part = deposit.repeat(_LINES), strip.repeat(_LINES), part.repeat(_LINES)
    sigma = sigmas[deposit, None]

    cuts = [np.tile([-5.0, 5.0], (len(middles), 1))]  # in sigmas along each line
    for plane in face.planes[:2]:
        pitch, rate = middles @ plane.direction, sigma * (w.along @ plane.direction)
        reach = REACH * abs(rate[:, 0])
        first, stop = (plane.edges.searchsorted(pitch + sign * reach) for sign in (-1, 1))
        edges = first[:, None] + np.arange((stop - first).max(initial=0))
        cuts.append(((plane.edges.take(edges, mode="clip") - pitch[:, None]) / rate).clip(-5, 5))
    ends = np.sort(np.hstack(cuts), axis=1)
    weights = np.diff(share_below(ends))
    line, nth = np.nonzero(weights)
    along = (ends[line, nth].clip(-REACH) + ends[line, nth + 1].clip(max=REACH)) / 2
    points = middles[line] + along[:, None] * sigma[line] * w.along
    wires = [plane.wires_at(points) for plane in face.planes[:2]]
    wires.append(w.wire_in(strip[line], points @ w.along))
    return deposit[line], wires, weights[line, nth] * part[line] / _LINES


def _summed(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    distinct, number = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(number, values, len(distinct)).astype(np.float64)


def truth_in_cells(
    arrivals: Iterable[Arrivals], cells: CellMap, config: SimulationConfig, rebin: int
) -> Truth:
    """Charge that falls outside every cell, or outside the ticks, is left out."""
    # A `nearest` cell is a whole crossing of U and V, whichever W wire is nearest.
    planes = 3 if cells.definition == "overlap" else 2
    edges = np.minimum(np.arange(0, config.ticks + rebin, rebin), config.ticks) * config.tick
    found = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for index, deposits in arrivals:
        face, (low, high) = cells.layout[index], cells.face.searchsorted([index, index + 1])
        counts = [len(plane.strip) + 1 for plane in face.planes[:planes]]  # the last is for -1
        known = np.r_[np.ravel_multi_index(tuple(cells.wires[:planes, low:high]), counts), -1]
        span = 2 + 2 * REACH * deposits.sigmas[:, 1].max() / min(p.pitch for p in face.planes)
        block = max(1, int(_BLOCK / _LINES / span**2))
        for start in range(0, len(deposits.times), block):
            part = deposits.where(slice(start, start + block))
            deposit, wires, share = _pieces(face, part)
            keys = np.ravel_multi_index(tuple(wires[:planes]), counts, mode="wrap")
            cell = known[:-1].searchsorted(keys)
            real = known[cell] == keys
            keys, share = _summed((deposit * len(cells) + low + cell)[real], share[real])
            deposit, cell = np.divmod(keys, len(cells))
            ticks, in_tick = shares(edges, part.times, part.sigmas[:, 0] / config.drift_speed)
            piece, nth = np.nonzero(in_tick[deposit])
            deposit = deposit[piece]
            electrons = part.electrons[deposit] * share[piece] * in_tick[deposit, nth]
            tracks, track = np.unique(part.tracks, return_inverse=True)
            pairs = ticks[deposit, nth] * len(cells) + cell[piece]
            keys, electrons = _summed(pairs * len(tracks) + track[deposit], electrons)
            found.append((keys // len(tracks), tracks[keys % len(tracks)], electrons))

    pairs, track, electrons = map(np.concatenate, zip(*found, strict=True))
    tracks, track = np.unique(track, return_inverse=True)
    keys, electrons = _summed(pairs * len(tracks) + track, electrons)
    pairs, track = np.divmod(keys[electrons > 0], max(len(tracks), 1))
    electrons = electrons[electrons > 0]
    starts = np.flatnonzero(np.diff(pairs, prepend=-1))
    greatest = np.lexsort((-electrons, pairs))[starts]
    tick, cell = np.divmod(pairs[starts], max(len(cells), 1))
    totals = np.add.reduceat(electrons, starts).astype(np.float32)
    return Truth(cell, tick, totals, tracks[track[greatest]])
