"""The first level of a scatter to several planes, where cells lie side by side in memory (dim=-1).

There, the entries that neighbouring lanes take lie far apart, and reading them one by one would
waste most of each line of the cache. So a program loads its whole piece once, in order, into shared
memory (the GPU's scratch memory on the chip), and its lanes pick their entries out of that, two
columns to a 64-bit word. `scatter` reduces the partial results. `plan.py` explains piece, segment,
slab and turn.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import spread, starts
from wirelap.projection.backends.cuda import tiles
from wirelap.projection.backends.cuda.cells.plan import pieces_of, segments_of
from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, blocks, launch
from wirelap.projection.backends.cuda.tiles import View
from wirelap.projection.plan import Plan

# The most cells in a piece, the segments in a slab, and the most entries in a segment.
CELLS, LANES, DEPTH = tl.constexpr(2048), tl.constexpr(128), tl.constexpr(64)
# Shared memory serves this many lanes at once, if their places differ modulo it (in their *bank*).
BANKS = tl.constexpr(8)
# The (wires, cells) of a piece to try. The best has about as many rows as there are lanes.
SHAPES = list(product((20, 28, 56), (1200, 1500, 1800)))
# Beyond this many turns for each entry, or with fewer columns, the plain loop is faster.
PADDING, FEWEST_COLUMNS = 2.5, 32


class Stage(NamedTuple):
    members: Tensor  # (slabs, CELLS): the cells of the slab's piece, or -1
    table: Tensor  # (slabs, DEPTH / 4, LANES): four 16-bit places among the members
    targets: Tensor  # (slabs, LANES): the partial result that a lane writes, or -1
    rest: Plan  # sends those to their rows


def _slabs(index: Tensor, size: int, shape: tuple[int, int]) -> int:
    """How many slabs the pieces of that shape would need."""
    keys = (pieces_of(index, size, *shape) * size + index).flatten()
    keys, lengths = keys.unique(return_counts=True)
    lanes = keys.new_zeros(index.shape[1]).index_add_(0, keys // size, -(-lengths // DEPTH.value))
    return int((-(-lanes // LANES.value)).sum())


def _in_banks(table: Tensor) -> Tensor:
    """Reorder each lane's places, (slabs, LANES, DEPTH), so that a turn's lanes seldom collide.

    In turn t, lane l should read bank l + t. Padding reads the last members, which are all absent.
    """
    banks, depth = BANKS.value, DEPTH.value
    lanes, turns = (torch.arange(n, device=table.device).int() for n in table.shape[1:])
    bank, order = torch.where(table < 0, banks, (table - lanes[:, None]) % banks).sort(stable=True)
    turn = (turns - torch.searchsorted(bank, bank)) * banks + bank
    homeless = (bank == banks) | (turn >= depth)
    taken = torch.zeros_like(turn).scatter_add_(2, turn * ~homeless, (~homeless).long())
    free = taken.argsort(stable=True).gather(2, (homeless.cumsum(2) - 1).clamp_min(0))
    table = table.scatter(2, torch.where(homeless, free, turn), table.gather(2, order))
    return torch.where(table < 0, CELLS.value - banks + (lanes[:, None] + turns) % banks, table)


def _stage(plan: Plan) -> Stage | None:
    """Choose the best of `SHAPES` on a sample of the cells, and plan with it if it pays."""
    index, size, lanes = plan.index.long(), plan.size, LANES.value
    sample = index[:, max(0, plan.cells // 2 - 2**18) :][:, : 2**19]
    slabs, shape = min((_slabs(sample, size, shape), shape) for shape in SHAPES)
    if slabs * lanes * DEPTH.value > PADDING * sample.numel():
        return None
    pieces = pieces_of(index, size, *shape)
    cells, (piece, place) = pieces.argsort(stable=True), spread(pieces.bincount())
    members = index.new_full((int(piece[-1]) + 1, CELLS.value), -1)
    members[piece, place] = cells

    found = segments_of((pieces * size + index).T.flatten(), size, DEPTH.value)
    counts = found.pieces.bincount(minlength=len(members))
    rank, slabs_of = spread(counts)[1], -(-counts // lanes)
    owners, lane = spread(slabs_of)[0], starts(slabs_of)[found.pieces] * lanes + rank
    table = index.new_full((len(owners) * lanes, DEPTH.value), -1, dtype=torch.int32)
    places = place[cells.argsort()].int()
    table[lane[found.segment], found.turn] = places[found.entry // plan.planes]
    table = _in_banks(table.unflatten(0, (-1, lanes))).short().view(torch.int64).mT.contiguous()
    targets = index.new_full((len(owners) * lanes,), -1)
    targets[lane] = torch.arange(len(lane), device=index.device)
    rest = Plan(found.rows[None], size, 1, len(lane))
    stage = Stage(members[owners].int(), table, targets.int(), rest)
    return stage


def stage_for(plan: Plan, values: Tensor, mask: Tensor | None) -> Stage | None:
    """The plan for `staged`; or None where it does not apply, or `to_rows` is faster."""
    before, _, after = values.shape
    suits = after == 1 and before >= FEWEST_COLUMNS
    suits = suits and all(x is None or x.stride(1) == 1 for x in (values, mask))
    return plan.derived(_stage) if suits and 1 < plan.planes <= 4 and values.itemsize < 8 else None


@triton.jit
def _fetched(
    values: View,
    mask: View,
    cells: Block,
    first: Scalar,
    columns: Block,
    stop: Scalar,
    OTHER: tl.constexpr,
) -> Any:
    """Start loading two columns. They keep their type, since converting would wait for the load."""
    # This also keeps the compiler from holding every cell's 64-bit address in registers.
    cells = tl.where(first < stop, cells, -1)
    found = ()  # type: tl.tuple
    for side in tl.static_range(2):
        column, live = tl.minimum(first + columns + side, stop - 1).to(tl.int64), cells >= 0
        if mask is not None:
            live = tl.load(mask.data + column * mask.inner + cells, live, other=0) != 0
        found += (tl.load(values.data + column * values.inner + cells, live, other=OTHER),)
    return found


@triton.jit
def _word(low: Block, high: Block) -> Block:
    word = high.to(tl.uint32, bitcast=True).to(tl.int64) << 32
    return word | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _greater(a: Block, b: Block) -> Block:
    return tiles.joined(a, b, "amax")


@triton.jit
def _lesser(a: Block, b: Block) -> Block:
    return tiles.joined(a, b, "amin")


@triton.jit
def _folded(words: Block, HOW: tl.constexpr) -> Block:
    """Reduce the words' low halves along the first axis."""
    x = words.to(tl.int32).to(tl.float32, bitcast=True)
    return tl.sum(x, 0) if HOW == "sum" else tl.reduce(x, 0, _greater if HOW == "amax" else _lesser)


@triton.jit(do_not_specialize=["span"])
def staged_kernel(
    out: Pointer,
    values: View,
    mask: View,
    members: Pointer,
    table: Pointer,
    targets: Pointer,
    inner: Scalar,
    span: Scalar,
    HOW: tl.constexpr,
    NEUTRAL: tl.constexpr,
) -> None:
    """A program reduces one slab for `span` columns, four at a time, while it loads the next four.

    Blocks have one axis, since only then does `tl.gather` go through shared memory. They hold two
    words for each member or lane, and the second word's members are moved to other banks.
    """
    spans = (inner + span - 1) // span
    slab, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * span
    stop = tl.minimum(first + span, inner)
    i = tl.arange(0, 2 * CELLS)
    cells = tl.load(members + slab * CELLS + (i % CELLS ^ i // CELLS * BANKS))
    columns = i // CELLS * 2
    lanes, half = tl.arange(0, 2 * LANES) // 2, tl.arange(0, 2 * LANES) % 2
    rows = tl.load(targets + slab * LANES + lanes).to(tl.int64)
    packed = tl.load(table + slab * (DEPTH // 4 * LANES) + tl.arange(0, DEPTH // 2 * LANES) // 2)
    packed = tl.reshape(packed, (DEPTH // 4, 1, 2 * LANES))
    places = (packed >> (tl.arange(0, 4) * 16)[None, :, None]).to(tl.int32) & 0xFFFF
    places = tl.reshape(places ^ (half * (CELLS + BANKS))[None, None, :], (DEPTH * 2 * LANES,))
    out += rows * ((inner + 3) // 4 * 2) + half

    ahead = _fetched(values, mask, cells, first, columns, stop, NEUTRAL)
    while first < stop:
        low, high = tiles.widened(ahead[0]), tiles.widened(ahead[1])
        ahead = _fetched(values, mask, cells, first + 4, columns, stop, NEUTRAL)
        words = tl.reshape(tl.gather(_word(low, high), places, 0), (DEPTH, 2 * LANES))
        tl.store(out + first // 2, _word(_folded(words, HOW), _folded(words >> 32, HOW)), rows >= 0)
        first += 4


def staged(stage: Stage, values: Tensor, mask: Tensor | None, how: str, neutral: float) -> Tensor:
    """The partial results, (1, stage.rest.cells, before)."""
    axes, slabs = tiles.axes_of(values), len(stage.members)
    fours = blocks(axes.inner, 4)
    out = values.new_empty(1, stage.rest.cells, 4 * fours, dtype=torch.float32)
    # Long spans repay the reading of the tables, but a GPU needs many programs.
    spans = max(blocks(fours, 64), min(blocks(2048, slabs), blocks(fours, 8)))
    span = 4 * blocks(fours, spans)
    arguments = out.view(torch.int64), *axes.views((values, mask)), *stage[:3], axes.inner, span
    options = {"HOW": how, "NEUTRAL": neutral, "num_warps": 8, "maxnreg": 255}
    launch(staged_kernel, slabs * blocks(axes.inner, span), out, *arguments, **options)
    return out[:, :, : axes.inner]
