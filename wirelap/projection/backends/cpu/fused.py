"""A fused `cellwise` in one loop: look up each cell's rows, do its steps, and add into its rows.

Nothing of the cells reaches memory. The frames are first laid out as tiles, (tiles, rows, frames,
width), so that all that a row holds of a tile lies together. A vector takes a *group* of cells:
one if the tile is as wide as a register, and otherwise several, side by side. For a sum those are
far apart in the index: neighbours share rows, and would wait for each other's additions, which
takes twice as long at one tick.

Threads share out the groups of all the tiles, taken in order. One that starts within a tile has
spare totals for it, which are merged in order, so a result repeats to the bit.
"""

from functools import lru_cache, reduce
from math import prod
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from wirelap.projection.backends import NEUTRAL, beats, bits_of
from wirelap.projection.backends.compiling import register_bytes, transient
from wirelap.projection.backends.cpu import simd, threads
from wirelap.projection.backends.cpu.codegen import FLUSH, element, emit, pointers
from wirelap.projection.backends.cpu.loads import on_stack
from wirelap.projection.backends.cpu.memory import Array, aligned
from wirelap.projection.backends.cpu.random_bits import mix
from wirelap.projection.backends.cpu.simd import operation, splat
from wirelap.projection.backends.steps import Code, Link, Wiring, Word
from wirelap.projection.plan import Plan

# The steps that take as long as moving one cell in and out.
MOVE = 40
# The steps of a thread between two looks for a Ctrl-C; about a tenth of a second.
ROUND = 2**30


class _Group:
    """Emits the loads and stores of one group of cells, which is listed from `first` on."""

    def __init__(self, builder: Any, width: int, vector: Any, index: Any, first: Any) -> None:
        self.builder, self.width, self.vector, self.first = builder, width, vector, first
        self.cells, self.piece = vector.count // width, ir.VectorType(vector.element, width)
        entries = element(builder, index, builder.mul(first, first.type(3)))
        self._rows = [
            builder.zext(builder.load(element(builder, entries, i)), first.type)
            for i in range(3 * self.cells)
        ]

    def place(self, tile: Any, frames: int, cell: int, plane: int, frame: int) -> Any:
        """A pointer to a cell's row, in a tile of so many frames."""
        row = self._rows[3 * cell + plane]
        start = element(self.builder, tile, self.builder.mul(row, row.type(frames * self.width)))
        return element(self.builder, start, frame * self.width, self.piece)

    def gathered(self, tile: Any, frames: int, plane: int, frame: int) -> Any:
        places = [self.place(tile, frames, cell, plane, frame) for cell in range(self.cells)]
        return simd.side_by_side(self.builder, [self.builder.load(x, align=1) for x in places])

    def own(self, numbers: Any) -> Any:
        """Each cell's number, in all of its lanes."""
        kind = ir.VectorType(self.vector.element, self.cells)
        x = self.builder.load(element(self.builder, numbers, self.first, kind), align=1)
        return simd.shuffle(self.builder, x, x, [i // self.width for i in range(self.vector.count)])

    def part(self, x: Any, cell: int) -> Any:
        lanes = range(cell * self.width, (cell + 1) * self.width)
        return simd.shuffle(self.builder, x, x, list(lanes))


def _word(builder: Any, word: Word, key: Any, counter: Any, vector: Any) -> Any:
    """The draws of `Backend.random_bits`."""
    total = vector(0.0)
    for bit in range(word.bits):
        drawn = mix(builder, mix(builder, key, key.type(word.first + bit)), counter)
        kept = builder.icmp_unsigned("<", builder.lshr(drawn, key.type(32)), key.type(word.below))
        total = builder.select(kept, builder.fadd(total, vector(2.0**bit)), total)
    return total


def _keep_best(builder: Any, how: str, places: list[Any], new: Any, entry: Any, keep: Any) -> None:
    """`places` has the best so far and its entry. As in `beats`, the first NaN stays."""
    old, won = (builder.load(place, align=1) for place in places)
    better = builder.fcmp_unordered(">" if how == "amax" else "<", new, old)
    wins = builder.and_(better, builder.fcmp_ordered("==", old, old))
    nobody = builder.icmp_signed("<", builder.bitcast(won, entry.type), entry.type(0))
    wins = builder.and_(builder.or_(wins, nobody), keep)
    for place, a, b in zip(
        places, (new, builder.bitcast(entry, old.type)), (old, won), strict=True
    ):
        builder.store(builder.select(wins, a, simd.fenced(builder, b)), place, align=1)


def _written(wiring: Wiring) -> int:
    """The frames of totals, with those of the winners."""
    frames = max((link.frame + 1 for links in wiring.outputs for link in links), default=0)
    return frames if wiring.reduce == "sum" else 2 * frames


def _emitter(code: Code, wiring: Wiring, frames: int, width: int, lanes: int) -> Any:
    """An operation that does the groups from `start` to `stop` in one tile.

    The first cell of group g is `g * step`, and its others follow `apart` from each other.
    """
    written = _written(wiring)

    @operation(lambda *_: types.void)
    def groups(context: Any, builder: Any, call: Any, *arguments: Any) -> None:
        index, tile, totals, own, constants, sums = pointers(context, builder, call, arguments[:6])
        start, stop, step, apart, listed, column, after, seed = arguments[6:]
        vector, words = (ir.VectorType(x, lanes) for x in (sums.type.pointee, start.type))
        everywhere = ir.VectorType(ir.IntType(1), lanes)(True)
        integers = ir.VectorType(ir.IntType(call.args[5].dtype.bitwidth), lanes)

        # Each lane's column, its cell in the first group, and its key for draws.
        column, apart, after, seed = (
            splat(builder, x, words) for x in (column, apart, after, seed)
        )
        column = builder.add(column, words([i % width for i in range(lanes)]))
        firsts = builder.mul(apart, words([i // width for i in range(lanes)]))
        key, tick = mix(builder, seed, builder.udiv(column, after)), builder.urem(column, after)

        def entries(plane: int) -> Any:
            tripled = builder.mul(builder.trunc(cells, integers), integers(3))
            return builder.add(tripled, integers(plane))

        def number(which: int) -> Any:
            return group.own(element(builder, own, builder.mul(listed, listed.type(which))))

        def passed(link: Link, x: Any) -> tuple[Any, Any]:
            """What passes along a link, and in which lanes."""
            x, keep = x if link.weight is None else builder.fmul(x, number(link.weight)), everywhere
            if link.mask is not None:
                keep = builder.fcmp_ordered("!=", number(link.mask), vector(0.0))
            if link.winners is not None:
                won = group.gathered(tile, frames, link.plane, link.winners)
                keep = builder.icmp_signed(
                    "==", builder.bitcast(won, integers), entries(link.plane)
                )
            return builder.select(keep, x, vector(0.0)), keep

        def read(row: int) -> Any:
            if isinstance(source := wiring.inputs[row], int):
                return number(source)
            if isinstance(source, Word):
                counter = builder.add(builder.mul(cells, after), tick)
                return _word(builder, source, key, counter, vector)
            terms = (passed(x, group.gathered(tile, frames, x.plane, x.frame))[0] for x in source)
            return reduce(builder.fadd, terms)

        with cgutils.for_range(builder, stop, start) as loop:
            first = builder.mul(loop.index, start.type(lanes // width))
            group = _Group(builder, width, vector, index, first)
            cells = builder.add(firsts, splat(builder, builder.mul(loop.index, step), words))
            results = dict(emit(builder, code, vector, read, constants, sums))
            sent = [
                (link, *passed(link, results[row]), entries(link.plane))
                for row, links in enumerate(wiring.outputs)
                for link in links
            ]
            for cell in range(group.cells):
                for link, *vectors in sent:
                    x, keep, entry = (group.part(each, cell) for each in vectors)
                    total, winner = (
                        group.place(totals, written, cell, link.plane, link.frame + further)
                        for further in (0, written // 2)
                    )
                    if wiring.reduce == "sum":
                        builder.store(builder.fadd(builder.load(total, align=1), x), total, align=1)
                    else:
                        _keep_best(builder, wiring.reduce, [total, winner], x, entry, keep)

    return groups


@lru_cache(maxsize=64)
def _kernel(code: Code, wiring: Wiring, frames: int, width: int, lanes: int, dtype: Any) -> Any:
    groups = _emitter(code, wiring, frames, width, lanes)
    real, count = dtype.type, len(code.summed) * lanes

    @transient
    def project(task: Any, arrays: Any, sizes: Any) -> None:
        """`kept[thread, last tile, last group]` sets apart the sums that have spare lanes."""
        (thread, begun, at, stop), (each, apart, listed, after, seed) = task, sizes
        index, tiles, totals, own, constants, all_kept = arrays
        sums = on_stack(real, count)
        sums[:] = 0
        while at < stop:
            tile, first = at // each, at % each
            last = first == each - 1
            end = each if last else min(first + FLUSH, first + stop - at, each - 1)
            target = totals[len(tiles) + thread - 1 if tile * each < begun else tile]
            step, gap = (1, apart) if first < apart else (lanes // width, 1)
            where = first, end, step, gap, listed, tile * width, after, seed
            groups(index, tiles[tile], target, own, constants, sums, *where)
            kept = all_kept[thread, int(tile == len(tiles) - 1), int(last)]
            for i in range(len(sums)):
                kept[i] += sums[i]
                sums[i] = 0
            at += end - first

    return project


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


def _merge(total: Any, later: Any, how: str) -> None:
    if how == "sum":
        total += later
    else:
        total, later = torch.from_numpy(total), torch.from_numpy(later)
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
    widths = [lanes >> n for n in range(lanes.bit_length())]
    width = min(widths, key=lambda n: -(-columns // n) * (MOVE + len(code.steps) * n / lanes))
    cells = lanes // width  # of a group. A tie goes to the first, so amax keeps them in order.
    apart = plan.cells // cells if wiring.reduce == "sum" and cells > 1 else 0
    tiles, index = (
        _tiled([x for each in frames for x in each.numpy(force=True)], width),
        plan.derived(_listed, cells, apart),
    )
    each = len(index) // cells
    groups, work = len(tiles) * each, len(code.steps) + MOVE * cells
    parts = threads.ranges(groups, threads.threads_for(groups * work))

    written = _written(wiring)
    shape = len(tiles) + len(parts) - 1, size + 1, written, width
    totals = aligned(prod(shape), tiles.dtype).reshape(shape)
    totals.fill(NEUTRAL[wiring.reduce])
    if wiring.reduce != "sum":
        totals.view(f"i{totals.itemsize}")[:, :, written // 2 :] = -1
    numbers = np.zeros((len(own), len(index)), tiles.dtype)
    for out, values in zip(numbers, own, strict=True):
        _list(out, values.to(constants.dtype).numpy(force=True), cells, apart)
    kept = np.zeros((len(parts), 2, 2, len(code.summed) * lanes))

    function = _kernel(code, wiring, tiles.shape[2], width, lanes, tiles.dtype)
    arrays = index, tiles, totals, numbers, constants.numpy(), kept
    sizes = each, apart, len(index), after, 0 if seed is None else int(seed)
    most = ROUND // work + 1
    for done in range(0, -(-groups // len(parts)), most):
        tasks = [(i, a, a + done, min(a + done + most, b)) for i, (a, b) in enumerate(parts)]
        threads.run(function, tasks, arrays, sizes)

    for spare, (start, _) in enumerate(parts[1:], len(tiles)):
        if start % each:
            _merge(totals[start // each], totals[spare], wiring.reduce)
    result = (
        totals[: len(tiles), :size].transpose(2, 1, 0, 3).reshape(written, size, len(tiles) * width)
    )
    by_lane = kept.reshape(len(parts), 2, 2, len(code.summed), cells, width)
    by_lane[:, 1, ..., (columns - 1) % width + 1 :] = 0
    by_lane[:, :, 1, :, (plan.cells - 1) % cells + 1 :] = 0
    summed = torch.from_numpy(kept.sum((0, 1, 2)).reshape(-1, lanes).sum(1))
    return torch.from_numpy(
        result[..., :columns].reshape(written, size, before, after).swapaxes(1, 2)
    ), summed
