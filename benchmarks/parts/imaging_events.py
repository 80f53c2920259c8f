"""Made-up events with curved tracks, showers and small deposits, for `benchmarks/imaging.py`."""

import tempfile
from pathlib import Path

import numpy as np

from wirelap.data.simulator import SimulationConfig, Simulator

DRIFT_SPEED = 1.6  # mm/µs
KINDS = ("curved", "specks", "shower", "cosmic")


def _unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def _track(random, start, direction, length, scattering, charge=5000):
    """(n, 4): position and electrons of each mm of a path that turns by `scattering` rad a mm."""
    turns = random.normal(0, scattering, (max(int(length), 1), 3)).cumsum(axis=0)
    points = start + _unit(_unit(direction) + turns).cumsum(axis=0)
    return np.c_[points, charge * random.lognormal(-0.03, 0.25, len(points))]


def _shower(random, start, direction, energy):
    """Each particle of more than 25 MeV travels a little, and then splits in two."""
    length = min(energy / 0.21, random.exponential(70) + 10) if energy > 25 else energy / 0.3
    parts = [_track(random, start, direction, length, min(0.6 / energy, 0.1))]
    left = energy - 0.21 * length
    if energy > 25 and left > 2:
        share = random.uniform(0.1, 0.9)
        for part, gap in ((share, 0), (1 - share, random.exponential(120))):
            turned = _unit(_unit(direction) + random.normal(0, min(8 / (left * part), 0.5), 3))
            parts += _shower(random, parts[0][-1, :3] + gap * turned, turned, left * part)
    return parts


def _parts(kind, random, low, high):
    def place(margin=0.0):
        return low + (high - low) * random.uniform(margin, 1 - margin, 3)

    def way():
        return random.normal(size=3)

    if kind == "shower":
        vertex = place(0.35)
        prongs = ((700, 5000), (200, 12000), (90, 16000))
        tracks = [_track(random, vertex, way(), mm, 0.002, charge) for mm, charge in prongs]
        return tracks + _shower(random, vertex, way(), 1800)
    if kind == "curved":
        return [_track(random, place(0.2), way(), 1200, 0.02) for _ in range(6)]
    if kind == "specks":  # of about 1 MeV
        return [_track(random, place(0.02), way(), 4, 0.1, 7000) for _ in range(100)]
    starts = [(place(), _unit(way())) for _ in range(30)]
    return [_track(random, p - 3000 * d, d, 6000, 0.0005) for p, d in starts]


def event(cells, kind, seed, ticks=4000, **settings):
    """A `gauss` frame of one of the `KINDS`, on a map's last face,
    with the positions and the electrons of its deposits."""
    face, random = cells.layout[-1], np.random.default_rng(seed)
    box = np.zeros((2, 3))
    box[:, face.axes] = face.region
    depths = np.array([30, (ticks * 0.5 - 20) * DRIFT_SPEED])
    box[:, face.axis] = np.sort(face.depths[2] + face.side * depths)
    rows = np.concatenate(_parts(kind, random, *box))
    rows = rows[((rows[:, :3] > box[0]) & (rows[:, :3] < box[1])).all(axis=1)]
    stored = np.zeros((len(rows), 7))
    stored[:, 1], stored[:, 2:5], stored[:, 5:] = rows[:, 3], rows[:, :3], 0.3
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "deposits.npz"), depo_data_0=stored)
        settings = {"lifetime": 1e9, "dead_fraction": 0, "seed": seed, "ticks": ticks} | settings
        frame = Simulator(cells, SimulationConfig(deposits=path, **settings)).event(0, "gauss")
    return frame, rows[:, :3], rows[:, 3]
