"""What `wirelap train` leaves in a run's folder, and `load_run`, which opens it to apply it.

A checkpoint is a `torch.save` file of plain values and tensors, and is read without unpickling:

    format_version  2
    config          the `TrainingConfig`, as JSON
    fingerprints    those of the maps that it was trained on, the config's first anode's first
    step            how many steps it has taken
    state           the state dicts `network`, `optimizer` and `scaler`

Format 1 has one `fingerprint` in place of the list, since all its anodes were wired alike.
"""

import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from wirelap.configs.reading import validate
from wirelap.configs.training import TrainingConfig, is_own
from wirelap.data import Frame
from wirelap.data.anodes import Anodes, anode_name, with_detector
from wirelap.errors import InputError, naming
from wirelap.files import replacing
from wirelap.geometry import CellMap
from wirelap.models.anode_networks import AnodeNetworks
from wirelap.models.own_classes import import_class
from wirelap.models.prediction import predict

FORMAT_VERSION = 2
CHECKPOINT, CACHE = "last.ckpt", "cache"
_KEPT_NETWORKS = 16  # besides the first; a far-detector module has 150 anodes
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
)

Model = str | Callable[..., nn.Module] | None
"""A user's class, or its name as `FILE.py:CLASS` or `MODULE:CLASS`."""


def _read(run: str | os.PathLike[str]) -> tuple[Path, Any]:
    """The path and the content of a `torch.save` file, or of the checkpoint in a run's folder."""
    path = Path(run, CHECKPOINT) if Path(run).is_dir() else Path(run)
    if not path.exists():
        raise InputError(f"{path}: no such file; `wirelap train -o RUN` makes a run")
    with path.open("rb") as file:
        try:
            # torch writes checksums, but does not read them.
            if member := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(member)
            file.seek(0)
            return path, torch.load(file, map_location="cpu", weights_only=True)
        except _UNREADABLE as error:
            raise InputError(
                f"{path}: it is no checkpoint or state_dict, or is damaged or truncated"
            ) from error


def load_weights(network: nn.Module, source: str | os.PathLike[str]) -> None:
    """Give a network the weights of a run, of a checkpoint or of a `state_dict` file."""
    path, stored = _read(source)
    if isinstance(stored, dict) and "format_version" in stored:
        stored = Checkpoint.parse(path, stored).state.get("network")
    with naming(path):
        _set_weights(network, stored)


def _set_weights(network: nn.Module, state: Any) -> None:
    try:
        network.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        cause = str(error).split("\n\t")[:2][-1]  # the first of torch's list
        raise InputError(
            f"its weights do not fit this {type(network).__name__}: {cause:.300}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A run after `step` steps.

    Attributes:
        fingerprint: that of the first anode's map, for which the stored network was built.
        others: those of the other maps that it was trained on.
    """

    path: Path
    config: TrainingConfig
    fingerprint: str
    step: int
    state: dict[str, Any]
    others: Sequence[str] = ()

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """Read a checkpoint file, or the one in a run's folder."""
        return cls.parse(*_read(run))

    @classmethod
    def parse(cls, path: Path, stored: Any) -> Self:
        if not isinstance(stored, dict) or "format_version" not in stored:
            raise InputError(f"{path}: it is not a checkpoint of `wirelap train`")
        version = stored["format_version"]
        if not (isinstance(version, int) and 1 <= version <= FORMAT_VERSION):
            raise InputError(
                f"{path}: its format version is {version}, and this wirelap "
                f"reads up to {FORMAT_VERSION}; upgrade wirelap"
            )
        try:
            config = validate(TrainingConfig, json.loads(stored["config"]), "its config")
            first, *others = [stored["fingerprint"]] if version == 1 else stored["fingerprints"]
            if not all(isinstance(fingerprint, str) for fingerprint in (first, *others)):
                raise TypeError("its fingerprints are not text")
            if not (isinstance(step := stored["step"], int) and step >= 0):
                raise ValueError(f"its step is {step!r:.40}")
            return cls(path, config, first, step, {**stored["state"]}, others)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: it is damaged: {error}") from error

    def save(self) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump_json(),
            "fingerprints": list(dict.fromkeys([self.fingerprint, *self.others])),
            "step": self.step,
            "state": self.state,
        }
        with replacing(self.path) as draft, draft.open("wb") as file:
            torch.save(stored, file)

    def networks(
        self, anodes: Anodes, model: Model = None, kept: int | None = None
    ) -> AnodeNetworks:
        """The trained network in eval mode, on a detector that starts with the same first anode."""
        if (found := anodes.fingerprint(anodes.first)) != self.fingerprint:
            raise InputError(
                f"{self.path}: it was trained on a map with fingerprint {self.fingerprint}, and "
                f"this map has {found}: other wiring, row order or kind of cells"
            )
        kind = self.config.model.kind
        if isinstance(model, str):
            if not is_own(model) and model != kind:
                raise InputError(f"{self.path}: its network is {kind}, not {model}")
            model = import_class(model) if is_own(model) else None
        if model is None and is_own(kind):
            raise InputError(
                f"{self.path}: its network is the class {kind}, and a checkpoint never runs code "
                "by itself; name that class with --model FILE.py:CLASS (in Python, model=)"
            )
        networks = AnodeNetworks(anodes, self.config, model, kept)
        with naming(self.path):
            _set_weights(networks.first, self.state.get("network"))
        return networks.eval()

    def network(self, cells: CellMap, model: Model = None) -> nn.Module:
        """The trained network in eval mode, on a map that is wired like its first anode's."""
        return self.networks(Anodes.of_maps([cells]), model).first


class Run:
    """A trained network, with what it takes to apply it. Made by `load_run`.

    Attributes:
        network: the `nn.Module`, in eval mode. Move it to a GPU, and `predict` runs there.
        cells: the map that `network` is built for.
        config: the `TrainingConfig` that it was trained by.
        path: the checkpoint's file.
        step: how many steps it was trained for.
        networks: the same weights on every anode of the detector.
    """

    def __init__(
        self, checkpoint: Checkpoint, config: TrainingConfig, networks: AnodeNetworks, anode: str
    ) -> None:
        self.path, self.step, self.config = checkpoint.path, checkpoint.step, config
        self.network, self.cells = networks.on(anode), networks.anodes.cells(anode)
        self.networks = networks

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {type(self.network).__name__}, step={self.step:,})"

    def predict(self, frame: Frame) -> Frame:
        """The probability of signal, `(C, T)` with the tag `roi`, on the frame's rows and ticks.

        The frame has the tags `config.data.inputs`, as `read_frames` gives them: neither rebinned
        nor scaled. It may hold any anodes of the detector, with its rows in any order.
        """
        self.networks.to(next(self.network.parameters()).device)
        return predict(self.networks, self.config.data, frame)


def load_run(
    run: str | os.PathLike[str],
    model: Model = None,
    *,
    detector: str | os.PathLike[str] | None = None,
    anode: int | Sequence[int] | None = None,
) -> Run:
    """Open a run's folder, or a checkpoint, to apply its network.

    Args:
        model: the class, or `"FILE.py:CLASS"`, if the run trained one of your own.
        detector: a preset or file, in place of the config's if that has moved.
        anode: the one that `network` and `cells` are for. By default, the run's first.
    """
    checkpoint = Checkpoint.load(run)
    config = with_detector(checkpoint.config, detector)
    try:
        anodes = Anodes.of(config, others=True)
    except (InputError, FileNotFoundError) as error:
        if detector is not None:
            raise
        raise InputError(
            f"{checkpoint.path}: its detector cannot be read: {error}. "
            "If that has moved, give --map (in Python, detector=)"
        ) from error
    name = anodes.first if anode is None else anode_name(anode)
    if name not in anodes.rows:
        raise InputError(f"{config.detector}: no anode {name}; it has {', '.join(anodes.rows)}")
    return Run(checkpoint, config, checkpoint.networks(anodes, model, _KEPT_NETWORKS), name)
