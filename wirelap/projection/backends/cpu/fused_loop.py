"""Compiles the loop of `fused.py`: for each group of cells, its loads, its steps and its stores.

That file says what tiles and groups are. The functions here emit LLVM instructions.
"""

from functools import lru_cache, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from wirelap.projection.backends.compiling import transient
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.codegen import FLUSH, element, emit, pointers
from wirelap.projection.backends.cpu.loads import on_stack
from wirelap.projection.backends.cpu.random_bits import mix
from wirelap.projection.backends.cpu.simd import operation, splat
from wirelap.projection.backends.steps import Code, Link, Wiring, Word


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
    entry = builder.bitcast(entry, old.type)
    for place, a, b in zip(places, (new, entry), (old, won), strict=True):
        builder.store(builder.select(wins, a, simd.fenced(builder, b)), place, align=1)


def _emitter(code: Code, wiring: Wiring, frames: int, width: int, lanes: int) -> Any:
    """An operation that does the groups from `start` to `stop` in one tile.

    The first cell of group g is `g * step`, and its others follow `apart` from each other.
    """
    written = wiring.written

    @operation(lambda *_: types.void)
    def groups(context: Any, builder: Any, call: Any, *arguments: Any) -> None:
        index, tile, totals, own, constants, sums = pointers(context, builder, call, arguments[:6])
        start, stop, step, listed = arguments[6:10]
        vector, words = (ir.VectorType(x, lanes) for x in (sums.type.pointee, start.type))
        everywhere = ir.VectorType(ir.IntType(1), lanes)(True)
        integers = ir.VectorType(ir.IntType(call.args[5].dtype.bitwidth), lanes)

        # Each lane's column, its cell in the first group, and its key for draws.
        column, apart, after, seed = (splat(builder, x, words) for x in arguments[10:])
        column = builder.add(column, words([i % width for i in range(lanes)]))
        firsts = builder.mul(apart, words([i // width for i in range(lanes)]))
        key, tick = mix(builder, seed, builder.udiv(column, after)), builder.urem(column, after)

        def entries(link: Link) -> Any:
            tripled = builder.mul(builder.trunc(cells, integers), integers(3))
            return builder.add(tripled, integers(link.plane))

        def number(which: int) -> Any:
            return group.own(element(builder, own, builder.mul(listed, listed.type(which))))

        def passed(link: Link, x: Any) -> tuple[Any, Any]:
            """What passes along a link, and in which lanes."""
            x, keep = x if link.weight is None else builder.fmul(x, number(link.weight)), everywhere
            if link.mask is not None:
                keep = builder.fcmp_ordered("!=", number(link.mask), vector(0.0))
            if link.winners is not None:
                won = group.gathered(tile, frames, link.plane, link.winners)
                keep = simd.compare("==", builder, builder.bitcast(won, integers), entries(link))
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
                (link, *passed(link, results[row]), entries(link))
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
def loop_for(code: Code, wiring: Wiring, frames: int, width: int, lanes: int, dtype: Any) -> Any:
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
            where = first, end, step, listed, tile * width, gap, after, seed
            groups(index, tiles[tile], target, own, constants, sums, *where)
            kept = all_kept[thread, int(tile == len(tiles) - 1), int(last)]
            for i in range(len(sums)):
                kept[i] += sums[i]
                sums[i] = 0
            at += end - first

    return project
