"""Lists the pairs (column, cell) whose three rows are all hit, for `Projector.active`.

The hits are packed 64 columns to a word, so two "and"s test a cell in 64 columns. The cells of a U
row that has no hit in a word are skipped. A first pass counts the pairs, and a second writes them.
"""

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import Admit
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.loads import item, on_stack
from wirelap.projection.backends.cpu.memory import Array, packed
from wirelap.projection.backends.cpu.simd import bits_set, lowest_bit
from wirelap.projection.plan import Plan

NEAR = 32  # keys after the latest one found, among which the next is sought first


def _changes(plan: Plan) -> Array:
    """The cells at which the U row changes, with the first cell and the end."""
    rows = plan.index[0].numpy()
    return np.concatenate([[0], np.flatnonzero(rows[1:] != rows[:-1]) + 1, [plan.cells]])


@helper
def _sort_by_column(columns: Array, cells: Array, first: int, stop: int, word: int) -> None:
    """Split each `cell * 64 + bit` in `columns[first:stop]` into its column and its cell.

    A counting sort puts them in the order of the columns, and keeps each column's cells in order.
    """
    places = on_stack(np.int64, 65)
    for bit in range(65):
        places[bit] = 0
    for pair in range(first, stop):
        places[(columns[pair] & 63) + 1] += 1
    places[0] = first
    for bit in range(64):
        places[bit + 1] += places[bit]
    for pair in range(first, stop):
        bit = columns[pair] & 63
        cells[places[bit]] = columns[pair] >> 6
        places[bit] += 1
    for bit in range(64):
        for pair in range(places[bit - 1] if bit else first, places[bit]):
            columns[pair] = word * 64 + bit


@kernel
def _find_pairs(
    own: Array, words: Array, index: Array, changes: Array, bounds: Array, out: tuple[Array, Array]
) -> None:
    """Count the pairs of the words `own` into `bounds[1:]`; or, given the running sum of those
    counts and an `out` that is not None, list their columns and cells."""
    u, v, w = index[0], index[1], index[2]
    for word in own:
        hits, found = words[word], 0 if out is None else bounds[word]
        for i in range(len(changes) - 1):
            first = item(hits, item(u, changes[i]))
            for cell in range(changes[i], changes[i + 1] if first else 0):
                lit = first & item(hits, item(v, cell)) & item(hits, item(w, cell))
                if out is None:
                    found += bits_set(lit)
                else:
                    columns, _ = out
                    while lit:
                        columns[found] = cell * 64 + lowest_bit(lit)
                        found, lit = found + 1, lit & (lit - 1)
        if out is None:
            bounds[word + 1] = found
        else:
            _sort_by_column(*out, bounds[word], found, word)


def active(plan: Plan, hits: Tensor, admit: Admit) -> tuple[Tensor, Tensor]:
    words = np.ascontiguousarray(packed(hits).T)
    bounds = np.zeros(len(words) + 1, np.int64)
    inputs = words, plan.index.numpy(), plan.derived(_changes), bounds
    # Hits cluster in time, so the threads take the words in turn.
    count = min(len(words), threads.threads_for(len(words) * plan.cells))
    shares = [np.arange(thread, len(words), count) for thread in range(count)]
    threads.run(_find_pairs, shares, *inputs, None)
    total = int(np.cumsum(bounds, out=bounds)[-1])
    admit(total)
    columns, cells = np.empty(total, np.int64), np.empty(total, np.int64)
    threads.run(_find_pairs, shares, *inputs, (columns, cells))
    return torch.from_numpy(columns), torch.from_numpy(cells)


@kernel
def _search(own: tuple[int, int], keys: Array, wanted: Array, out: Array) -> None:
    at = 0
    for i in range(*own):
        key, count = item(wanted, i), min(NEAR, len(keys) - at)
        if not item(keys, at) <= key <= item(keys, at + count - 1):
            at, count = 0, len(keys)
        while count > 1:
            half = count // 2
            at, count = at + half * (item(keys, at + half) <= key), count - half
        out[i] = at if item(keys, at) == key else -1


def search(keys: Tensor, wanted: Tensor) -> Tensor:
    """Pairs are mostly sought in their own order, where this beats torch several times over."""
    out = torch.full_like(wanted, -1)
    parts = threads.ranges(len(wanted) if len(keys) else 0, threads.threads_for(32 * len(wanted)))
    threads.run(_search, parts or [(0, 0)], keys.numpy(), wanted.numpy(), out.numpy())
    return out
