"""A run's folder, with its checkpoint and its log."""

import pickle
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from pydantic import ValidationError
from torch import nn

from wirelap.configs.training import TrainingConfig
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry import CellMap
from wirelap.models.networks import build_network

FORMAT_VERSION = 1
CHECKPOINT, LOG, CACHE = "last.ckpt", "metrics.csv", "cache"
_HEADER = "step,loss,held_out_loss,learning_rate,seconds\n"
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


def logged_rows(run: Path) -> list[str]:
    """The rows of a run's log. A file of that name which is no such log is refused."""
    path = run / LOG
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    header, *rows = text.splitlines(keepends=True) or [_HEADER]
    if header != _HEADER:
        raise InputError(
            f"{path}: training would overwrite it; move it, or name another run with -o"
        )
    return rows


def open_log(run: Path, step: int) -> TextIO:
    """Open the log for more rows, less those after `step`, which a kill has undone."""
    whole = (re.fullmatch(r"(\d+),.*\n", row) for row in logged_rows(run))
    rows = [row[0] for row in whole if row and int(row[1]) <= step]
    with replacing(run / LOG) as draft:
        draft.write_text("".join([_HEADER, *rows]), encoding="utf-8")
    return (run / LOG).open("a")


@dataclass(frozen=True)
class Checkpoint:
    """A run after `step` steps. `state` has the state dicts `network`, `optimizer` and `scaler`."""

    path: Path
    config: TrainingConfig
    fingerprint: str
    step: int
    state: dict[str, Any]

    @classmethod
    def load(cls, run: str | Path) -> Self:
        """Read a checkpoint file, or the one in a run's folder."""
        path = Path(run, CHECKPOINT) if Path(run).is_dir() else Path(run)
        if not path.exists():
            raise InputError(f"{path}: no such file; `wirelap train -o RUN` makes a run")
        with path.open("rb") as file:
            try:
                # torch writes checksums, but does not read them.
                if member := zipfile.ZipFile(file).testzip():
                    raise zipfile.BadZipFile(member)
                file.seek(0)
                stored = torch.load(file, map_location="cpu", weights_only=True)
            except _UNREADABLE as error:
                raise InputError(
                    f"{path}: it is no checkpoint, or is damaged or truncated"
                ) from error
        if not isinstance(stored, dict) or "format_version" not in stored:
            raise InputError(f"{path}: it is not a checkpoint of `wirelap train`")
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path}: its format version is {stored['format_version']}, and this wirelap "
                f"reads {FORMAT_VERSION}; upgrade wirelap"
            )
        try:
            config = TrainingConfig.model_validate_json(stored["config"])
            return cls(path, config, stored["fingerprint"], stored["step"], stored["state"])
        except (KeyError, ValidationError) as error:
            raise InputError(f"{path}: it is damaged: {error}") from error

    def save(self) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump_json(),
            "fingerprint": self.fingerprint,
            "step": self.step,
            "state": self.state,
        }
        with replacing(self.path) as draft, draft.open("wb") as file:
            torch.save(stored, file)

    def network(self, cells: CellMap) -> nn.Module:
        """The trained network in eval mode, on a map that is wired like the one it trained on."""
        if cells.fingerprint != self.fingerprint:
            raise InputError(
                f"{self.path}: it was trained on a map with fingerprint {self.fingerprint}, and "
                f"this map has {cells.fingerprint}: other wiring, row order or kind of cells"
            )
        network = build_network(cells, len(self.config.data.inputs), self.config.model)
        try:
            network.load_state_dict(self.state["network"])
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{self.path}: its weights do not fit its config") from error
        return network.eval()
