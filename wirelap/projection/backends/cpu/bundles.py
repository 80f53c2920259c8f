"""Runs of neighbouring rows, side by side, so that one load of a kept row serves them all.

A bundle is `WIDTH` consecutive rows. A step is a kept row and, for each of the bundle's rows, the
window of the table that it multiplies. Cells are taken out of order, which also makes runs longer.
"""

from typing import NamedTuple

import numpy as np

from wirelap.projection.backends.cpu.memory import Array
from wirelap.projection.backends.runs import LONGEST, slot_type

WIDTH = 4
SAMPLE = 2**15  # about as many cells are tried before the whole index is sorted


class Steps(NamedTuple):
    rows: Array  # (steps,): the first row of each step's bundle, in order
    slots: Array  # (steps, 1 + WIDTH): the kept row, in order within a bundle, and the windows


def blank(size: int) -> int:
    """The window of a row that sits a step out. No run has it, as it passes the last row."""
    return LONGEST * size - 1


def stretches(keys: Array, gap: int) -> tuple[Array, Array]:
    """The start and the length of each stretch of keys that rise by `gap`."""
    first = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1] + gap))
    return first, np.diff(first, append=len(keys))


def places(counts: Array) -> Array:
    """Each item's place within its group, for consecutive groups of these lengths."""
    starts: Array = np.repeat(np.cumsum(counts) - counts, counts)
    return np.arange(len(starts)) - starts


def _steps(index: Array, size: int) -> Steps:
    rows, kept, moving = index
    bits = size.bit_length()  # with room to spare, so that no run carries into the next field
    keys = (((rows // WIDTH).astype(np.int64) << bits | kept) * WIDTH + rows % WIDTH) << bits
    keys |= moving
    keys.sort()
    first, cells = stretches(keys, 1)
    pieces = -(-cells // LONGEST)
    done = places(pieces) * LONGEST
    runs = np.repeat(keys[first], pieces) + done
    extra = np.minimum(np.repeat(cells, pieces) - done, LONGEST) - 1
    # A row that meets one kept row in several runs needs a step for each.
    layer = places(stretches(runs >> bits, 0)[1])
    heads, member = np.divmod(runs >> bits, WIDTH)
    first, counts = stretches(heads, 0)
    layers = np.maximum.reduceat(layer, first) + 1
    heads, low = np.repeat(heads[first], layers), (1 << bits) - 1
    slots = np.full((len(heads), 1 + WIDTH), blank(size), slot_type(size))
    slots[:, 0] = heads & low
    step = np.repeat(np.cumsum(layers) - layers, counts) + layer
    slots[step, 1 + member] = extra * size + (runs & low)
    return Steps((heads >> bits) * WIDTH, slots)


def _saves_loads(planes: list[Steps], size: int) -> bool:
    """A step loads a kept row and `WIDTH` windows, blank or not; a run by itself loads two rows."""
    runs = sum(np.count_nonzero(steps.slots[:, 1:] != blank(size)) for steps in planes)
    return bool(sum(steps.slots.size for steps in planes) < 2 * runs)


def bundled(index: Array, size: int) -> list[Steps] | None:
    """Each plane's steps; or None if neighbouring rows have too little in common to gain."""
    if 3 * size.bit_length() > 63:  # a sort key holds three rows
        return None
    every, orders, trials = 1 + index.shape[1] // SAMPLE, [], []
    for k, rows in enumerate(index):
        # On some of its bundles, try which of the other two planes is the better one to keep.
        sample = index[:, rows // WIDTH % every == rows[0] // WIDTH % every]
        options = [[k, kept, 3 - k - kept] for kept in range(3) if kept != k]
        tried = [(order, _steps(sample[order], size)) for order in options]
        order, trial = min(tried, key=lambda option: len(option[1].rows))
        orders.append(order)
        trials.append(trial)
    if not _saves_loads(trials, size):
        return None
    planes = trials if every == 1 else [_steps(index[order], size) for order in orders]
    return planes if _saves_loads(planes, size) else None
