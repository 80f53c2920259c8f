"""A detector as parameters, in mm and degrees. `docs/detectors.md` describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from wirelap.configs.reading import Settings, Versioned
from wirelap.configs.values import Count, Positive, Real, Whole

PLANES = ("U", "V", "W")

Units = Literal["mm", "cm", "m"]
Length = Annotated[Positive, Field(le=1e9)]
Coordinate = Annotated[Real, Field(ge=-1e9, le=1e9)]
Ident = Annotated[Whole, Field(ge=0, lt=2**31)]


class Numbering(Settings):
    """On one face, wire i has channel `first_channel + (start + step * i) % channels`."""

    start: Ident = 0
    step: Literal[1, -1] = 1


class Placement(Settings):
    """Where a plane lies on its anode, and where its channel IDs start."""

    offset: tuple[Coordinate, Coordinate] = (0.0, 0.0)
    shift: Coordinate = 0.0
    first_channel: Ident | None = None


class PlaneConfig(Placement):
    """A set of parallel wires."""

    pitch: Length | None = None
    angle: Annotated[Real, Field(ge=-90, le=90)] | None = None
    height: Length | None = None
    width: Length | None = None
    depth: Coordinate | None = None
    count: Count | None = None
    back_shift: Coordinate = 0.0
    channels: Count | None = None
    numbering: Annotated[tuple[Numbering, ...], Field(min_length=1, max_length=2)] | None = None


class AnodePlaneConfig(Placement):
    """How one anode's plane differs: `offset` and `shift` add to the detector's."""

    shared_with: Ident | None = None


class Planes[Table](Settings):
    """One table for each plane."""

    U: Table = Field(default={}, validate_default=True)
    V: Table = Field(default={}, validate_default=True)
    W: Table = Field(default={}, validate_default=True)

    def __getitem__(self, plane: int) -> Table:
        return (self.U, self.V, self.W)[plane]


class DetectorPlanes(Planes[PlaneConfig]):
    """Named, so that a config can be pickled."""


class AnodePlanes(Planes[AnodePlaneConfig]):
    """Named, so that a config can be pickled."""


class AnodeConfig(Settings):
    """One placed copy of the planes."""

    ident: Ident
    position: tuple[Coordinate, Coordinate, Coordinate] | None = None
    facing: Literal["+x", "-x"] = "+x"
    flip_angles: StrictBool = False
    first_face: Ident = 0
    planes: AnodePlanes = Field(default_factory=AnodePlanes)


class DetectorConfig(Versioned):
    """A whole detector, or the changes to a preset (`extends`) or to a wires file (`wires`)."""

    name: str | None = None
    description: str | None = None
    extends: str | None = None
    wires: str | None = None
    units: Units | None = None
    height: Length | None = None
    width: Length | None = None
    wrapped: StrictBool | None = None
    stacked: StrictBool | None = None
    planes: DetectorPlanes = Field(default_factory=DetectorPlanes)
    anodes: Annotated[tuple[AnodeConfig, ...], Field(min_length=1, max_length=10_000)] | None = None
    dead_channels: tuple[Ident, ...] = ()

    def __setstate__(self, state: dict[Any, Any]) -> None:
        state["__dict__"].setdefault("stacked", None)  # which a map pickled by 0.1.0 lacks
        super().__setstate__(state)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        idents = [anode.ident for anode in self.anodes or ()]
        if len(set(idents)) < len(idents):
            raise ValueError("anodes: two have the same ident")
        if self.extends is not None and self.wires is not None:
            raise ValueError("give `extends` or `wires`, not both")
        if self.stacked and (self.wrapped or self.wires is not None):
            raise ValueError("`stacked` goes with neither `wrapped` nor `wires`")
        if self.extends is not None or self.wires is not None:
            return self
        if self.units is not None:
            raise ValueError("`units` describes a `wires` file; a config is always in mm")
        needed = {"height": self.height, "width": self.width}
        for k, name in enumerate(PLANES):
            needed[f"planes.{name}.pitch"] = self.planes[k].pitch
            needed[f"planes.{name}.angle"] = self.planes[k].angle
        if missing := [key for key, value in needed.items() if value is None]:
            raise ValueError(f"missing {', '.join(missing)} (or give `extends` or `wires`)")
        return self
