"""Sweep the launch parameters of the Triton kernels."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from unittest.mock import patch

import torch

import wirelap as wl
from benchmarks import measure
from benchmarks.cases import Cases
from benchmarks.projection import index_of
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.tuning import Slabs, Sweep, Tile, Walk

# Key; chunks; pieces (0: the chunk); (lanes, columns, warps); unrollings.
SCATTERS = [
    (("wide", False), [2**17], [0], [(2, 256, 4), (8, 128, 8), (16, 64, 8)], [4, 8]),
    (
        ("narrow", False),
        [2**15, 2**16],
        [0],
        [(32, 4, 4), (32, 8, 8), (64, 4, 8), (32, 16, 16)],
        [8],
    ),
    (
        ("wide", True),
        [2**14],
        [128, 256, 512],
        [
            (64, 32, 32),
            (64, 32, 16),
            (32, 32, 16),
            (32, 64, 32),
            (32, 128, 32),
            (16, 128, 32),
            (16, 256, 32),
        ],
        [2, 4],
    ),
    (
        ("narrow", True),
        [2**13, 2**14, 2**15],
        [1024, 2048, 4096],
        [(128, 4, 4), (128, 4, 8), (128, 8, 16), (256, 4, 16), (64, 4, 4)],
        [8],
    ),
]


def candidates():
    """(table, key, value) for each setting to try, the present ones first."""
    for table in ("GATHER", "SCATTER", "PAIR"):
        yield from ((table, *item) for item in getattr(tuning, table).items())
    for tile in ((8, 128, 4), (32, 64, 4), (4, 256, 4), (16, 256, 8)):
        yield "GATHER", "wide", Tile(*tile)
    for tile in ((256, 4, 4), (512, 8, 8), (1024, 4, 8), (512, 4, 8), (512, 4, 16), (1024, 4, 4)):
        yield "GATHER", "narrow", Tile(*tile)
    for key, chunks, pieces, shapes, unrolls in SCATTERS:
        for chunk, piece, (lanes, columns, warps), unroll in product(
            chunks, pieces, shapes, unrolls
        ):
            slabs = Slabs(chunk, piece or chunk, lanes, 128 if key != ("narrow", True) else 64)
            yield "SCATTER", key, Sweep(slabs, columns, unroll, warps)
    for key, (rows, columns, warps), unroll in product(
        tuning.PAIR, ((4, 128, 4), (16, 128, 16), (16, 64, 8), (32, 32, 8)), (4, 8)
    ):
        yield "PAIR", key, Walk(rows, columns, unroll, warps)


@cache
def _index(detector):
    return index_of(detector)


def _calls(table, key, detector, ticks, device):
    """The calls that a setting governs."""
    layout = key[0] if table == "SCATTER" else key
    cases = Cases(*_index(detector), -1 if layout == "narrow" else -2, ticks, device)
    if table == "GATHER":
        jobs = [cases.gather(), cases.planes()]
    elif table == "PAIR":
        jobs = [cases.coincidence("sum" if key == "sum" else "amax")]
        x = cases.random(cases.size).requires_grad_()
        tracked = partial(jobs[0].ours, x)
        return [partial(jobs[0].ours, jobs[0].input), lambda: tracked().sum().backward()]
    elif key[1]:
        jobs = [cases.scatter("sum"), cases.scatter("amax")]
    else:
        values = cases.random(cases.cells)
        planes = [wl.PersistentIndex(rows, cases.size, cases.dim) for rows in cases.index]
        return [partial(plane.scatter, values) for plane in planes]
    return [partial(job.ours, job.input) for job in jobs]


def _try(candidate, detector, ticks, device, budget):
    table, key, value = candidate
    with patch.dict(getattr(tuning, table), {key: value}):
        calls = _calls(table, key, detector, ticks, device)
        for call in calls:
            call()
        return [measure.best(call, device, budget) for call in calls] if budget else []


def _compile(*args):
    _try(*args, budget=0)
    torch.cuda.empty_cache()


def sweep(detector, ticks, device, most=None):
    """Milliseconds for each setting; those of one key are listed fastest first."""
    chosen = list(dict.fromkeys(candidates()))[:most]
    if device == "cuda":  # Fill Triton's disk cache in parallel; then time alone.
        with ProcessPoolExecutor(8, get_context("spawn")) as pool:
            for task in [pool.submit(_compile, c, detector, ticks, device) for c in chosen]:
                task.exception()
    found = {}
    for table, key, value in chosen:
        times = _try((table, key, value), detector, ticks, device, 0.02)
        found.setdefault(f"{table} {key}", []).append([[round(1e3 * t, 3) for t in times], value])
    return {name: sorted(rows, key=lambda row: sum(row[0])) for name, rows in found.items()}
