"""The simulator's settings, in mm, µs and electrons."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from wirelap.configs.reading import Settings
from wirelap.configs.values import Count, NonNegative, Positive, Seed, Whole

Fraction = Annotated[NonNegative, Field(le=1)]
Electrons = Annotated[NonNegative, Field(le=1e15)]  # so that their sums stay within float32


class SimulationConfig(Settings):
    """The defaults are round figures for ProtoDUNE: argon at 500 V/cm, and cold electronics."""

    seed: Seed = 0
    ticks: Annotated[Count, Field(le=2**20)] = 512
    tick: Annotated[Positive, Field(ge=0.05, le=5)] = 0.5  # µs
    held_out: Count = 100  # events

    tracks: Annotated[Whole, Field(ge=0, le=10_000)] = 3  # in each event
    steep_fraction: Fraction = 0.25  # of them; the others are isotropic
    in_time: bool = False  # whether all tracks cross at time 0, or each at its own as cosmics do
    charge: Annotated[Electrons, Field(gt=0)] = 5000.0  # a mm, after recombination
    deposits: Path | None = None  # a file to use in place of the tracks
    placement: Literal["file", "random"] = "file"  # of those deposits

    drift_speed: Annotated[Positive, Field(ge=0.01, le=100)] = 1.6  # mm/µs
    drift_length: Annotated[Positive, Field(le=1e5)] = 3500.0  # mm
    longitudinal_diffusion: Annotated[NonNegative, Field(le=0.1)] = 4.0e-4  # mm²/µs
    transverse_diffusion: Annotated[NonNegative, Field(le=0.1)] = 8.8e-4  # mm²/µs
    lifetime: Positive = 10_000.0  # µs

    shaping: Annotated[Positive, Field(ge=0.25, le=5)] = 2.2  # µs to the pulse's peak
    noise: tuple[Electrons, Electrons, Electrons] = (650.0, 650.0, 550.0)  # ENC of U, V, W
    dead_fraction: Fraction = 0.02  # of the channels, drawn for each event, beside the map's own
