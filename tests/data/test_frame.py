from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wirelap as wl


def frame(ident=3, ticks=5, first_tick=40):
    random = np.random.default_rng(ident)
    data = random.random((2, 5, ticks), np.float32)
    dead = random.random((5, ticks)) < 0.4
    return wl.Frame(
        ident, data, np.array([9, 2, 3, 7, 4]), dead, -250.0, 512.0, first_tick, ("a", "b")
    )


@given(ticks=st.integers(1, 30), first=st.integers(-20, 20), factor=st.integers(1, 40))
def test_rebinning_averages_absolute_ticks(ticks, first, factor):
    old = frame(ticks=ticks, first_tick=first)
    new = old.rebinned(factor)
    bins = (first + np.arange(ticks)) // factor
    member = bins[:, None] == np.unique(bins)
    assert (new.first_tick, new.tick, new.time) == (bins[0], 512 * factor, old.time)
    np.testing.assert_allclose(new.data, old.data @ member / factor, rtol=1e-5)
    np.testing.assert_array_equal(new.dead, old.dead @ member)


@given(first=st.integers(-20, 20), factors=st.tuples(st.integers(1, 5), st.integers(1, 5)))
def test_a_rebinned_column_lies_at_the_middle_of_its_ticks(first, factors):
    factor = factors[0] * factors[1]
    old = frame(ticks=3 * factor, first_tick=first * factor)
    new = old.rebinned(factors[0]).rebinned(factors[1])
    np.testing.assert_allclose(new.drift_times, old.drift_times.reshape(3, -1).mean(1), atol=1e-9)


@pytest.mark.parametrize(("time", "start"), [(0, 0), (36_000.0, 0), (-50_000.0, -50)])
def test_only_a_negative_start_time_counts_as_drift(time, start):
    times = replace(frame(ticks=2), time=time).drift_times
    np.testing.assert_allclose(times, [start + 40 * 0.512, start + 41 * 0.512])


def test_a_frame_moves_to_other_rows():
    old = frame()
    new = old.on_rows([4, 5, 9])
    assert new.channel_ids.tolist() == [4, 5, 9] and new.absent == (5,)
    np.testing.assert_array_equal(new.data[:, [0, 2]], old.data[:, [4, 0]])
    np.testing.assert_array_equal(new.dead[[0, 2]], old.dead[[4, 0]])
    assert not new.data[:, 1].any() and not new.dead[1].any()


def test_the_repr_is_one_short_line():
    assert repr(frame()) == "Frame(event 3, tags=('a', 'b'), channels=5, ticks 40 to 45 of 512 ns)"
