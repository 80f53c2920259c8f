"""A GPU call that is replayed must give what it would have given afresh."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wirelap as wl
from tests.projection import oracle

replay = pytest.importorskip("wirelap.projection.backends.cuda.replay")

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

ROWS = torch.tensor([0, 3, 3, 1, 0, 3])


def summed(values):
    return values.new_zeros(4, *values.shape[1:]).index_add(0, ROWS.to(values.device), values)


@pytest.fixture
def index(device, monkeypatch):
    monkeypatch.setattr(replay, "RECORD_FIRST", False)
    return wl.PersistentIndex(ROWS, 4, 0).to(device)


def remembered(index):
    return index._plan.derived(replay._replays)


def test_each_signature_has_a_replay_of_its_own(index, device):
    views = [lambda x: x[:, :4], lambda x: x[:, 1:5], lambda x: x[:, :3], lambda x: x[:, ::2]]
    views += [lambda x: x[:, :4].double(), lambda x: x[:, :1].expand(6, 4)]
    found = []
    for view in 3 * views:
        values = view(torch.randn(6, 8, device=device))
        found.append((index.scatter(values), summed(values)))
    for actual, expected in found:  # Only now, since a replay must not reuse a result's memory.
        torch.testing.assert_close(actual, expected)
    assert sum(map(callable, remembered(index).values())) == len(views)


def test_a_tensor_that_was_given_twice_need_not_be_again(device):
    cells, size = oracle.staircase_index(3)
    plan = wl.PersistentIndex(cells, size).to(device)._plan
    x, y = torch.randn(2, 1, size, 4, device=device)
    wl.projection.backends.cuda.pair(plan, x, x)
    expected = wl.projection.backends.reference.pair(plan, x, y)
    torch.testing.assert_close(wl.projection.backends.cuda.pair(plan, x, y), expected)


def test_new_tuning_leaves_old_replays_whole(index, device, monkeypatch):
    values, tuning = torch.randn(6, 4, device=device), wl.projection.backends.cuda.tuning
    for depth in (128, 128, 2):
        sizes = tuning.Scatter(tuning.Slabs(0, 64, 8, depth), 2, 4, 4, 128)
        monkeypatch.setitem(tuning.SCATTER, ("narrow", False), sizes)
        torch.testing.assert_close(index.scatter(values), summed(values))


def test_replays_are_bounded_hold_no_input_and_go_with_the_plan(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST", 3)
    index = wl.PersistentIndex(ROWS, 4, 0).to(device)
    size = len(pickle.dumps(index))
    held = []
    for ticks in range(1, 8):
        frame = torch.rand(4, ticks, device=device)
        held += [weakref.ref(x.untyped_storage()) for x in (frame, index.gather(frame))]
        assert 0 < len(remembered(index)) <= 3
    del frame
    gc.collect()  # for the interpreter's cycles
    assert [ref() for ref in held] == [None] * 14
    assert len(pickle.dumps(index)) == pytest.approx(size, abs=16)
    rows = weakref.ref(index._plan.index)
    del index
    assert rows() is None  # at once, since a card's memory must not wait for the collector


def test_a_replay_frees_what_the_primitive_would(device):
    alive = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.clone:
                alive.append(weakref.ref(result))
                assert sum(ref() is not None for ref in alive) <= 2
            return result

    @replay.replayed
    def copies(x):
        for _ in range(5):
            x = x.clone()
        return x

    x = torch.rand(3)
    copies(x)
    with Watch():
        assert torch.equal(copies(x), x)
    assert len(alive) == 5


@pytest.mark.parametrize("primitive", [lambda x: x.new_empty(x.item()), lambda x: x.gt(0) and x])
def test_a_primitive_that_reads_its_data_is_refused(device, primitive):
    with pytest.raises(TypeError, match="cannot be replayed"):
        replay.replayed(primitive)(torch.tensor(2))


def test_threads_share_replays(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST", 2)
    doubled = replay.replayed(lambda x: x.clone().add_(x))  # The interpreter is not for threads.
    inputs = [torch.rand(1 + i % 3) for i in range(300)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(doubled, inputs)), [2 * x for x in inputs])
