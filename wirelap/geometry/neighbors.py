"""The edges between cells whose three wires are close, for `CellMap.neighbors`.

A map's cells are sorted by face, then U, V and W wire. So a cell's neighbours are found by three
searches for a range: the U wires near its own, on each of those the crossings with a V wire near
its own, and in each of those the cells with a W wire near its own. The work follows the edges.
"""

from numbers import Integral

import numpy as np

from wirelap.errors import InputError
from wirelap.geometry.wires import Ints, ranges
from wirelap.memory import check_memory

_BLOCK = 1 << 16  # edges at a time, which stay in the cache
_SAMPLES = 16  # cells, from which the number of edges is estimated
_BYTES_AN_EDGE = 24


def find_neighbors(face: Ints, wires: Ints, reach: int) -> Ints:
    """(2, E) int64, sorted: cells of one face whose (3, N) `wires` differ by `reach` at most."""
    if not isinstance(reach, Integral) or reach < 0:
        raise InputError(f"wires must be a whole number, at least 0, not {reach!r:.40}")
    if not len(face):
        return np.empty((2, 0), np.int64)
    spans = (wires.max(axis=1).astype(np.int64) + 1).tolist()
    reach = min(int(reach), max(spans))
    # The distinct (face, U), (face, U, V) and (face, U, V, W), each as one sorted integer.
    levels, key = [], face.astype(np.int64)
    for wire, span in zip(wires, spans, strict=True):
        key = key * span + wire
        levels.append(key[np.diff(key, prepend=-1) != 0])

    def edges_from(source: Ints) -> Ints:
        start = face[source].astype(np.int64)
        for wire, span, level in zip(wires, spans, levels, strict=True):
            own, base = wire[source], start * span
            first = level.searchsorted(base + np.maximum(own - reach, 0))
            stop = level.searchsorted(base + np.minimum(own + reach + 1, span))
            which, found = ranges(first, stop)
            source, start = source[which], level[found]
        return np.stack([source, found], dtype=np.int32).compress(source != found, axis=1)

    samples = np.linspace(0, len(face), _SAMPLES, endpoint=False) + len(face) / (2 * _SAMPLES)
    each = np.mean([edges_from(cell).shape[1] for cell in samples.astype(np.int64)[:, None]])
    count = float(each * len(face))
    check_memory(count * _BYTES_AN_EDGE, f"a graph of about {count:,.0f} edges")
    step = int(_BLOCK / (each + 1)) + 1
    blocks = np.split(np.arange(len(face)), range(step, len(face), step))
    return np.concatenate([edges_from(block) for block in blocks], axis=1, dtype=np.int64)
