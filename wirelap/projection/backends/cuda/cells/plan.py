"""Plans a scatter so that no two threads add into one number. `to_rows` follows the plan.

1. The cells are cut into *pieces* that are compact in space, and so touch few rows: a few wires of
   one plane, and a short stretch along them.
2. The entries that a piece sends to one row are cut into *segments* of at most `depth`.
3. A *slab* is `lanes` segments side by side. One program reduces it in *turns*, in each of which
   every lane takes the next entry of its segment.
4. Each segment gives a partial result. Those are planned and reduced in the same way, as a further
   *level*, until each row has one.

So a lane's work is bounded however skewed the index, and sums have a fixed order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from wirelap.projection.backends import spread, starts
from wirelap.projection.backends.cuda.tuning import Slabs
from wirelap.projection.plan import Plan

# Slabs are padded to a multiple of this many turns, which any unrolling must divide.
TURNS = 8


class Level(NamedTuple):
    firsts: Tensor  # (programs + 1,): each program's first slab
    turns: Tensor  # (slabs + 1,): each slab's first turn in `table`
    table: Tensor  # (turns, lanes): the number of an entry, or -1
    targets: Tensor  # (slabs, lanes): the row of the result that a lane writes, or -1
    results: int  # the number of segments


class Segments(NamedTuple):
    entry: Tensor  # (entries,): its number
    segment: Tensor  # (entries,): its segment
    turn: Tensor  # (entries,): its place in that
    depths: Tensor  # (segments,): its length. Segments are in the order of pieces, and then rows.
    pieces: Tensor  # (segments,)
    rows: Tensor  # (segments,)


def pieces_of(index: Tensor, size: int, wires: int, length: int) -> Tensor:
    """Each cell's piece, of at most `length` cells."""
    cells = torch.arange(index.shape[1], device=index.device)
    if len(index) == 1:
        return cells // length
    # A chunk is `wires` wires of the plane whose row changes least often from cell to cell.
    changes = index[:, 1:] != index[:, :-1]
    slowest, second = changes.sum(1).argsort(stable=True)[:2].tolist()
    chunks = starts(changes[slowest]) // wires
    if chunks[-1] * length > len(cells):  # The cells are not listed wire by wire.
        chunks = cells // (32 * length)
    counts = chunks.bincount()
    pieces, rank = -(-counts // length), spread(counts)[1]
    piece = starts(pieces)[chunks] + rank * pieces[chunks] // counts[chunks]
    # Sort a chunk by a second plane: by where each row first comes, since a row's number need not
    # say where its wire lies.
    group = (chunks * size + index[second]).unique(return_inverse=True)[1]
    first = cells.scatter_reduce(0, group, cells, "amin", include_self=False)[group]
    return torch.empty_like(cells).index_copy_(0, first.argsort(stable=True), piece)


def segments_of(keys: Tensor, size: int, depth: int) -> Segments:
    """The segments of entries whose keys are `piece * size + row`."""
    keys, entries = keys.sort(stable=True)
    keys, lengths = keys.unique_consecutive(return_counts=True)
    parts = -(-lengths // depth)
    owner, part = spread(parts)
    # A long list is dealt out in turn, so that neighbouring lanes read neighbouring cells.
    group, rank = spread(lengths)
    segment, turn = starts(parts)[group] + rank % parts[group], rank // parts[group]
    depths = -((part - lengths[owner]) // parts[owner])
    return Segments(entries, segment, turn, depths, keys[owner] // size, keys[owner] % size)


def _level(keys: Tensor, size: int, shape: Slabs, shared: bool) -> tuple[Level, Tensor | None]:
    """The level for entries with such keys; and each partial result's row, unless it is the last.

    With `shared`, a piece's slabs go to one program, whose cache then serves all the planes.
    """
    entries, segment, turn, depths, piece, rows = segments_of(keys, size, shape.depth)
    in_piece = piece.unique_consecutive(return_counts=True)[1]
    piece, place = spread(in_piece)
    if len(in_piece) == 1:  # Put segments of like length together, to bound the padding.
        place = depths.float().log2().ceil().argsort(stable=True, descending=True).argsort()
    elif shared and shape.lanes <= 64:  # The same within each piece.
        place = place[(piece * shape.depth + -depths // TURNS).argsort(stable=True).argsort()]
    firsts = starts(-(-in_piece // shape.lanes))
    slab, lane = firsts[piece] + place // shape.lanes, place % shape.lanes
    slabs = int(firsts[-1])
    longest = depths.new_zeros(slabs).scatter_reduce_(0, slab, depths, "amax")
    turns = starts(-(-longest // TURNS) * TURNS)

    table = keys.new_full((int(turns[-1]), shape.lanes), -1, dtype=torch.int32)
    table[turns[slab][segment] + turn, lane[segment]] = entries.int()
    final = len(rows.unique()) == len(rows)
    targets = table.new_full((slabs, shape.lanes), -1)
    targets[slab, lane] = (rows if final else torch.arange(len(rows), device=rows.device)).int()
    if not shared or len(in_piece) == 1:
        firsts = torch.arange(slabs + 1, device=keys.device)
    level = Level(firsts.int(), turns.int(), table, targets, len(rows))
    return level, None if final else rows


def jumbled(plan: Plan) -> bool:
    """Whether the index is large, and neighbouring cells seldom have neighbouring rows."""
    sample = plan.index[:, : 2**20].int()
    return plan.cells > 1000 and 4 * int((sample.diff().abs() <= 2).sum()) < sample.numel()


def schedule(plan: Plan, shape: Slabs, later: Slabs) -> list[Level]:
    """The levels of a scatter: the first is cut by `shape`, and the others by `later`."""
    index, size = plan.index.long(), plan.size
    keys = (pieces_of(index, size, shape.wires, shape.piece) * size + index).T.flatten()
    # Where nearby cells share no rows, pieces would only multiply the partial results.
    if 4 * len(keys.unique()) > plan.cells:
        keys = index.T.flatten()
    level, rows = _level(keys, size, shape, shared=plan.planes > 1)
    levels = [level]
    while rows is not None:
        level, rows = _level(rows, size, later._replace(depth=4 * later.depth), shared=False)
        levels.append(level)
    return levels
