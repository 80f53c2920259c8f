"""Wires files on disk: finding one, unpacking it and telling its format; and writing one."""

import bz2
import gzip
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry.face import Face
from wirelap.geometry.limits import MAX_FILE_BYTES
from wirelap.geometry.sources.larsoft import parse_dump
from wirelap.geometry.sources.wirecell import format_store, parse_store
from wirelap.geometry.wires import FaceWires, Wires
from wirelap.memory import check_memory

MM_IN = {"mm": 1.0, "cm": 10.0, "m": 1000.0}
_OPENERS: dict[str, Any] = {".bz2": bz2.open, ".gz": gzip.open}
_KEPT_BYTES = 128 << 20


def find_file(name: str | os.PathLike[str]) -> Path | None:
    """The file `name`, here or in a folder of `WIRECELL_PATH`."""
    folders = ["", *os.environ.get("WIRECELL_PATH", "").split(os.pathsep)]
    paths = (Path(folder, name) for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def _open_packed(path: Path, mode: str) -> IO[bytes]:
    """Open a binary file through the compression that its name ends in."""
    file: IO[bytes] = _OPENERS.get(path.suffix.lower(), open)(path, mode)
    return file


def read_wires(path: Path, units: str | None = None) -> list[FaceWires]:
    """Every face of a Wire-Cell wires file (in mm) or a LArSoft dump (in cm), scaled to mm."""
    text = _read_text(path)
    is_json = text[:4096].lstrip()[:1] in ("{", "[") or ".json" in path.name.lower()[-9:]
    faces = parse_store(text) if is_json else parse_dump(text)
    if not faces:
        raise InputError("holds no anode with a face")
    scale = MM_IN[units or ("mm" if is_json else "cm")]
    with np.errstate(over="ignore"):  # an infinite point is refused with its face
        return [
            replace(face, planes=tuple(Wires(p.ends * scale, p.channels) for p in face.planes))
            for face in faces
        ]


def write_wires(faces: Sequence[Face], path: str | os.PathLike[str]) -> None:
    """Write `CellMap.layout` for Wire-Cell, as `.json`, `.json.gz` or `.json.bz2`, in mm."""
    with replacing(path) as draft, _open_packed(draft, "wb") as file:
        file.write(format_store(faces))


def _read_text(path: Path) -> str:
    with _open_packed(path, "rb") as file:
        try:
            content = file.read(_KEPT_BYTES)
            # A large file is measured before it is kept.
            size = len(content)
            while size <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
                size += len(block)
            if size > MAX_FILE_BYTES:
                raise InputError("over the limit of 1 GiB for a wires file once decompressed")
            check_memory(3 * size, "its text")
            if size > len(content):
                file.seek(0)
                content = file.read()
            return content.decode("utf-8-sig")
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"damaged, truncated or not {path.suffix} data: {error}") from None
        except UnicodeDecodeError as error:
            raise InputError(
                f"byte {error.start} is not UTF-8 text: a wires file is Wire-Cell JSON or a "
                "LArSoft dump, saved as UTF-8, and named .bz2 or .gz if compressed"
            ) from None
