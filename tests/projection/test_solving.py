"""The charge solver's primitives, in Numba and in plain torch, against NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wirelap.projection.backends import solving
from wirelap.projection.backends.cpu import solving as compiled

pytestmark = pytest.mark.parametrize("backend", [compiled, solving], ids=["cpu", "torch"])
SEEDS = st.integers(0, 2**16)


def indices(random, size, shape):
    return torch.from_numpy(random.integers(size, size=shape, dtype=np.int32))


@given(SEEDS, st.integers(0, 40), st.sampled_from([(3, 3), (0, 1), (1, 3)]))
def test_rescale_mix_and_pick(backend, seed, count, planes):
    random = np.random.default_rng(seed)
    values, factors = (torch.from_numpy(random.random(n, np.float32)) for n in (count, 9))
    sources, targets = (indices(random, 9, (k, count)) for k in planes)
    expected = values.numpy() * factors.numpy()[sources.numpy()].prod(axis=0)
    sums = backend.rescale(values, factors, [*sources], [*targets], 9)
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    np.testing.assert_allclose(sums, sum(np.bincount(t, expected, 9) for t in targets), atol=1e-4)

    before, after = indices(random, 9, (2, 9))
    mixed = backend.mix(factors, before, after, 0.5, 0.25)
    torch.testing.assert_close(mixed, factors / 2 + (factors[before] + factors[after]) / 4)
    assert torch.equal(backend.pick(factors.view(3, 3), targets[0]), factors[targets[0]])
    assert backend.chosen(factors > 0.5).tolist() == [k for k in range(9) if factors[k] > 0.5]


@given(st.sets(st.integers(0, 40)), st.integers(1, 7))
def test_links(backend, keys, stride):
    keys = sorted(keys)
    found = backend.links(torch.tensor(keys, dtype=torch.int64), stride)
    for links, step in zip(found, (-stride, stride), strict=True):
        places = [keys.index(key + step) if key + step in keys else len(keys) for key in keys]
        assert links.tolist() == [*places, len(keys)]


@given(SEEDS, st.integers(-60, 3), st.integers(1, 5), st.integers(1, 40))
def test_rebin_above(backend, seed, lead, factor, columns):
    random = np.random.default_rng(seed)
    frame = random.choice(
        np.float32([0, -1, 1, 3, 7, np.nan]), (3, 90), p=[0.3, 0.1, 0.1, 0.2, 0.29, 0.01]
    )
    frame[0, 10:] = 0
    sums, gaps = torch.zeros(3, columns), torch.ones(3, columns, dtype=torch.bool)
    backend.rebin_above(torch.from_numpy(frame), lead, factor, 1.0, sums, gaps)
    ticks = np.arange(columns * factor).reshape(columns, factor) - lead
    values = np.where((ticks >= 0) & (ticks < 90), frame[:, ticks.clip(0, 89)], 0)
    values[values <= 1] = 0
    np.testing.assert_array_equal(sums, values.sum(axis=2))
    np.testing.assert_array_equal(gaps, (values == 0).any(axis=2))
