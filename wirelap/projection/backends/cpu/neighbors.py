"""`near`: one of the four steps by which `ActiveCells.neighbors` finds the edges between pairs.

The sorted pairs are a tree: a tick has U wires, a U wire has V wires, and a V wire has W wires. Two
nodes are near only if their parents are, so a step turns the edges of one level into the next's.
For each child, and each neighbour of its parent, the children of that neighbour whose wire numbers
(or ticks) are within reach are one range. The kernel runs twice: it counts the edges, and then
writes them.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import Admit
from wirelap.projection.backends.compiling import helper, kernel
from wirelap.projection.backends.cpu import threads
from wirelap.projection.backends.cpu.loads import item
from wirelap.projection.backends.cpu.memory import Array


@helper
def _first_from(values: Array, first: int, stop: int, least: int) -> int:
    """The first of the ascending `values[first:stop]` that is at least `least`, or `stop`."""
    lowest: int = item(values, first)
    if item(values, stop - 1) - lowest == stop - 1 - first:  # With no gaps, no search is needed.
        return min(max(first + least - lowest, first), stop)
    while first < stop:
        middle = (first + stop) >> 1
        first, stop = (middle + 1, stop) if item(values, middle) < least else (first, middle)
    return first


@cache
def _linker(writes: bool) -> Any:
    def link(
        task: tuple[int, int],
        tree: tuple[Array, ...],
        reach: int,
        loops: bool,
        bounds: Array,
        out: Array,
    ) -> None:
        """Count each child's edges into `bounds[1:]`; or, given their running sum, list them."""
        parents, values, first_child, first_edge, targets = tree
        for i in range(*task):
            at, value = bounds[i] if writes else 0, values[i]
            for edge in range(first_edge[parents[i]], first_edge[parents[i] + 1]):
                other = item(targets, edge)
                first, stop = item(first_child, other), item(first_child, other + 1)
                low = _first_from(values, first, stop, value - reach)
                high = max(low, _first_from(values, first, stop, value + reach + 1))
                if not writes:
                    at += high - low - (not loops and low <= i < high)
                for j in range(low, high if writes else low):
                    if loops or j != i:
                        out[0, at], out[1, at], at = i, j, at + 1
            if not writes:
                bounds[i + 1] = at

    return kernel(link, writes)


def near(
    edges: Tensor, parents: Tensor, values: Tensor, reach: int, loops: bool, admit: Admit
) -> Tensor:
    (sources, targets), owners = edges.numpy(), parents.numpy()
    nodes = np.arange(owners[-1] + 2)
    tree = owners, values.numpy(), owners.searchsorted(nodes), sources.searchsorted(nodes), targets
    tasks = threads.ranges(len(owners), threads.threads_for(32 * len(owners)))
    bounds = np.zeros(len(owners) + 1, np.int64)
    threads.run(_linker(False), tasks, tree, reach, loops, bounds, np.empty((2, 0), np.int64))
    admit(total := int(np.cumsum(bounds, out=bounds)[-1]))
    out = np.empty((2, total), np.int64)
    threads.run(_linker(True), tasks, tree, reach, loops, bounds, out)
    return torch.from_numpy(out)
