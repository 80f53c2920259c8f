"""Sweep the launch parameters of the Triton kernels."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from unittest.mock import patch

import torch

import wirelap as wl
from benchmarks.parts import measure
from benchmarks.parts.cases import Cases
from benchmarks.projection import index_of
from wirelap.projection.backends.cuda import tuning
from wirelap.projection.backends.cuda.tuning import Gather, Pair, Scatter, Slabs

# Key; (wires, piece); (lanes, columns, warps, registers); unrollings.
SCATTERS = [
    (("wide", False), [(0, 2**17)], [(2, 256, 4, 128), (8, 128, 8, 64)], [4, 8]),
    (("narrow", False), [(0, 2**14), (0, 2**16)], [(32, 4, 4, 128), (32, 8, 8, 128)], [8]),
    (
        ("wide", True),
        [(10, 448), (12, 576), (14, 640), (16, 704)],
        [(32, 64, 16, 64), (32, 128, 32, 64)],
        [8],
    ),
    (("narrow", True), [(14, 1024), (20, 1536), (24, 1700)], [(128, 4, 4, 128)], [8]),
]


def candidates():
    """(table, key, value) for each setting to try, the present ones first."""
    for table in ("GATHER", "SCATTER", "PAIR"):
        yield from ((table, *item) for item in getattr(tuning, table).items())
    for tile in ((8, 128, 4), (32, 64, 4), (32, 128, 4), (16, 256, 8)):
        yield "GATHER", "wide", Gather(*tile)
    for tile in ((64, 16, 2), (256, 8, 4), (256, 16, 8), (1024, 4, 8)):
        yield "GATHER", "narrow", Gather(*tile)
    for key, pieces, shapes, unrolls in SCATTERS:
        depth = tuning.SCATTER[key].slabs.depth
        for piece, (lanes, columns, *rest), unroll in product(pieces, shapes, unrolls):
            yield "SCATTER", key, Scatter(Slabs(*piece, lanes, depth), columns, unroll, *rest)
    for key, (rows, columns, warps), unroll in product(
        tuning.PAIR, ((4, 128, 4), (16, 128, 16), (16, 64, 8), (32, 32, 8)), (4, 8)
    ):
        yield "PAIR", key, Pair(rows, columns, unroll, warps)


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
        jobs = [cases.scatter("sum"), cases.scatter("sum", mask="full")]
        tracked = jobs[0].input.detach().requires_grad_()
        jobs.append(
            replace(jobs[0], input=tracked, ours=partial(cases.proj.scatter, reduce="amax"))
        )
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
