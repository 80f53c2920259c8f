"""Finds each row's cells as runs, once for a plan, for the coincidence kernels of both backends.

Along a wire, successive cells keep one of their other two rows, the kept row, while the third, the
moving row, goes up or down by one. A run is up to `LONGEST` such cells, and its moving rows are a
window. If a table holds the sum (or maximum, or "or") of every window of a frame, a whole run costs
two loads and one product. Any index has runs; in a shuffled one, most are single cells.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.projection.backends.compiling import kernel
from wirelap.projection.plan import Plan

LONGEST = 4

Array = NDArray[Any]


class Runs(NamedTuple):
    """The runs of row r are `starts[r]` to `starts[r + 1]`, in the order of their cells."""

    starts: Array  # (size + 1,) int64
    pairs: Array  # (runs, 2): the kept row, and the window: (length - 1) * size + lowest row
    descending: Array  # (runs,) uint8: whether the first cell has the highest row


# A row's latest run: the other two rows of its first cell, its length, and which row moves how.
_RUN = np.dtype([(name, np.int64) for name in ("a", "b", "length", "heading")])


@kernel
def _find_runs(index: Array, ends: Array, latest: Array, pairs: Array, descending: Array) -> None:
    """Advance `ends` by each row's runs, and write them unless `pairs` is empty."""
    for cell in range(index.shape[1]):
        for k in range(3):
            row = index[k, cell]
            a = np.int64(index[1 if k == 0 else 0, cell])
            b = np.int64(index[1 if k == 2 else 2, cell])
            run = latest[row]
            kept, first, moved = (a, run.b, b) if a == run.a else (b, run.a, a)
            heading, length = (1 if moved > first else -1) * (1 if a == run.a else 2), run.length
            in_line = 0 < length < LONGEST and (a == run.a or b == run.b)
            if in_line and abs(moved - first) == length and (length == 1 or heading == run.heading):
                run.length, run.heading = length + 1, heading
            else:
                run.a, run.b, run.length = a, b, 1
                kept, first, moved, length = a, b, b, 0
                ends[row] += 1
            if len(pairs):
                at = ends[row] - 1
                pairs[at, 0], pairs[at, 1] = kept, length * len(ends) + min(first, moved)
                descending[at] = moved < first


def window_type(size: int) -> Any:
    """The narrowest type that can number the windows of a frame."""
    return np.uint16 if LONGEST * size <= 2**16 else np.uint32


def runs_of(plan: Plan) -> Runs:
    index, size = plan.index.cpu().numpy(), plan.size

    def find(ends: Array, count: int) -> tuple[Array, Array]:
        found = np.empty((count, 2), window_type(size)), np.empty(count, np.uint8)
        _find_runs(index, ends, np.zeros(size, _RUN), *found)
        return found

    starts = np.zeros(size + 1, np.int64)
    find(starts[1:], 0)  # A first pass only counts.
    np.cumsum(starts, out=starts)
    return Runs(starts, *find(starts[:-1].copy(), starts[-1]))
