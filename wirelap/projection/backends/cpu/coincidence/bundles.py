"""Runs of neighbouring rows, side by side, so that one load of a kept row serves them all.

A bundle is `WIDTH` consecutive rows. A step is a kept row and, for each of the bundle's rows, the
window of the table that it multiplies. Cells are taken out of order, which also makes runs longer.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import LONGEST, slot_type

WIDTH = 4  # a power of two
SAMPLE = 2**15  # about as many cells are tried before the whole index is sorted


class Steps(NamedTuple):
    rows: Array  # (steps,): the first row of each step's bundle, in order
    slots: Array  # (steps, 1 + WIDTH): the kept row, in order within a bundle, and the windows


def blank(size: int) -> int:
    """The window of a row that sits a step out. No run has it, as it passes the last row."""
    return LONGEST * size - 1


@helper
def unpacked(window: int, size: int) -> tuple[int, int]:
    """A window's lowest row, and how many more it has. A division would be slower."""
    extra = 0
    for length in range(1, LONGEST):
        extra += window >= length * size
    return window - extra * size, extra


@cache
def _stepper(dtype: Any) -> Any:
    def find_steps(keys: Array, bits: int, size: int, blank: int, rows: Array, slots: Array) -> int:
        """Turn the cells' sorted keys into steps, and count those."""
        count = first = step = length = 0
        previous, low = -2, (1 << bits) - 1
        for key in keys:
            (head, member), known = divmod(key >> bits, WIDTH), previous >> bits
            if key == previous + 1 and length < LONGEST:
                slots[step, 1 + member] += size
                length += 1
            else:
                first = first if head == known // WIDTH else count
                # A row that meets one kept row in several runs needs a step for each.
                step, length = step + 1 if key >> bits == known else first, 1
                if step == count:
                    rows[step], slots[step, 0], count = (
                        (head >> bits) * WIDTH,
                        head & low,
                        count + 1,
                    )
                    for other in range(WIDTH):
                        slots[step, 1 + other] = blank
                slots[step, 1 + member] = key & low
            previous = key
        return count

    return kernel(find_steps, dtype)


def _steps(index: Array, order: list[int], size: int) -> Steps:
    rows, kept, moving = (index[k] for k in order)
    bits = size.bit_length()  # with room to spare, so that no run carries into the next field
    keys = (rows // WIDTH).astype(np.int64)
    for field, span in ((kept, 1 << bits), (rows & (WIDTH - 1), WIDTH), (moving, 1 << bits)):
        keys *= span
        keys += field
    keys.sort()
    # Room for the worst case, of which the pages that are not written cost nothing.
    firsts, slots = np.empty(len(keys), np.int32), np.empty((len(keys), 1 + WIDTH), slot_type(size))
    count = _stepper(slots.dtype)(keys, bits, size, blank(size), firsts, slots)
    return Steps(firsts[:count], slots[:count])


def _saves_loads(planes: list[Steps], size: int) -> bool:
    """A step loads a kept row and `WIDTH` windows, blank or not; a run by itself loads two rows."""
    runs = sum(np.count_nonzero(slots != blank(size)) - len(slots) for _, slots in planes)
    return bool(sum(steps.slots.size for steps in planes) < 2 * runs)


def bundled(index: Array, size: int) -> list[Steps] | None:
    """Each plane's steps; or None if neighbouring rows have too little in common to gain."""
    if 3 * size.bit_length() > 63:  # a sort key holds three rows
        return None
    every, orders, planes = 1 + index.shape[1] // SAMPLE, [], []
    for k, rows in enumerate(index):
        # On some of its bundles, try which of the other two planes is the better one to keep.
        bundles = rows // WIDTH  # NumPy divides several times faster than it takes remainders.
        sample = index[:, np.flatnonzero(bundles - bundles // every * every == bundles[0] % every)]
        options = [[k, kept, 3 - k - kept] for kept in range(3) if kept != k]
        tried = [(order, _steps(sample, order, size)) for order in options]
        order, trial = min(tried, key=lambda option: len(option[1].rows))
        orders.append(order)
        planes.append(trial)

    def complete(share: tuple[int, int]) -> None:
        for k in range(*share):
            planes[k] = _steps(index, orders[k], size)

    if every > 1 and _saves_loads(planes, size):
        threads.run(complete, threads.ranges(3, threads.threads_for(index.size)))
    return planes if _saves_loads(planes, size) else None
