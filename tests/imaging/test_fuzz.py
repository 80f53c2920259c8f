"""Lists of hits, of pairs and of triples, in any container: the right answer, or an InputError."""

import itertools
import random
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import torch

import wirelap as wl
from tests.fuzzing import PLANES, trials

pytestmark = pytest.mark.filterwarnings("error")
CELLS = wl.build(wl.DetectorConfig(height=30.0, width=20.0, wrapped=True, planes=PLANES))
TRIPLES = {tuple(rows): cell for cell, rows in enumerate(CELLS.cells_chans.T.tolist())}
WHOLE = [-1, -2, 255, 2**31, 2**32 + 1, 2**53 + 1, 2**62, 2**63 - 1, -(2**63), 2**64 - 1, 10**30]
ODD = [*WHOLE, 0.5, 1e-320, 1e-200, 1e38, 1e200, -1e308, np.nan, np.inf, None, "1", 1j, [1, 2]]


def frozen(values):
    (array := np.array(values)).flags.writeable = False
    return array


CONTAINERS = [
    *[list, tuple, np.array, torch.tensor, frozen],
    lambda values: np.array(values[::-1])[::-1],
    lambda values: (array := np.array(values)).astype(array.dtype.newbyteorder()),
    lambda values: np.array(values, np.uint64) if isinstance(values[0], int) else values,
    lambda values: (
        torch.tensor(values, dtype=torch.uint16) if isinstance(values[0], int) else values
    ),
]


def spoiled(lists, rng, odd=ODD):
    """The lists in drawn containers, one of them perhaps with an odd entry; and their values."""
    if rng.random() < 0.7:
        victim = rng.choice(lists)
        victim[rng.randrange(len(victim))] = rng.choice(odd)
    given = []
    for values in lists:
        with suppress(TypeError, ValueError, RuntimeError, OverflowError, Warning):
            values = rng.choice(CONTAINERS)(values)
        given.append(values)
    return given, [x.tolist() if hasattr(x, "tolist") else x for x in given]


def exact_points(ids, times, widths):
    t, w = ([Fraction(x) for x in values] for values in (times, widths))
    rows = [CELLS.channel_ids.tolist().index(channel) for channel in ids]
    return sorted(
        (TRIPLES[triple], *hits)
        for hits in itertools.permutations(range(len(ids)), 3)
        if (triple := tuple(rows[hit] for hit in hits)) in TRIPLES
        and all(
            (t[a] - t[b]) ** 2 <= 4 * (w[a] ** 2 + w[b] ** 2)
            for a, b in itertools.combinations(hits, 2)
        )
    )


@trials(300, 20_000)
def test_match_hits(count):
    points = 0
    for seed in range(count):
        rng = random.Random(seed)
        ids = CELLS.channel_ids[CELLS.cells_chans[:, rng.sample(range(len(CELLS)), 2)]].ravel()
        unit = rng.choice([1, 1, 1e-9, 1e9, 1e170])
        times, widths = ([unit * rng.uniform(0, most) for _ in ids] for most in (4, 1))
        if seed % 5 == 0:  # a clock's ticks
            start = rng.choice([0, 2**40, 2**60])
            times, widths = [start + rng.randrange(5) for _ in ids], [1] * len(ids)
        given, values = spoiled([ids.tolist(), times, widths], rng)
        try:
            found = wl.match_hits(CELLS, *given)
        except wl.InputError as error:
            assert any(word in str(error) for word in ("channel", "time", "width"))
            continue
        ours = sorted(map(tuple, torch.vstack([found.cell, found.hits]).T.tolist()))
        assert ours == exact_points(*values), f"seed {seed}"
        assert found.time.isfinite().all() and found.chi2.isfinite().all(), f"seed {seed}"
        points += len(ours)
    assert points > count // 10


@trials(300, 20_000)
def test_find_triples_and_pairs(count):
    lit = torch.rand(2, len(CELLS.planes), 3, generator=torch.Generator().manual_seed(0)) < 0.7
    active = wl.Projector(CELLS).active(lit)
    listed = torch.stack([active.cell, active.tick, active.batch], 1).tolist()
    pairs = {tuple(pair): number for number, pair in enumerate(listed)}
    for table, find, odd in (
        (TRIPLES, lambda *rows: CELLS.find(rows), ODD),
        (pairs, active.find, ODD),
    ):
        answered = 0
        for seed in range(count):
            rng = random.Random(seed)
            given, values = spoiled(
                [*map(list, zip(*rng.sample([*table], 4), strict=True))], rng, odd
            )
            with suppress(wl.InputError):
                found = find(*given).tolist()
                assert found == [table.get(k, -1) for k in zip(*values, strict=True)], seed
                answered += 1
        assert answered > count // 10
