"""MP2 and MP3 from torch's own operators alone: `Projector.coincidence` in a portable copy.

It works as the kernels do (`backends/runs.py`). A table holds the maximum, or the sum, of every one
to four consecutive rows of the frame, so that a run of cells takes two rows of the table and one
product. Each channel's runs are cut into pieces of one length. A loop goes through the pieces, in
blocks that fit in the cache, and reduces each to one row. Those rows then go to their channels.

The loop stays a loop in a saved file. Unrolled, it would be thousands of operators, and
TorchScript would keep the products of all its blocks at once.
"""

from functools import partial
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wirelap.projection.plan import Plan
from wirelap.projection.torch_private import is_scripting, mapped, script_if_tracing

PIECE = 128  # runs, at most
BLOCK = 16  # pieces


class Pieces(NamedTuple):
    """An index's runs. They are not buffers, so a saved file holds them only if it uses them."""

    runs: Tensor  # (outer, inner, 2, BLOCK, PIECE): two table rows a run; -1 pads a piece
    owners: Tensor  # (outer * inner * BLOCK,): each piece's row; `size` for a filler
    counts: Tensor  # (size, 1): the cells of each row


def pieces_of(plan: Plan) -> Pieces:
    from wirelap.projection.backends.runs import LONGEST, runs_of  # which imports Numba

    assert LONGEST == 4  # as in `_table`
    starts, pairs, _ = runs_of(plan)
    lengths = np.diff(starts)
    # A piece's result costs about as much as four runs, and padding as much as runs do.
    piece = min(range(PIECE, 0, -8), key=lambda n: (-(-lengths // n)).sum() * (n + 4))
    each = -(-lengths // piece)
    inner = isqrt(each.sum() // BLOCK) + 1  # blocks in the inner loop
    owners = np.full((each.sum() // (inner * BLOCK) + 1) * inner * BLOCK, plan.size)
    owners[: each.sum()] = np.repeat(np.arange(plan.size), each)
    runs = np.full((len(owners), piece, 2), -1, np.int16 if 4 * plan.size < 2**15 else np.int32)
    firsts = piece * (each.cumsum() - each)
    runs.reshape(-1, 2)[np.repeat(firsts - starts[:-1], lengths) + np.arange(len(pairs))] = pairs
    runs[each.sum() :] = runs[0]  # to fill the last blocks
    # Pieces that start at the same row read nearly the same rows, which then stay in the cache.
    order = np.lexsort((owners, runs[:, 0, 0] // piece))
    blocks = runs[order].reshape(-1, inner, BLOCK, piece, 2).transpose(0, 1, 4, 2, 3)
    counts = np.bincount(plan.index.cpu().numpy().ravel(), minlength=plan.size)[:, None]
    parts = (torch.from_numpy(part.copy()) for part in (blocks, owners[order], counts))
    return Pieces(*(part.to(plan.index.device) for part in parts))


def coincidence(
    pieces: Pieces, frame: Tensor, reduce: str, exclusive: bool, combine: str = "prod"
) -> tuple[Tensor, Tensor]:
    """`mp2` and `mp3` of a (before, rows, after) frame of floats or bool."""
    hits, x = frame.dtype == torch.bool, frame.transpose(0, 1).flatten(1)
    # `type_as` also takes the device, which a saved file then reads from its input.
    runs, owners, counts = (part.type_as(x[:0].detach().to(part.dtype)) for part in pieces)
    if hits:
        mp2 = _reduced(x.float(), runs, owners, "unsigned")[0] > 0
        mp2, mp3 = mp2 & ~x if exclusive else mp2, mp2 & x
    else:
        how = "sum" if reduce != "amax" else "max-plus" if combine == "sum" else "amax"
        empty = counts == 0  # such a row gets 0, even if it holds NaN
        both, own = (y.masked_fill(empty, 0) for y in (_reduced(x, runs, owners, how), x))
        both = both / counts.clamp_min(1) if reduce == "mean" else both
        mp2 = both[0] * (1 - own) if exclusive else both[0]
        mp3 = own + both[1] if combine == "sum" else own * both[1]
    mp2, mp3 = (y.view_as(frame.transpose(0, 1)).transpose(0, 1).contiguous() for y in (mp2, mp3))
    return mp2, mp3


# TorchScript compiles the rest as it traces. It leaves out what is under `not is_scripting()`,
# which is there for `torch.export`: that keeps loops and branches only as `map` and `cond`.


@script_if_tracing  # type: ignore[untyped-decorator]
def _reduced(x: Tensor, runs: Tensor, owners: Tensor, how: str) -> Tensor:
    """From (rows, columns), stack `mp2` and what the frame is combined with to give `mp3`.

    `how` is "sum" or "amax" of the products, or "max-plus", the greatest sum. "amax" is done in
    one of two ways: "unsigned" finds only the greatest product, and "signed" the least too.
    """
    if not is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return _exported(x, runs, owners, how)
    way = how
    if how == "amax":
        way = "signed" if x.is_meta or bool((x < 0).any()) else "unsigned"
    parts = x.chunk(x.shape[1] // 1024 + 1, 1)  # so that a block fits in the cache
    both = torch.cat([_in_one_way(part.contiguous(), runs, owners, way) for part in parts], 2)
    if x.is_meta or bool(x.isinf().any()):
        return both.masked_fill(_hidden_nans(x, runs, owners, how), float("nan"))
    return both


def _exported(x: Tensor, runs: Tensor, owners: Tensor, how: str) -> Tensor:
    def no_nans(x: Tensor, *_: Tensor) -> Tensor:
        return x.new_zeros(x.shape, dtype=torch.bool)

    both: Tensor
    if how == "amax":
        signed, unsigned = (partial(_in_one_way, how=way) for way in ("signed", "unsigned"))
        both = torch.cond((x < 0).any(), signed, unsigned, (x, runs, owners))
    else:
        both = _in_one_way(x, runs, owners, how)
    find = partial(_hidden_nans, how=how)
    nans = torch.cond(x.isinf().any(), find, no_nans, (x.detach(), runs, owners))
    return both.masked_fill(nans, float("nan"))


def _in_one_way(x: Tensor, runs: Tensor, owners: Tensor, how: str) -> Tensor:
    if how == "sum":  # padding reads a row of zeros
        found = _loop(runs + 1, pad(x, [0, 0, 1, 0]), pad(_table(x, how), [0, 0, 1, 0]), how)
    else:
        runs = _repeating(runs)
        found = _loop(runs, x, _table(x, how), how)
    if how == "signed":  # a run's extreme products are among those with its greatest and least row
        found = torch.maximum(found, _loop(runs, x, -_table(-x, how), how))
    rows = _to_rows(found, owners, x, how)
    if how != "signed":
        return torch.stack([rows, rows])
    high, negated_low = rows.unflatten(1, [2, x.shape[1]]).unbind(1)
    return torch.stack([high, torch.where(x < 0, -negated_low, high)])


def _hidden_nans(x: Tensor, runs: Tensor, owners: Tensor, how: str) -> Tensor:
    """Where an infinity makes NaN with a row of a run, but not with the run's sum or maximum."""
    if how == "max-plus":
        kept, table = x.isposinf(), _table(x.isneginf().float(), "amax")
    elif how == "sum":  # a zero, or both signs
        kept, table = x.isinf(), _table((x <= 0).float(), how) * _table((x >= 0).float(), how)
    else:
        kept, table = x.isinf(), _table((x == 0).float(), "amax")
    found = _loop(_repeating(runs), kept.float(), table, "unsigned")
    return _to_rows(found, owners, x, "amax") > 0


def _repeating(runs: Tensor) -> Tensor:
    """With a piece's first run in place of its padding, which changes no extreme."""
    # `where` takes ten times as long.
    return torch.addcmul(runs, runs.clamp_max(0), -1 - runs[..., :1].clamp_min(0))


def _to_rows(found: Tensor, owners: Tensor, x: Tensor, how: str) -> Tensor:
    reduce, neutral = ("sum", 0.0) if how == "sum" else ("amax", float("-inf"))
    rows = found.new_full([x.shape[0] + 1, found.shape[1]], neutral)
    return rows.scatter_reduce(0, owners.long().unsqueeze(1).expand_as(found), found, reduce)[:-1]


def _table(x: Tensor, how: str) -> Tensor:
    """Row `(n - 1) * len(x) + r` reduces the n rows of `x` from r on, for n from 1 to 4."""
    parts = [x]
    for _ in range(3):
        rest = parts[-1].roll(-1, 0)
        parts.append(x + rest if how == "sum" else torch.maximum(x, rest))
    return torch.cat(parts)


def _loop(runs: Tensor, kept: Tensor, table: Tensor, how: str) -> Tensor:
    """One row for each piece.

    There are two loops because each small result that waits for `cat` can keep malloc from using
    a block's memory again. With one loop that took 4 GB.
    """
    if not is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return mapped(partial(_inner_loop, how=how), runs, kept, table).flatten(0, 1)
    return torch.cat([_inner_loop(part, kept, table, how) for part in runs.unbind(0)])


def _inner_loop(runs: Tensor, kept: Tensor, table: Tensor, how: str) -> Tensor:
    if not is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return mapped(partial(_block, how=how), runs, kept, table).flatten(0, 1)
    # As many pieces at a time as fit in the cache.
    count = (1 << 19) // (runs.shape[-1] * max(1, kept.shape[1]))
    groups = runs.transpose(0, 1).flatten(1, 2).split(count, 1)
    abreast = 8 if kept.shape[1] < 32 and runs.shape[-1] % 8 == 0 else 1
    return torch.cat([_block(group, kept, table, how, abreast) for group in groups])


def _along_pieces(x: Tensor, reduce: str, abreast: int) -> Tensor:
    """Reduce (pieces, runs, columns). torch is slow unless it has a few dozen columns, so that
    many runs are first taken `abreast`."""
    if abreast > 1:
        x = x.unflatten(1, [x.shape[1] // abreast, abreast])
    for _ in range(x.ndim - 2):
        x = x.sum(1) if reduce == "sum" else x.amin(1) if reduce == "amin" else x.amax(1)
    return x


def _block(runs: Tensor, kept: Tensor, table: Tensor, how: str, abreast: int = 1) -> Tensor:
    # With few columns, `gather` takes half the time of `index_select`.
    index = runs.long().reshape(2, -1, 1).expand(-1, -1, kept.shape[1])
    a, b = kept.gather(0, index[0]), table.gather(0, index[1])
    joined: Tensor = (a.add_(b) if how == "max-plus" else a.mul_(b)).unflatten(0, runs.shape[1:])
    found = _along_pieces(joined, how, abreast)
    if how == "signed":
        return torch.cat([found, -_along_pieces(joined, "amin", abreast)], 1)
    return found
