"""Applying a trained network to an event of any length, on any of its detector's anodes.

`Run.predict` and `wirelap evaluate` call this. Each anode's rows are prepared as the datasets
prepare them, and the probabilities are put back on the event's own rows and ticks.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from wirelap.configs.training import DataConfig
from wirelap.data import Frame
from wirelap.data.datasets.samples import check_finite, on_ticks, scaled
from wirelap.data.frames.events import matching
from wirelap.errors import InputError
from wirelap.geometry.rows import rows_of
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.networks import reach_of

ROI = "roi"  # the tag of the probabilities
WINDOW = 2048  # rebinned ticks, apart from the overlap; a power of two


def probabilities(
    networks: AnodeNetworks, anode: str, frame: NDArray[np.float32]
) -> NDArray[np.float32]:
    """`(C, T)`, from one anode's prepared inputs `(tags, C, T)`.

    A long frame goes through in windows that overlap by the network's reach, if that is known.
    """
    length, reach = frame.shape[-1], reach_of(networks.first)
    # Windows start at multiples of a power of two, so strides fall where they do on the whole.
    overlap = length if reach is None else 1 << reach.bit_length()
    step = max(WINDOW, 4 * overlap)
    result = np.empty(frame.shape[1:], np.float32)
    device = next(networks.parameters()).device
    for start in range(0, length, step):
        first = max(start - overlap, 0)
        window = torch.from_numpy(frame[None, ..., first : start + step + overlap])
        with torch.no_grad():
            logits = networks({anode: window.to(device)})[anode]
        kept = logits[0, 0, :, start - first :][:, :step]
        result[:, start : start + step] = kept.float().sigmoid().cpu().numpy()
    if np.isnan(result).any():
        raise InputError("the network gives NaN")
    return result


def predict(networks: AnodeNetworks, config: DataConfig, frame: Frame) -> Frame:
    """The probability of signal at each of the frame's rows and ticks; 0 on rows of no anode."""
    inputs, anodes = _inputs(frame, config), networks.anodes
    present = anodes.holding(frame.channel_ids)
    if len(frame.channel_ids) and not present:
        known, ids = anodes.channel_ids(), frame.channel_ids
        raise InputError(
            f"no channel in common with the run's detector: event {frame.ident} has IDs "
            f"{ids.min()} to {ids.max()}, and the detector {known[0]} to {known[-1]}"
        )
    result = np.zeros(frame.dead.shape, np.float32)
    own = range(frame.first_tick, frame.first_tick + frame.data.shape[-1])
    for anode in present:
        channel_ids, dead = anodes.rows[anode]
        on_anode, rows = inputs.on_rows(channel_ids), rows_of(frame.channel_ids, channel_ids)
        for ticks in _stretches(own, config):
            small = replace(on_ticks(on_anode, ticks), first_tick=0).rebinned(config.rebin)
            check_finite(small)
            prepared = scaled(small, ~(small.dead | dead[:, None]), config)
            found = probabilities(networks, anode, prepared)[rows >= 0].repeat(config.rebin, axis=1)
            start, stop = max(ticks.start, own.start), min(ticks.stop, own.stop)
            place = rows[rows >= 0], slice(start - own.start, stop - own.start)
            # A channel may serve two anodes, and is signal if it is so for either.
            result[place] = np.maximum(
                result[place], found[:, start - ticks.start : stop - ticks.start]
            )
    return replace(frame, data=result, tags=(ROI,))


def _inputs(frame: Frame, config: DataConfig) -> Frame:
    """The tags that the network was trained on, in their order."""
    if frame.rebin != 1:
        raise InputError("the frame is already rebinned; give it as it was read")
    names = [matching(tag, frame.tags) for tag in config.inputs]
    if any(len(found) != 1 for found in names):
        raise InputError(
            f"the run takes the tags {list(config.inputs)}, and the frame has {list(frame.tags)}; "
            "read it with `read_frames(path, run.config.data.inputs)`"
        )
    layers = frame.data.reshape(len(frame.tags), *frame.dead.shape)
    chosen = [frame.tags.index(name) for (name,) in names]
    data = layers[: len(chosen)] if chosen == list(range(len(chosen))) else layers[chosen]
    return replace(frame, data=data.astype(np.float32, copy=False), tags=config.inputs)


def _stretches(own: range, config: DataConfig) -> list[range]:
    """The runs of ticks that go through the network, each rebinned from its own start.

    A config's `ticks` are one, just as in training. The frame's ticks before and after are others.
    """
    if config.ticks is None:
        stretches = [range(own.start - own.start % config.rebin, own.stop)]
    else:
        first, end = config.ticks
        before, after = range(own.start, min(first, own.stop)), range(max(end, own.start), own.stop)
        stretches = [before, range(first, end), after]
    return [ticks for ticks in stretches if max(ticks.start, own.start) < min(ticks.stop, own.stop)]
