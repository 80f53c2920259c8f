"""Straight tracks at random places, and the same placing for deposits from a file."""

import numpy as np

from wirelap.configs.training_simulation import SimulationConfig
from wirelap.data.simulator.deposits import Deposits, Floats
from wirelap.geometry import CellMap, Face
from wirelap.memory import check_memory

_STEP = 1.0  # mm between deposits; each is a cloud of half that, so that they merge
_FLUCTUATION = 0.3  # of the logarithm of the charge in one step
_STEEP = (75.0, 90.0)  # degrees
_LENGTH = (0.1, 1.0)  # of the face's diagonal, either side of a track's point in view
_BYTES_A_DEPOSIT = 200  # at the peak of an event


def _random_place(
    cells: CellMap, config: SimulationConfig, random: np.random.Generator
) -> tuple[Face, Floats, float]:
    """A face, a point in its drift volume, and a time from which that point drifts in in view."""
    face = cells.layout[random.integers(len(cells.layout))]
    window, longest = config.ticks * config.tick, config.drift_length / config.drift_speed
    drift = random.uniform(0, min(window, longest) if config.in_time else longest)
    point = np.empty(3)
    point[face.axes] = random.uniform(*face.region)
    point[face.axis] = face.depths[2] + face.side * drift * config.drift_speed
    return face, point, 0.0 if config.in_time else random.uniform(0, window) - drift


def _direction(face: Face, steep: bool, random: np.random.Generator) -> Floats:
    """A unit vector: isotropic, or isotropic but for its angle in one induction plane."""
    plane = face.planes[random.integers(2)]
    along = random.uniform(-1, 1)
    angle = np.radians(random.uniform(*(_STEEP if steep else (0, 90))))
    pitch, drift = (
        np.sqrt(1 - along**2) * random.choice([-1, 1], 2) * (np.cos(angle), np.sin(angle))
    )
    direction = np.empty(3)
    direction[face.axes] = along * plane.along + pitch * plane.direction
    direction[face.axis] = drift
    return direction


def _diagonal(face: Face) -> float:
    return float(np.linalg.norm(face.region[1] - face.region[0]))


def check_tracks(cells: CellMap, config: SimulationConfig) -> None:
    """Refuse more tracks than the memory holds."""
    steps = config.tracks * sum(_LENGTH) * max(map(_diagonal, cells.layout)) / _STEP
    check_memory(steps * _BYTES_A_DEPOSIT, f"an event of {config.tracks:,} tracks")


def random_tracks(
    cells: CellMap, config: SimulationConfig, random: np.random.Generator
) -> Deposits:
    """Minimum-ionising tracks. Each passes a point in view, and may reach beyond the detector."""
    none, vectors = np.zeros(0), np.zeros((0, 3))
    tracks = [Deposits(none, none, vectors, vectors[:, :2], vectors, np.zeros(0, np.int64))]
    for number in range(config.tracks):
        face, point, time = _random_place(cells, config, random)
        direction = _direction(face, random.random() < config.steep_fraction, random)
        before, after = _diagonal(face) * random.uniform(*_LENGTH, 2)
        steps = np.arange(-before, after, _STEP)[:, None]
        count = len(steps)
        spread = random.lognormal(-(_FLUCTUATION**2) / 2, _FLUCTUATION, count)
        tracks.append(
            Deposits(
                np.full(count, time),
                config.charge * _STEP * spread,
                point + steps * direction,
                np.full((count, 2), _STEP / 2),
                np.broadcast_to(direction, (count, 3)),
                np.full(count, number),
            )
        )
    return Deposits(*map(np.concatenate, zip(*tracks, strict=True)))


def moved_at_random(
    deposits: Deposits, cells: CellMap, config: SimulationConfig, random: np.random.Generator
) -> Deposits:
    """The deposits shifted together, so that one of them lands on a random point in view."""
    if not len(deposits.times):
        return deposits
    _, point, time = _random_place(cells, config, random)
    anchor = random.integers(len(deposits.times))
    return deposits._replace(
        times=deposits.times - deposits.times[anchor] + time,
        points=deposits.points - deposits.points[anchor] + point,
    )
