"""A fused `cellwise` in one loop: look up each cell's rows, do its steps, and add into its rows.

Nothing of the cells reaches memory. The frames are first laid out as tiles, (tiles, rows, frames,
width), so that all that a row holds of a tile lies together. A vector takes a *group* of cells:
one if the tile is as wide as a register, and otherwise several, side by side. For a sum those are
far apart in the index: neighbours share rows, and would wait for each other's additions, which
takes twice as long at one tick.

Threads share out the groups of all the tiles, taken in order. One that starts within a tile has
spare totals for it, which are merged in order, so a result repeats to the bit.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import NEUTRAL, beats, bits_of
from wirelap.projection.backends.compiling import register_bytes
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.fused_loop import loop_for
from wirelap.projection.backends.cpu.memory import Array, aligned
from wirelap.projection.backends.steps import Code, Wiring
from wirelap.projection.plan import Plan

# The steps that take as long as a cell's load or addition along one link.
MOVE = 6
# The steps of a thread between two looks for a Ctrl-C; under a tenth of a second.
ROUND = 2**30


def _list(out: Array, values: Array, cells: int, apart: int) -> None:
    """Copy a value for each cell, in the order of groups whose `cells` are so far `apart`."""
    dealt = cells * apart
    out[:dealt].reshape(apart, cells)[:] = values[:dealt].reshape(cells, apart).T
    out[dealt : len(values)] = values[dealt:]


def _listed(plan: Plan, cells: int, apart: int) -> Array:
    """The index as (cells, planes). The last group is filled with cells that lie on a spare row."""
    kind = np.uint16 if plan.size < 2**16 else np.uint32
    index = np.full((plan.cells + -plan.cells % cells, plan.planes), plan.size, kind)
    for out, rows in zip(index.T, plan.index.numpy(), strict=True):
        _list(out, rows, cells, apart)
    return index


def _tiled(frames: list[Array], width: int) -> Array:
    """(tiles, rows and a spare one, frames, width), with 0 in what is spare."""
    before, size, after = frames[0].shape
    whole, rest = divmod(before * after, width)
    shape = whole + bool(rest), size + 1, len(frames), width
    tiles = aligned(prod(shape), frames[0].dtype).reshape(shape)
    tiles[:, size] = tiles[whole:] = 0
    for i, frame in enumerate(frames):
        x = frame.swapaxes(0, 1).reshape(size, -1)
        tiles[:whole, :size, i] = x[:, : whole * width].reshape(size, whole, width).swapaxes(0, 1)
        tiles[whole:, :size, i, :rest] = x[:, whole * width :]
    return tiles


def _untiled(tiles: Array, before: int, after: int) -> Tensor:
    """The reverse of `_tiled`, as (frames, before, size, after)."""
    count, rows, frames, width = tiles.shape
    x = tiles[:, :-1].transpose(2, 1, 0, 3).reshape(frames, rows - 1, count * width)
    frame = x[..., : before * after].reshape(frames, rows - 1, before, after)
    return torch.from_numpy(frame.swapaxes(1, 2))


def _blank(shape: tuple[int, ...], like: Array, how: str) -> Array:
    """Totals with nothing in them. For amax and amin, the later half of the frames are winners."""
    totals = aligned(prod(shape), like.dtype).reshape(shape)
    totals.fill(NEUTRAL[how])
    if how != "sum":
        totals.view(f"i{totals.itemsize}")[:, :, shape[2] // 2 :] = -1
    return totals


def _merge(total: Tensor, later: Tensor, how: str) -> None:
    if how == "sum":
        total += later
    else:
        (old, won), new = total.chunk(2, 1), later.chunk(2, 1)[0]
        wins = beats(new, old, how) | (bits_of(won) < 0)
        total.copy_(torch.where(wins.repeat(1, 2, 1), later, total))


def project_steps(
    plan: Plan,
    code: Code,
    wiring: Wiring,
    constants: Tensor,
    frames: list[Tensor],
    own: list[Tensor],
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _, before, size, after = frames[0].shape
    columns, lanes = before * after, register_bytes() // constants.itemsize
    # A wide tile moves each cell less often, and a narrow one wastes fewer lanes.
    moves = MOVE * sum(len(x) for x in wiring.inputs + wiring.outputs if type(x) is tuple)
    widths = [lanes >> n for n in range(lanes.bit_length())]
    width = min(widths, key=lambda n: -(-columns // n) * (moves + len(code.steps) * n / lanes))
    cells = lanes // width  # of a group. A tie goes to the first, so amax keeps them in order.
    apart = plan.cells // cells if wiring.reduce == "sum" and cells > 1 else 0

    index = plan.derived(_listed, cells, apart)
    tiles = _tiled([x for stack in frames for x in stack.numpy(force=True)], width)
    numbers = np.zeros((len(own), len(index)), tiles.dtype)
    for out, values in zip(numbers, own, strict=True):
        _list(out, values.to(constants.dtype).numpy(force=True), cells, apart)

    each, work = len(index) // cells, len(code.steps) + moves * cells
    groups, most = len(tiles) * each, ROUND // work + 1
    parts = threads.ranges(groups, threads.threads_for(groups * work))
    shape = len(tiles) + len(parts) - 1, size + 1, wiring.written, width
    totals = _blank(shape, tiles, wiring.reduce)
    sums = np.zeros((len(parts), 2, 2, len(code.summed), cells, width))
    function = loop_for(code, wiring, tiles.shape[2], width, lanes, tiles.dtype)
    arrays = index, tiles, totals, numbers, constants.numpy(), sums.reshape(len(parts), 2, 2, -1)
    sizes = each, apart, len(index), after, 0 if seed is None else int(seed)
    for done in range(0, -(-groups // len(parts)), most):
        tasks = [(i, a, a + done, min(a + done + most, b)) for i, (a, b) in enumerate(parts)]
        threads.run(function, tasks, arrays, sizes)

    for spare, (start, _) in zip(totals[len(tiles) :], parts[1:], strict=True):
        if start % each:
            _merge(torch.from_numpy(totals[start // each]), torch.from_numpy(spare), wiring.reduce)
    # Leave out the spare lanes of the last tile, and those of each tile's last group.
    sums[:, 1, ..., (columns - 1) % width + 1 :] = 0
    sums[:, :, 1, :, (plan.cells - 1) % cells + 1 :] = 0
    return _untiled(totals[: len(tiles)], before, after), torch.from_numpy(sums).sum(
        (0, 1, 2, 4, 5)
    )
