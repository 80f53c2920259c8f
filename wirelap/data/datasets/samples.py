"""`Sample`, which a network trains on, and how frames become it.

The datasets and `Run.predict` both prepare their frames here, so that a network is applied to what
it was trained on.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training import DataConfig
from wirelap.data.frame import Frame
from wirelap.errors import InputError


class Sample(NamedTuple):
    """One event on one anode, on T rebinned ticks. A DataLoader stacks these into tensors.

    Attributes:
        frame: `(tags, C, T)` float32, the scaled inputs; zero where they are not live.
        signal: `(1, C, T)` bool, where the truth is above the threshold.
        live: `(1, C, T)` bool; false on dead channels and on padding.
        angle: `(1, C, T)`, the track's angle in degrees on signal pixels; empty if unknown.
        name: the file and the event, for messages.
        anode: the ident of the anode whose map the rows follow, as text.
    """

    frame: NDArray[np.float32]
    signal: NDArray[np.bool_]
    live: NDArray[np.bool_]
    angle: NDArray[np.float32]
    name: str
    anode: str = ""


def on_ticks(frame: Frame, ticks: range) -> Frame:
    """The frame cut, or padded with zeros, to a range of absolute ticks."""
    length = frame.data.shape[-1]
    if (frame.first_tick, length) == (ticks.start, len(ticks)):
        return frame
    start = max(ticks.start, frame.first_tick)
    stop = max(start, min(ticks.stop, frame.first_tick + length))
    target = slice(start - ticks.start, stop - ticks.start)
    source = slice(start - frame.first_tick, stop - frame.first_tick)
    data = np.zeros((*frame.data.shape[:-1], len(ticks)), np.float32)
    dead = np.zeros(data.shape[-2:], bool)
    data[..., target], dead[:, target] = frame.data[..., source], frame.dead[:, source]
    return replace(frame, data=data, dead=dead, first_tick=ticks.start)


def rebinned(frame: Frame, config: DataConfig) -> Frame:
    """The frame in the config's window, with each `rebin` ticks averaged.

    Bins are counted from the window's start, or else from tick 0, so that frames which start at
    different ticks still share their bins. `first_tick` of the result counts bins.
    """
    if config.ticks:
        frame = replace(on_ticks(frame, range(*config.ticks)), first_tick=0)
    return frame.rebinned(config.rebin)


def check_finite(frame: Frame) -> None:
    """Refuse NaN and infinity in a `(tags, C, T)` frame, except on dead channels."""
    for layer, row, _ in np.argwhere(~np.isfinite(frame.data) & ~frame.dead)[:1]:
        raise InputError(
            f"event {frame.ident}: tag {frame.tags[layer]!r} holds NaN or infinity "
            f"on channel {frame.channel_ids[row]}"
        )


def scaled(inputs: Frame, live: NDArray[np.bool_], config: DataConfig) -> NDArray[np.float32]:
    """What the network is given of rebinned inputs."""
    frame = np.where(live, inputs.data, np.float32(0))
    frame /= config.scale
    return frame


def make_sample(
    inputs: Frame, truth: Frame, dead: NDArray[np.bool_], config: DataConfig, name: str, anode: str
) -> Sample:
    """Pair rebinned frames on the inputs' ticks; `dead` is `(C,)`, the map's dead channels.

    The truth's tags are the charge and, if there is a second, the charge times the track's angle.
    """
    window = inputs if inputs.data.size else truth
    ticks = range(window.first_tick, window.first_tick + max(window.data.shape[-1], 1))
    inputs, truth = on_ticks(inputs, ticks), on_ticks(truth, ticks)
    live = ~(inputs.dead | truth.dead | dead[:, None])
    signal = truth.data[:1] > config.threshold
    weighted = truth.data[1:]
    angle = np.divide(weighted, truth.data[:1], out=np.zeros_like(weighted), where=signal)
    return Sample(scaled(inputs, live, config), signal, live[None], angle, name, anode)
