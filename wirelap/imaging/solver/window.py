"""The method, for one window of slices: from the charge on the channels to that in the cells.

1. Draw tracks across dead rows (`bridges.py`).
2. Merge the pixels, and find the direction of the tracks in them (`slopes.py`).
3. List the pairs of a block and a merged slice that may hold charge (`blocks.py`).
4. Solve for their charge (`balance.py`), and carry it along tracks that only W has seen.
5. Split the blocks that got charge into their cells, and solve again.
6. Scale the result to the charge on W.

The figures were chosen together, by a search for the least misplaced charge on simulated events.
`benchmarks/imaging.py` shows what a change to them does.
"""

from typing import NamedTuple

import torch

from wirelap.imaging.solver.balance import Balance, Settings
from wirelap.imaging.solver.blocks import candidates, extended
from wirelap.imaging.solver.bridges import bridge
from wirelap.imaging.solver.grids import Grids
from wirelap.imaging.solver.pixels import Pairs, Window, add_up, chosen, pick
from wirelap.imaging.solver.slopes import merge
from wirelap.memory import check_memory

_COARSE = Settings(
    first_steps=4,
    rounds=10,
    steps=2,
    prune_at=(0, 2, 5),
    faint=3e-4,
    noise=3500.0,
    most=2.6,
    unseen=0.75,
    dense=(1.5e5, 3e4),
    side=1.0,
    regain=1.4,
)
_FINE = Settings(  # for slices of `_SLICE`
    first_steps=3,
    rounds=10,
    steps=3,
    prune_at=(0, 3, 7),
    faint=1e-3,
    noise=1300.0,
    most=5.0,
    unseen=0.65,
    dense=(2e5, 2.5e5),
    side=0.85,
    regain=9.0,
    wire_spread=0.23,
    baseline=1.05,
)
_SLICE = 3.2  # mm of drift: 4 ticks
_BLUR = 1.27  # µs: the standard deviation of the filter that makes `gauss`
_HIT = 100.0  # electrons in a pixel of such a slice
_KEPT_BLOCKS, _KEPT_CELLS = 0.003, 0.01  # the least share of its W pixel's charge
_ALONE = 3e4  # electrons around a block on a dead W row
_LOST = 0.3  # the share of a block's charge that a plane must have lost, to need no hit there
_LAST_FACTOR = 1e4  # the most by which the last scaling may raise a pair
_BYTES_A_PAIR = 150


class Scales(NamedTuple):
    """A slice's length in mm and µs, and how many slices make each larger unit."""

    mm: float
    time: float
    voxel: int  # about 3 mm: a voxel of the cells
    merged: int  # 6 mm: a merged slice
    coarse: int  # 13 mm: a voxel of the blocks. A window holds a whole number of these.

    @classmethod
    def of(cls, mm: float, time: float) -> "Scales":
        counts = [1]
        for length in (_SLICE, 2 * _SLICE, 4 * _SLICE):
            counts.append(counts[-1] * round(min(max(length / mm / counts[-1], 1), 32)))
        return cls(mm, time, *counts[1:])


def _on_used_rows(grids: Grids, window: Window) -> Window:
    """The window, with the charge of each W row that has no cell shared by its neighbours."""
    if not len(grids.skipped):
        return window
    charge, halves = window.charge.clone(), window.charge[grids.skipped] / 2
    for rows in grids.cells.beside:
        charge[rows[grids.skipped]] += halves
    return window._replace(charge=charge)


def _split(grids: Grids, window: Window, merged: Window, blocks: Pairs, scales: Scales) -> Pairs:
    """The pairs of the blocks' cells and slices that have hits."""
    count, length = len(grids.blocks.areas), scales.merged
    keys, number = (blocks.slice.long() * count + blocks.cell).unique(return_inverse=True)
    block, first = (keys % count).int(), (keys // count * length).int()
    blank = merged.blank(blocks.slice)
    charge, *lost = (
        add_up(part, number.int(), len(keys))
        for part in (blocks.charge, *(blocks.charge * (places == blank) for places in blocks[3:5]))
    )
    start = pick(grids.starts, block)
    sizes = pick(grids.starts, block + 1) - start
    total = int(sizes.sum())
    check_memory(total * length * _BYTES_A_PAIR, f"solving for {total * length:,} pairs")
    parent = torch.repeat_interleave(sizes, output_size=total)
    cell = pick(start + sizes - sizes.cumsum(0, dtype=torch.int32), parent)
    cell += torch.arange(total, dtype=torch.int32, device=cell.device)
    # The root leaves the cells room to overrule the blocks.
    density = (charge / pick(grids.blocks.areas, block) / length).sqrt_().mul_(30)
    first, charge_of_cell = (
        pick(first, parent),
        pick(density, parent) * pick(grids.cells.areas, cell),
    )

    # U and V may also have a hit one slice away, since their pulses are cut short.
    hit = window.charge > _HIT * min(scales.mm / _SLICE, 1)
    near = hit | window.dead
    near[:, 1:] |= hit[:, :-1]
    near[:, :-1] |= hit[:, 1:]
    near, hit = near.view(-1), hit.bitwise_or_(window.dead).view(-1)
    u, v, w = window.places(grids.cells, cell, first)
    no_u, no_v = (pick(part > _LOST * charge, parent) for part in lost)
    lit = [
        pick(hit[k:], w) & (pick(near[k:], u) | no_u) & (pick(near[k:], v) | no_v)
        for k in range(length)
    ]
    kept = chosen(torch.stack(lit, 1))
    index = kept // length
    pairs = Pairs(cell, first, charge_of_cell.float(), u, v, w).subset(index)
    for values in (pairs.slice, *pairs[3:]):
        values += kept.sub(index, alpha=length)
    return pairs


def solve_window(grids: Grids, window: Window, scales: Scales) -> Balance:
    """The solution, whose cells are numbered as in `grids.cells`. It fills in dead pixels."""
    bridge(grids, window, scales.mm)
    merged, slopes = merge(grids, window, scales.merged, scales.mm)
    pairs, voxel = candidates(grids, merged, slopes), scales.coarse // scales.merged
    check_memory(len(pairs.cell) * _BYTES_A_PAIR, f"solving for {len(pairs.cell):,} pairs")
    solved = Balance(grids.blocks, merged, pairs, _COARSE, voxel)
    solved.solve()
    solved.prune(_KEPT_BLOCKS, _ALONE)

    window = _on_used_rows(grids, window)
    pairs = _split(grids, window, merged, extended(grids, merged, slopes, solved), scales)
    settings = _FINE._replace(
        noise=_FINE.noise * min(scales.mm / _SLICE, 1),
        time_spread=min((_BLUR / scales.time) ** 2 / 2, 0.25),
        # Nearly every long slice has a gap, which then says little about a baseline.
        baseline=_FINE.baseline * min(1.5 * _SLICE / scales.mm, 1),
    )
    solved = Balance(grids.cells, window, pairs, settings, scales.voxel)
    del pairs
    solved.solve()
    solved.prune(_KEPT_CELLS)
    solved.match_collection(_LAST_FACTOR)
    return solved
