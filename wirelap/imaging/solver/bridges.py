"""Draws tracks across the dead rows of a window, in each plane's own picture.

A hit beside some dead rows is continued along the straight line that best matches the rows on both
sides of them. The solver takes the result as a lower bound, since a track may also end, turn or
begin there.
"""

import torch
from torch import Tensor

from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Window, chosen, pick

_WIDEST = 170.0  # mm of dead rows
_STEEPEST = 5.0  # mm of drift for each mm of pitch
_OUTSIDE = 5  # the rows at each side that a line must match
_FINEST = 3.2  # mm of drift, between two lines at their far end
_BLOCK = 2**19  # lines at a time
_MISMATCH = 1.5  # the most, summed over five of those rows: 0 for equal charges, 1 for none
_CAUTION = 0.55  # of the charge on a line. Lines overlap, and in a shower many match by chance.


def _paths(grids: Grids, dead: list[bool]) -> dict[int, list[list[int]]]:
    """The rows of each gap with `_OUTSIDE` more at each end, both ways round, by their number."""
    paths: dict[int, list[list[int]]] = {}
    before, after = grids.cells.beside.tolist()
    for row in (row for row, is_dead in enumerate(dead) if is_dead and not dead[before[row]]):
        path = [row]
        while dead[path[-1]] and after[path[-1]] != path[-1]:
            path.append(after[path[-1]])
        if not dead[path[-1]] and (len(path) - 1) * float(grids.pitches[row]) <= _WIDEST:
            for _ in range(_OUTSIDE):
                path.insert(0, before[path[0]])
            for _ in range(_OUTSIDE - 1):
                path.append(after[path[-1]])
            paths.setdefault(len(path), []).extend([path, path[::-1]])
    return paths


def _lines(window: Window, paths: Tensor, hits: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The places and charges of the lines that continue some hits across their gaps.

    `hits` number the (path, slice) of the last row before a gap. `slopes` are in slices a row.
    """
    length, near, far = window.charge.shape[1], _OUTSIDE - 1, paths.shape[1] - _OUTSIDE
    starts, first = paths[hits // length] * length, hits[:, None] % length
    charge, dead = window.charge.view(-1), window.dead.view(-1)

    def places(rows: slice, slope: Tensor) -> Tensor:
        steps = torch.arange(rows.start - near, rows.stop - near, device=slope.device)
        return (first + (slope * steps).round().int()).clamp_(0, length - 1).add_(starts[:, rows])

    own = charge[starts[:, near, None] + first]
    misses = own.new_zeros(len(hits), len(slopes))
    for k in (0, near // 2, far, far + near // 2, far + near):
        found = pick(charge, places(slice(k, k + 1), slopes).view(-1)).view_as(misses)
        misses += (found - own).abs_().div_(found + own).mul_(~dead[starts[:, k, None] + first])
    miss, best = misses.min(1, keepdim=True)
    line = places(slice(near + 1, far + 1), slopes[best])
    other = charge[line[:, -1:]]
    along = torch.arange(1, far - near, dtype=own.dtype, device=own.device) / (far - near)
    matches = (miss < _MISMATCH) & (other > 0)
    return line[:, :-1].flatten(), ((own + (other - own) * along) * matches).flatten()


def bridge(grids: Grids, window: Window, mm: float) -> None:
    """Fill in the dead pixels of a window whose slices are `mm` long."""
    dead, lines = (window.dead.view(torch.uint8).amax(1) > 0).tolist(), []
    for rows, listed in _paths(grids, dead).items():
        paths = grids.parents.new_tensor(listed)
        step = max(_FINEST / mm, 1) / (rows - _OUTSIDE)
        count = int(_STEEPEST * float(grids.pitches[listed[0][0]]) / mm / step)
        slopes = torch.arange(-count, count + 1, device=paths.device) * step
        hits = chosen(window.charge[paths[:, _OUTSIDE - 1]] > 0)
        lines += [_lines(window, paths, part, slopes) for part in hits.split(_BLOCK // len(slopes))]
    for places, charges in lines:
        charges *= pick(window.dead, places) * _CAUTION
        window.charge.view(-1).scatter_reduce_(0, places.long(), charges, "amax")
