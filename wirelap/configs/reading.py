"""Reading a TOML file into a pydantic model, with errors that name the key and the cause."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from wirelap.errors import InputError

FORMAT_VERSION = 1
MAX_BYTES = 4 << 20
_MAX_PROBLEMS = 5
# TOML's words for pydantic's.
_WANTED = {"model_type": "Input should be a table", "tuple_type": "Input should be a list"}


class Settings(BaseModel):
    """The base of every config: immutable, finite, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Versioned(Settings):
    """The top table of a config file."""

    format_version: int = Field(default=FORMAT_VERSION, strict=True, gt=0)

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"{version} is newer than this wirelap reads ({FORMAT_VERSION})")
        return version


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables of a TOML file."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB for a config")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None


def validate[Model: BaseModel](
    model: type[Model], tables: Mapping[str, Any], source: object
) -> Model:
    """Check `tables` against `model`. `source` names them in the error."""
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        # A misspelt key is the cause of a missing one, so it comes first.
        found = sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        problems = "; ".join(_explain(model, item) for item in found[:_MAX_PROBLEMS])
        raise InputError(f"{source}: {problems}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Name the known word nearest to `word`, or list them all."""
    spellings = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), spellings, n=1)
    if nearest:
        return f"did you mean {spellings[nearest[0]]!r}?"
    return f"choose from {', '.join(spellings.values())}"


def _explain(model: type[BaseModel], item: Mapping[str, Any]) -> str:
    path = item["loc"]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    if item["type"] == "extra_forbidden":
        return f"unknown key {place!r}: {_meant(model, path)}"
    if item["type"] == "missing":
        return f"{place} is missing"
    if item["type"] == "value_error":
        return f"{place}: {item['ctx']['error']}" if place else str(item["ctx"]["error"])
    return f"{place}: {_WANTED.get(item['type'], item['msg'])}, not {item['input']!r:.60}"


def _meant(model: type[BaseModel], path: Sequence[str | int]) -> str:
    """What an unknown key was meant to be. In TOML, a line after `[table]` is in that table."""
    if len(path) > 1 and path[-1] in model.model_fields:
        return "it belongs at the top of the file, before any [table]"
    return suggestion(str(path[-1]), _keys(model, path[:-1]))


def _keys(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """The keys of the table that `path` leads to."""
    for key in path:
        if isinstance(key, str) and key in model.model_fields:
            model = _model_in(model.model_fields[key].annotation) or model
    return list(model.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if not get_args(annotation) and isinstance(annotation, type):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(_model_in, get_args(annotation))), None)
