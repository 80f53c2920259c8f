"""Each row's cells as runs: the plan behind the pair primitives of both compiled backends.

Along a wire, successive cells keep one of the other two rows while the third steps by one. A run
is up to `LONGEST` such cells. If a table holds the sum (or maximum, or "or") of every 1 to
`LONGEST` consecutive rows of a frame, a whole run costs two loads and one product.
"""

from functools import cache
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
    pairs: Array  # (runs, 2): the kept row, and the table's row (length - 1) * size + lowest row
    descending: Array  # (runs,) uint8: whether the first cell has the highest row


@cache
def _finder(*dtypes: object) -> Any:
    def find_runs(index: Array, ends: Array, state: Array, pairs: Array, descending: Array) -> None:
        """Advance `ends` by each row's runs, and write them unless `pairs` is empty."""
        size = len(ends)
        for cell in range(index.shape[1]):
            for k in range(3):
                row = index[k, cell]
                a, b = (
                    np.int64(index[1 if k == 0 else 0, cell]),
                    np.int64(index[1 if k == 2 else 2, cell]),
                )
                first_a, first_b, length = state[row, 0], state[row, 1], state[row, 2]
                kept, first, moved = (a, first_b, b) if a == first_a else (b, first_a, a)
                # Which row moves, and which way, as a number that must stay the same in a run.
                heading = (1 if moved > first else -1) * (1 if a == first_a else 2)
                extends = (
                    0 < length < LONGEST
                    and (a == first_a or b == first_b)
                    and abs(moved - first) == length
                    and (length == 1 or heading == state[row, 3])
                )
                if extends:
                    state[row, 2], state[row, 3] = length + 1, heading
                else:
                    state[row, 0], state[row, 1], state[row, 2] = a, b, 1
                    kept, first, moved, length = a, b, b, 0
                    ends[row] += 1
                if len(pairs):
                    run = ends[row] - 1
                    pairs[run, 0], pairs[run, 1] = kept, length * size + min(first, moved)
                    descending[run] = moved < first

    return kernel(find_runs, *dtypes)


def slot_type(size: int) -> Any:
    """The narrowest type that can number a table's rows."""
    return np.uint16 if LONGEST * size <= 2**16 else np.uint32


def runs_of(plan: Plan) -> Runs:
    index, size = plan.index.cpu().numpy(), plan.size
    dtype = slot_type(size)

    def find(ends: Array, count: int) -> tuple[Array, Array]:
        found = np.empty((count, 2), dtype), np.empty(count, np.uint8)
        _finder(index.dtype, dtype)(index, ends, np.zeros((size, 4), np.int64), *found)
        return found

    starts = np.zeros(size + 1, np.int64)
    find(starts[1:], 0)
    np.cumsum(starts, out=starts)
    return Runs(starts, *find(starts[:-1].copy(), starts[-1]))
