from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import wirelap as wl
from wirelap.configs.training import DataConfig, TrainingConfig
from wirelap.data.anodes import Anodes
from wirelap.geometry import Detector
from wirelap.models import prediction
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.networks import KINDS, PlaneUNet, reach_of


def anode_map(anode, width):
    anodes = [{"ident": ident} for ident in (0, 2, 1)]
    keys = {"height": 30.0, "width": width, "dead_channels": [2], "anodes": anodes}
    return Detector(wl.DetectorConfig(extends="toy", **keys)).build(anode)


MAPS = [anode_map(0, 20.0), anode_map(1, 30.0), anode_map(2, 20.0)]
IDS = np.concatenate([cells.channel_ids for cells in MAPS[:2]])


def networks_of(own=None, kept=None, **model):
    config = TrainingConfig(model={"width": 2, "depth": 1} | model)
    return AnodeNetworks(Anodes.of_maps(MAPS), config, own, kept).eval()


class Counting(nn.Module):
    """With buffers that are learnt in place, learnt by replacement, random, and the map's."""

    def __init__(self, cells, tags):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm2d(tags), nn.Conv2d(tags, 1, 1)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("random", torch.randn(()))
        self.register_buffer("ids", torch.tensor(cells.channel_ids).float()[:, None])

    def forward(self, frame):
        self.calls = self.calls + 1
        return self.layer(self.norm(frame)) + self.random + self.ids


def test_anodes_share_what_is_learnt_and_keep_what_describes_their_map():
    networks = networks_of(Counting, kept=1).train()
    networks.first.random += 1  # as a checkpoint might
    for anode in "1012021":
        networks({anode: torch.randn(1, 2, len(MAPS[int(anode)].planes), 3)})
    for anode, cells in zip("012", MAPS, strict=True):
        network = networks.on(anode)
        assert network.calls == network.norm.num_batches_tracked == 7
        assert network.random == networks.first.random
        assert network.layer.weight is networks.first.layer.weight
        assert network.ids[:, 0].tolist() == cells.channel_ids.tolist()
    assert not networks.eval().on("1").norm.training


def test_a_parameter_whose_shape_follows_the_map_is_named():
    networks = networks_of(lambda cells, tags: nn.Linear(len(cells), 1))
    networks.on("2")
    with pytest.raises(
        wl.InputError, match=r"Linear: its parameter weight .* on 1, so they cannot"
    ):
        networks.on("1")


shared = cache(networks_of)


@given(st.integers(-9, 9), st.integers(1, 20), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_predict_puts_each_anodes_result_on_the_frames_own_rows_and_ticks(
    first, length, rebin, windowed, seed
):
    networks, random = shared(kind="unet"), np.random.default_rng(seed)
    config = DataConfig(inputs=["a", "b"], rebin=rebin, scale=2, ticks=(1, 8) if windowed else None)
    ids = random.permutation([*IDS[1:], 9999])
    data = random.normal(size=(3, len(ids), length)).astype(np.float32)
    dead = random.random(data.shape[1:]) < 0.05
    frame = wl.Frame(4, data, ids, dead, 250.0, 400.0, first, ("b1", "other", "a1"))
    result = prediction.predict(networks, config, frame)

    end, expected = first + length, np.zeros(dead.shape)
    spans = [(first, min(end, 1)), (1, 8), (max(first, 8), end)]
    spans = spans if windowed else [(first // rebin * rebin, end)]
    for anode, cells in zip("01", MAPS, strict=False):
        rows = [(row, list(ids).index(i)) for row, i in enumerate(cells.channel_ids) if i in ids]
        ours, theirs = np.array(rows).T
        for start, stop in spans:
            if not (ticks := range(max(start, first), min(stop, end))):
                continue
            means = np.zeros((2, len(cells.planes), -((start - stop) // rebin)), np.float32)
            live = np.ones(means.shape[1:], bool) & ~cells.dead[:, None]
            for tick in ticks:
                means[:, ours, (tick - start) // rebin] += data[::-2, theirs, tick - first] / rebin
                live[ours, (tick - start) // rebin] &= ~dead[theirs, tick - first]
            with torch.no_grad():
                found = networks.on(anode)(torch.from_numpy(means * live / 2)[None]).sigmoid()[0, 0]
            for tick in ticks:
                expected[theirs, tick - first] = found[ours, (tick - start) // rebin]
    np.testing.assert_allclose(result.data, expected, atol=1e-6)
    assert (result.tags, result.ident, result.first_tick, result.time) == (("roi",), 4, first, 250)
    assert result.channel_ids is ids and result.dead is dead


@pytest.mark.parametrize(("kind", "depth"), [*((kind, 1) for kind in KINDS), ("unet", 3)])
def test_overlapping_windows_give_what_the_whole_frame_does(monkeypatch, kind, depth):
    networks, lengths = networks_of(kind=kind, depth=depth), []
    frame = np.random.default_rng(0).normal(size=(2, len(MAPS[0].planes), 601)).astype(np.float32)
    whole = prediction.probabilities(networks, "0", frame)
    monkeypatch.setattr(prediction, "WINDOW", 16)
    networks.first.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[-1]))
    np.testing.assert_allclose(prediction.probabilities(networks, "0", frame), whole, atol=1e-6)
    assert len(lengths) > 2 and max(lengths) < 400


@pytest.mark.parametrize("depth", range(4))
def test_a_unets_reach_is_that_of_its_gradient(depth):
    network, reached = PlaneUNet(MAPS[0], 1, 2, depth), []
    frame = torch.randn(1, 1, len(MAPS[0].planes), 128, requires_grad=True)
    logits = network(frame)
    for tick in range(64, 72):
        (gradient,) = torch.autograd.grad(logits[..., tick].sum(), frame, retain_graph=True)
        reached.append((gradient.nonzero()[:, 3] - tick).abs().max())
    assert max(reached) == reach_of(network)


def test_a_users_class_goes_through_whole_unless_it_tells_its_reach(monkeypatch):
    class Centred(PlaneUNet):
        def forward(self, frame):
            lengths.append(frame.shape[-1])
            return super().forward(frame - frame.mean())

    monkeypatch.setattr(prediction, "WINDOW", 16)
    networks, lengths = networks_of(lambda cells, tags: Centred(cells, tags, 1, 0)), []
    frame = np.ones((2, len(MAPS[0].planes), 40), np.float32)
    prediction.probabilities(networks, "0", frame)
    networks.first.reach = 2
    prediction.probabilities(networks, "0", frame)
    assert lengths == [40, 20, 24, 12]


def test_frames_that_the_run_cannot_take_are_refused_and_an_empty_one_is_empty():
    networks, config = shared(kind="unet"), DataConfig(inputs=["a", "b"])
    data = np.ones((2, len(IDS), 8), np.float32)
    frame = wl.Frame(0, data, IDS, data[0] < 0, tags=("a", "b"))
    for wrong, message in (
        (replace(frame, tags=("a", "c")), r"takes the tags \['a', 'b'\], and the frame has"),
        (frame.rebinned(4), "already rebinned"),
        (replace(frame, channel_ids=IDS + 9999), "no channel in common"),
    ):
        with pytest.raises(wl.InputError, match=message):
            prediction.predict(networks, config, wrong)
    empty = wl.Frame(0, data[:, :0, :0], IDS[:0], frame.dead[:0, :0], tags=("a", "b"))
    assert prediction.predict(networks, config, empty).data.shape == (0, 0)
