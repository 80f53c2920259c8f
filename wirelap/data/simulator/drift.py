"""Drifting deposits to the wires, and sharing their charge between channels and ticks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training_simulation import SimulationConfig
from wirelap.data.simulator.deposits import Deposits
from wirelap.data.simulator.readout import MARGIN
from wirelap.geometry import CellMap

REACH = 3.5  # sigmas; the tails beyond are added to the outermost bins
_BLOCK = 2**18  # (deposit, wire, tick) entries at a time
_SAMPLES = 1024  # a sigma, in the table of the normal distribution
_SIGMAS = np.arange(-5 * _SAMPLES, 5 * _SAMPLES + 1) / _SAMPLES
_NORMAL = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in _SIGMAS], np.float32)


class Arrivals(NamedTuple):
    """The deposits that reach one face in view, as they arrive."""

    face: int
    deposits: Deposits


def drift(deposits: Deposits, cells: CellMap, config: SimulationConfig) -> Iterator[Arrivals]:
    """Each deposit goes to the W plane of the nearest face whose drift volume holds it."""
    distances, owners = np.full(len(deposits.times), np.inf), np.zeros(len(deposits.times), int)
    for index, face in enumerate(cells.layout):
        depth = face.side * (deposits.points[:, face.axis] - face.depths[2])
        inside = face.holds(*deposits.points[:, face.axes].T)
        nearer = inside & (depth >= 0) & (depth <= config.drift_length) & (depth < distances)
        distances[nearer], owners[nearer] = depth[nearer], index
    durations = distances / config.drift_speed
    ticks = (deposits.times + durations) / config.tick
    in_view = (ticks > -MARGIN) & (ticks < config.ticks + MARGIN)
    diffusion = (config.longitudinal_diffusion, config.transverse_diffusion)
    for owner in np.unique(owners[in_view]):
        chosen = in_view & (owners == owner)
        start, duration = deposits.where(chosen), durations[chosen]
        end = start._replace(
            times=start.times + duration,
            electrons=start.electrons * np.exp(-duration / config.lifetime),
            sigmas=np.sqrt(start.sigmas**2 + 2 * np.outer(duration, diffusion)),
        )
        yield Arrivals(int(owner), end)


def share_below(z: NDArray[np.floating]) -> NDArray[np.float32]:
    """The share of a cloud that lies below `z` sigmas."""
    z = np.where(abs(z) > REACH, np.copysign(5, z), z)
    below: NDArray[np.float32] = _NORMAL[((z + 5) * _SAMPLES + 0.5).astype(np.intp)]
    return below


def shares(
    edges: NDArray[np.floating], means: NDArray[np.floating], sigmas: NDArray[np.floating]
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """`(n, K)` bins near each of n Gaussians, and its share in each. What misses all is lost."""
    first = edges.searchsorted(means - REACH * sigmas, "right") - 1
    last = edges.searchsorted(means + REACH * sigmas, "right") - 1
    bins = first[:, None] + np.arange((last - first).max() + 2)
    z = (edges.take(bins, mode="clip") - means[:, None]) / np.maximum(sigmas, 1e-9)[:, None]
    return bins[:, :-1].clip(0, len(edges) - 2), np.diff(share_below(z))


def splat(
    out: NDArray[np.float32],
    arrivals: Arrivals,
    plane: int,
    cells: CellMap,
    config: SimulationConfig,
    spread: float = 0.0,
) -> None:
    """Add one plane's electrons to `out`, `(1 or 2, C, ticks + 2 * MARGIN)`.

    A second layer takes the electrons times their track's angle. `spread` widens each cloud by
    that many pitches.
    """
    face = cells.layout[arrivals.face]
    strips, wire_rows = face.planes[plane], cells.wire_rows(arrivals.face, plane)
    tick_edges = np.arange(-MARGIN, config.ticks + MARGIN + 1) * config.tick
    sigmas = np.hypot(arrivals.deposits.sigmas, (0, spread * strips.pitch))
    sigmas[:, 0] /= config.drift_speed
    spans = 2 + 2 * REACH * sigmas.max(axis=0) / (config.tick, strips.pitch)
    block = max(1, int(_BLOCK / spans.prod()))
    for start in range(0, len(sigmas), block):
        part = slice(start, start + block)
        times, electrons, points, _, directions, _ = arrivals.deposits.where(part)
        flat = points[:, face.axes]
        ticks, in_tick = shares(tick_edges, times, sigmas[part, 0])
        strip, in_strip = shares(strips.edges, flat @ strips.direction, sigmas[part, 1])
        rows = wire_rows[strips.wire_in(strip, (flat @ strips.along)[:, None])]
        pixels = (rows[:, :, None] * out.shape[-1] + ticks[:, None, :]).ravel()
        across = directions[:, face.axes] @ strips.direction
        angles = np.degrees(np.arctan2(abs(directions[:, face.axis]), abs(across)))
        for layer, weights in zip(out, (electrons, electrons * angles), strict=False):
            on_strip = in_strip * weights.astype(np.float32)[:, None]
            np.add.at(layer.reshape(-1), pixels, (on_strip[:, :, None] * in_tick[:, None]).ravel())
