"""The settings of a training run, as its TOML file and its checkpoint hold them, and presets."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from wirelap.configs.detector import DetectorConfig
from wirelap.configs.presets import detector_presets, presets_in
from wirelap.configs.reading import Settings, Versioned, read_toml, suggestion, validate
from wirelap.configs.training_simulation import SimulationConfig
from wirelap.configs.values import Count, NonNegative, Positive, Seed, Whole
from wirelap.errors import InputError

_A_DETECTOR = (
    "this is a detector, not a training config; name it in a config's `detector`, "
    "or give it to `wirelap simulate` as --map"
)

Tick = Annotated[Whole, Field(gt=-(2**31), lt=2**31)]
Factor = Annotated[Positive, Field(le=1e30)]  # It is applied in float32.
_OneOrMore = BeforeValidator(
    lambda value: [value] if isinstance(value, str | int | Path) else value
)
Paths = Annotated[tuple[Path, ...], _OneOrMore]


def is_own(name: str) -> bool:
    """Whether a name is that of a user's class: `FILE.py:CLASS` or `MODULE:CLASS`."""
    return ":" in name


def own_file(name: str | None) -> Path | None:
    """The FILE.py of `FILE.py:CLASS`."""
    place = (name or "").rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def own_class_in(folder: Path, name: str) -> str:
    """`FILE.py:CLASS` with its file looked for in `folder`. Any other name stays as it is."""
    file = own_file(name)
    return f"{_beside(folder, file)}:{name.rpartition(':')[2]}" if file else name


def _beside(folder: Path, name: str | Path) -> Path:
    return folder.resolve() / os.path.expanduser(name)  # noqa: PTH111


def _check_own(name: str) -> str:
    if not is_own(name):
        raise ValueError(f"it must be FILE.py:CLASS or MODULE:CLASS, not {name!r}")
    return name


class ModelConfig(Settings):
    """The [model] table: which network, and its size."""

    kind: str = "cross-plane"  # a key of `models.networks.KINDS`, or a user's class
    args: dict[str, JsonValue] = Field(default_factory=dict)  # of a user's class
    width: Count = 16  # features at a U-Net's finest level
    depth: Annotated[Whole, Field(ge=0, le=8)] = 3  # times that it halves the image
    features: Annotated[Count, Field(le=64)] = 2  # that each channel gives a cell, in "cellwise"
    hidden: Annotated[Count, Field(le=1024)] = 32  # units of the `CellConv` in "cell-conv"
    coarsen: Annotated[Count, Field(le=64)] = 4  # channels in each of its tokens

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if (widest := self.width << self.depth) > 2048:
            raise ValueError(f"width x 2^depth is {widest} features; the limit is 2048")
        if self.args and not is_own(self.kind):
            raise ValueError(f"args is for a class of your own, and {self.kind!r} is built in")
        return self


class DataConfig(Settings):
    """The [data] table: which frames to train on, and how they are prepared."""

    files: Paths = ()  # names or patterns; with none, events are simulated
    truth_files: Paths = ()  # one for each of `files`, if the truth lies apart
    inputs: Annotated[tuple[str, ...], Field(min_length=1), _OneOrMore] = ("loose_lf", "tight_lf")
    truth: str = "deposplat"
    ticks: tuple[Tick, Tick] | None = None  # the first and the end tick to use
    rebin: Annotated[Count, Field(le=1000)] = 4  # ticks averaged into one
    scale: Annotated[Factor, Field(ge=1e-30)] = 4000.0  # the inputs are divided by this
    threshold: NonNegative = 100.0  # rebinned truth above is signal
    crop: Annotated[Count, Field(le=2**20)] | None = None  # rebinned ticks in a training sample
    held_out: Annotated[Positive, Field(lt=1)] = 0.1  # the share of the files' events
    truth_offset: Tick | None = None  # added to the ticks of the truth
    orientation: Literal["channels-ticks", "ticks-channels"] | None = None  # of square frames
    rows: Literal["ascending", "spng", "map"] | None = None  # in files without channel IDs

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.truth_files and len(self.truth_files) != len(self.files):
            raise ValueError(
                f"truth_files has {len(self.truth_files)} entries, and files {len(self.files)}"
            )
        if self.ticks and not 0 < self.ticks[1] - self.ticks[0] <= 2**20:
            raise ValueError(f"ticks must be [first, end], 1 to 2^20 apart, not {list(self.ticks)}")
        if len(set(self.inputs)) < len(self.inputs):
            raise ValueError("inputs names a tag twice")
        if self.truth in self.inputs and not self.truth_files:
            raise ValueError(f"the truth, {self.truth!r}, is among the inputs")
        return self


class LoopConfig(Settings):
    steps: Count = 1000
    batch: Annotated[Count, Field(le=2**16)] = 1  # samples a step, in each process
    learning_rate: Factor = 2e-3  # Adam's, at its peak
    pos_weight: Factor = 2.0  # the weight of a signal pixel in the built-in loss
    loss: Annotated[str, AfterValidator(_check_own)] | None = None  # a user's class
    init: Path | None = None  # a run or a state_dict file, with the weights to start from
    loggers: Annotated[tuple[Literal["csv", "tensorboard"], ...], _OneOrMore] = ("csv",)
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    workers: Annotated[Whole, Field(ge=0, le=1024)] | None = None  # to load samples
    checkpoint_every: Count = 100  # steps
    validation_events: Count = 8  # held-out events scored at each checkpoint


class TrainingConfig(Versioned):
    """One TOML file for `simulate`, `train`, `evaluate`, `predict` and `export`."""

    detector: str = "toy"  # a preset, a detector's TOML file, a wires file or a map file
    # An entry is an anode's ident, a list of those that share one frame, or "all".
    anodes: Annotated[tuple[int | tuple[int, ...] | Literal["all"], ...], _OneOrMore] = ()
    cells: Literal["overlap", "nearest"] = "overlap"
    seed: Seed = 0  # of the first weights, and of the order of the samples
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    simulation: SimulationConfig = Field(default_factory=SimulationConfig)
    training: LoopConfig = Field(default_factory=LoopConfig)


def training_presets() -> dict[str, Path]:
    """Each preset's name and TOML file."""
    return presets_in("training_presets")


def read_training(source: str | os.PathLike[str]) -> TrainingConfig:
    """Read a preset or a TOML file. The files that it names are looked for beside it."""
    presets = training_presets()
    path = presets.get(os.fspath(source), Path(source))
    if not path.is_file() and str(source) in detector_presets():
        raise InputError(f"{source}: {_A_DETECTOR}")
    if not path.exists():
        raise InputError(f"{source}: no such file or preset: {suggestion(str(source), presets)}")
    tables = read_toml(path)
    if tables.keys() <= DetectorConfig.model_fields.keys() and (
        tables.keys() & {"planes", "extends", "wires"}
    ):
        raise InputError(f"{source}: {_A_DETECTOR}")
    config = validate(TrainingConfig, tables, path)

    def beside(name: str | Path) -> Path:
        return _beside(path.parent, name)

    files = {key: tuple(map(beside, getattr(config.data, key))) for key in ("files", "truth_files")}
    deposits = config.simulation.deposits and beside(config.simulation.deposits)
    kind, loss, init = config.model.kind, config.training.loss, config.training.init
    loop = {"loss": loss and own_class_in(path.parent, loss), "init": init and beside(init)}
    changes: dict[str, object] = {
        "model": config.model.model_copy(update={"kind": own_class_in(path.parent, kind)}),
        "training": config.training.model_copy(update=loop),
        "data": config.data.model_copy(update=files),
        "simulation": config.simulation.model_copy(update={"deposits": deposits}),
    }
    if config.detector not in detector_presets() and beside(config.detector).is_file():
        changes["detector"] = str(beside(config.detector))
    return config.model_copy(update=changes)
