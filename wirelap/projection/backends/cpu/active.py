"""The active pairs, 64 columns at a time, passing over the cells of each U row that has no hit."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.access import item, on_stack
from wirelap.projection.backends.cpu.bits import packed
from wirelap.projection.backends.cpu.memory import Array, flat_index
from wirelap.projection.backends.cpu.simd import bits_set, lowest_bit
from wirelap.projection.plan import Plan


def _stretches(plan: Plan) -> Array:
    """The bounds of each stretch of consecutive cells that share their first row."""
    rows = plan.index[0].numpy()
    return np.concatenate([[0], np.flatnonzero(rows[1:] != rows[:-1]) + 1, [plan.cells]])


@helper
def _sort_by_column(columns: Array, cells: Array, first: int, stop: int, word: int) -> None:
    """Unpack each `cell * 64 + bit` in `columns`. A counting sort keeps the cells in order."""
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


@cache
def _finder(writes: bool, *arrays: Any) -> Any:
    def find_pairs(
        share: tuple[int, int],
        words: Array,
        index: Array,
        sizes: tuple[int, int, int],
        stretches: Array,
        bounds: Array,
        out_columns: Array,
        out_cells: Array,
    ) -> None:
        """Count each word's pairs into `bounds[1:]`; or, given their running sum, list them."""
        _, cells, size = sizes
        for word in range(share[0], len(bounds) - 1, share[1]):
            base, found = word * size, bounds[word] if writes else 0
            for stretch in range(len(stretches) - 1):
                first = item(words, base + item(index, stretches[stretch]))
                for cell in range(stretches[stretch], stretches[stretch + 1] if first else 0):
                    lit = first & item(words, base + item(index, cells + cell))
                    lit &= item(words, base + item(index, 2 * cells + cell))
                    if writes:
                        while lit:
                            out_columns[found] = cell * 64 + lowest_bit(lit)
                            found, lit = found + 1, lit & (lit - 1)
                    else:
                        found += bits_set(lit)
            if writes:
                _sort_by_column(out_columns, out_cells, bounds[word], found, word)
            else:
                bounds[word + 1] = found

    return kernel(find_pairs, writes, *arrays)


def active(plan: Plan, hits: Tensor, admit: Callable[[int], None]) -> tuple[Tensor, Tensor]:
    words = np.ascontiguousarray(packed(hits).T)
    bounds = np.zeros(len(words) + 1, np.int64)
    inputs = words.ravel(), *plan.derived(flat_index), plan.derived(_stretches), bounds
    count = min(len(words), threads.threads_for(len(words) * plan.cells))

    def run(writes: bool, pairs: int) -> tuple[Array, Array]:
        out = np.empty(pairs, np.int64), np.empty(pairs, np.int64)
        find = _finder(writes, plan.index.dtype)
        threads.run(lambda thread: find((thread, count), *inputs, *out), range(count))
        return out

    run(False, 0)
    total = int(np.cumsum(bounds, out=bounds)[-1])
    admit(total)
    columns, cells = run(True, total)
    return torch.from_numpy(columns), torch.from_numpy(cells)
