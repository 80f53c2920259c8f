"""The primitives in plain torch, over fixed blocks of cells so that memory stays bounded.

This backend serves devices that have no kernels of ours, and `wl.portable`. `Backend` says what
each function computes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from functools import reduce as fold
from math import inf

import torch
from torch import Tensor

from wirelap.projection.backends import Admit, accumulator, peaks, spread, starts
from wirelap.projection.plan import LIMIT, Plan
from wirelap.projection.torch_private import tracing

BLOCK = 16384  # cells

# Shortcuts: `ops` composes these of the primitives below, and `cellwise` does not fuse.
combine_gradient = softmax_gradient = mp2_and_mp3 = coincidence_gradient = None
run_steps = project_steps = random_bits = None
NARROW = False

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
_OTHERS = ((1, 2), (0, 2), (0, 1))  # each plane's other two

# What a scatter reduces, block by block and plane by plane: (rows, entries' numbers, values, mask).
# It is a function, since finding the winners takes a second pass.
Stream = Callable[[], Iterator[tuple[Tensor, range, Tensor, Tensor | None]]]


def _blocks(plan: Plan) -> Iterator[tuple[slice, list[Tensor]]]:
    for start in range(0, plan.cells, BLOCK):
        cells = slice(start, min(start + BLOCK, plan.cells))
        yield cells, [plan.index[k, cells].long() for k in range(plan.planes)]


def _numbers(plan: Plan, cells: slice, k: int) -> range:
    return range(cells.start * plan.planes + k, cells.stop * plan.planes, plan.planes)


def _weighted(values: Tensor, weights: Tensor | None, k: int, cells: slice) -> Tensor:
    return values if weights is None else values * weights[k, cells, None]


def _masked(values: Tensor, mask: Tensor | None, fill: float = 0.0) -> Tensor:
    return values if mask is None else values.masked_fill(~mask, fill)


def _cut(mask: Tensor | None, cells: slice) -> Tensor | None:
    return None if mask is None else mask[:, cells]


def _along(rows: Tensor, like: Tensor) -> Tensor:
    return rows[None, :, None].expand_as(like)


def gather(
    plan: Plan,
    frame: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    combine: str,
    dtype: torch.dtype,
) -> Tensor:
    pieces = []
    for cells, rows in _blocks(plan):
        parts = (_weighted(frame.index_select(1, r), weights, k, cells) for k, r in enumerate(rows))
        pieces.append(_masked(fold(_COMBINE[combine], parts), _cut(mask, cells)).to(dtype))
    return torch.cat(pieces, 1)


def _extreme(stream: Stream, zeros: Tensor, reduce: str, empty: float) -> Tensor:
    worst = -inf if reduce == "amax" else inf
    best, seen = zeros + worst, torch.zeros_like(zeros)
    for rows, _, values, mask in stream():
        best = best.scatter_reduce(1, _along(rows, values), _masked(values, mask, worst), reduce)
        if mask is None:
            seen.index_fill_(1, rows, 1.0)
        else:
            seen.index_add_(1, rows, mask.to(seen.dtype))
    return best.masked_fill(seen == 0, empty)


def _winners(stream: Stream, best: Tensor) -> Tensor:
    """The lowest number among each row's entries that equal `best`, or -1."""
    first = torch.full_like(best, LIMIT, dtype=torch.int32)
    for rows, numbers, values, mask in stream():
        wins = (values == best.index_select(1, rows)) | values.isnan()
        ids = torch.arange(numbers.start, numbers.stop, numbers.step, device=best.device).int()
        bids = _masked(torch.where(wins, ids[:, None], LIMIT), mask, LIMIT)
        first.scatter_reduce_(1, _along(rows, bids), bids, "amin")
    return first.masked_fill(first == LIMIT, -1)


def scatter(
    plan: Plan,
    values: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduce: str,
    empty: float,
    winners: bool,
) -> list[Tensor]:
    dtype = accumulator(values.dtype)

    def stream() -> Iterator[tuple[Tensor, range, Tensor, Tensor | None]]:
        for cells, rows in _blocks(plan):
            block = values[:, cells].to(dtype)
            for k, r in enumerate(rows):
                part = _weighted(block, weights, k, cells)
                yield r, _numbers(plan, cells, k), part, _cut(mask, cells)

    out = values.new_zeros((values.shape[0], plan.size, values.shape[2]), dtype=dtype)
    if reduce == "sum":
        for rows, _, part, keep in stream():
            out.index_add_(1, rows, _masked(part, keep))
        return [out]
    best = _extreme(stream, out, reduce, empty)
    return [best, _winners(stream, best)] if winners else [best]


def dot(plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out = frame.new_empty(plan.planes, plan.cells)
    for cells, rows in _blocks(plan):
        for k, r in enumerate(rows):
            products = frame.index_select(1, r) * values[:, cells]
            out[k, cells] = _masked(products, _cut(mask, cells)).sum((0, 2))
    return out


def _exponentials(
    plan: Plan, logits: Tensor, peak: Tensor, mask: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each block's rows, z and e^z."""
    for cells, (rows,) in _blocks(plan):
        z = _masked(logits[:, cells] - peak.index_select(1, rows), _cut(mask, cells), -inf)
        yield rows, z, z.exp()


def moments(plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
    peak = peaks(scatter, plan, logits, mask)
    totals = [peak.new_zeros(peak.shape) for _ in range(1 + both)]
    for rows, z, e in _exponentials(plan, logits, peak, mask):
        totals[0].index_add_(1, rows, e)
        if both:
            totals[1].index_add_(1, rows, e * z.masked_fill(e == 0, 0))
    return [peak, *totals]


def exponentials(
    plan: Plan,
    logits: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    pieces = []
    for rows, z, e in _exponentials(plan, logits, frames, mask):
        factor = frames.index_select(1, rows + plan.size)
        # Only a backward has a slope, and TorchScript's tracer cannot record a test of a size.
        if not tracing() and frames.shape[1] > 2 * plan.size:
            factor = factor + z * frames.index_select(1, rows + 2 * plan.size)
        pieces.append((e * factor.masked_fill(e == 0, 0)).to(dtype or frames.dtype))
    return torch.cat(pieces, 1)


def _products(
    plan: Plan, frame: Tensor, other: Tensor | None, combine: str = "prod"
) -> Iterator[tuple[Tensor, range, Tensor, None]]:
    for cells, rows in _blocks(plan):
        x = [frame.index_select(1, r) for r in rows]
        y = None if other is None else [other.index_select(1, r) for r in rows]
        for k, (a, b) in enumerate(_OTHERS):
            product = _COMBINE[combine](x[a], x[b]) if y is None else x[a] * y[b] + y[a] * x[b]
            yield rows[k], _numbers(plan, cells, k), product, None


def pair(plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
    if frame.dtype == torch.bool:
        return pair(plan, frame.float(), None) > 0
    out = frame.new_zeros(frame.shape)
    for rows, _, product, _ in _products(plan, frame, other):
        out.index_add_(1, rows, product)
    return out


def pair_extremes(plan: Plan, frame: Tensor, winners: bool, combine: str = "prod") -> Tensor:
    def extreme(reduce: str) -> Tensor:
        stream = partial(_products, plan, frame, None, combine)
        best = _extreme(stream, frame.new_zeros(frame.shape), reduce, 0.0)
        return _winners(stream, best) if winners else best

    found = [extreme("amax")]
    if combine == "prod":
        found.append(torch.where(frame < 0, extreme("amin"), found[0]))
    if winners:  # from the numbers of the winning entries to their cells' other rows
        index, others = plan.index.int(), torch.tensor(_OTHERS, device=frame.device)
        found = [
            index[others[won % 3, side], won // 3].masked_fill(won < 0, -1)
            for won in found
            for side in (0, 1)
        ]
    return torch.cat(found, 1)


def route(values: Tensor, targets: Tensor, size: int) -> Tensor:
    zeros = values.new_zeros(values.shape[0], size, values.shape[2])
    return zeros.scatter_add_(1, targets.clamp_min(0).long(), values.masked_fill(targets < 0, 0))


def active(plan: Plan, hits: Tensor, admit: Admit) -> tuple[Tensor, Tensor]:
    columns = hits.transpose(0, 1).flatten(1)

    def lit() -> Iterator[tuple[int, Tensor]]:
        for cells, (u, v, w) in _blocks(plan):
            yield cells.start, columns[u] & columns[v] & columns[w]

    admit(sum(int(block.count_nonzero()) for _, block in lit()))
    found = [(start, block.nonzero()) for start, block in lit()]
    column, order = torch.cat([pairs[:, 1] for _, pairs in found]).sort(stable=True)
    return column, torch.cat([pairs[:, 0] + start for start, pairs in found])[order]


def search(keys: Tensor, wanted: Tensor) -> Tensor:
    at = torch.searchsorted(keys, wanted)
    found = torch.nn.functional.pad(keys, (0, 1))[at] == wanted
    return torch.where(found & (at < len(keys)), at, -1)


def near(
    edges: Tensor, parents: Tensor, values: Tensor, reach: int, loops: bool, admit: Admit
) -> Tensor:
    degrees = edges[0].bincount()
    admit(int(degrees[parents].sum()))
    # For each child and each neighbour of its parent, search that neighbour's children.
    child, rank = spread(degrees[parents])
    width = int(values.max()) + reach + 1
    wanted = edges[1, starts(degrees)[parents[child]] + rank] * width + values[child]
    keys = parents * width + values
    first = torch.searchsorted(keys, wanted - reach)
    counts = torch.searchsorted(keys, wanted + reach, right=True) - first
    admit(int(counts.sum()) - (0 if loops else len(values)))
    search, rank = spread(counts)
    found = torch.stack([child[search], first[search] + rank])
    return found if loops else found[:, found[0] != found[1]]
