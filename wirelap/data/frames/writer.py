"""Writing frames in Wire-Cell's layouts."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wirelap.data.frame import Frame
from wirelap.data.frames.alignment import parse_tickinfo, whole_numbers
from wirelap.data.frames.archive_writers import write_tar, write_zip
from wirelap.data.frames.events import DEAD_MASK, IDENT_PATTERN, Key, NamedArrays, check_array
from wirelap.data.frames.hdf5 import write_hdf5
from wirelap.errors import InputError, naming
from wirelap.files import replacing

# Frames are mostly zeros, so the fastest level of each compressor does nearly as well as the best.
_write_tgz = partial(write_tar, mode="w:gz", compresslevel=1)
_WRITERS: dict[str, Callable[[Path, NamedArrays], None]] = {
    ".h5": write_hdf5,
    ".hdf5": write_hdf5,
    ".tar": write_tar,
    ".tar.gz": _write_tgz,
    ".tgz": _write_tgz,
    ".tar.bz2": partial(write_tar, mode="w:bz2", compresslevel=1),
    ".tar.xz": partial(write_tar, mode="w:xz", preset=0),
    ".zip": write_zip,
    ".npz": write_zip,
}
ENDINGS = tuple(_WRITERS)


def write_frames(path: str | os.PathLike[str], frames: Iterable[Frame]) -> None:
    """Write events one at a time, under their `tags`, in the format that the name ends in."""
    write = _writer(path)
    with replacing(path) as draft:
        write(draft, _events(path, frames))


def _writer(path: str | os.PathLike[str]) -> Callable[[Path, NamedArrays], None]:
    for suffix, write in _WRITERS.items():
        if Path(path).name.lower().endswith(suffix):
            return write
    raise InputError(f"{path}: the name of a frame file ends in one of {', '.join(_WRITERS)}")


def _events(path: str | os.PathLike[str], frames: Iterable[Frame]) -> NamedArrays:
    written: set[int] = set()
    for frame in frames:
        with naming(f"{path}: event {frame.ident}"):
            # Readers pass over an array that has anything else in its name.
            if not re.fullmatch(IDENT_PATTERN, f"{frame.ident}"):
                raise InputError("its ident must be an integer of up to 18 digits")
            if (ident := int(frame.ident)) in written:
                raise InputError("an earlier event has the same ident")
            arrays = _arrays(frame)
        written.add(ident)
        yield ident, arrays


def _arrays(frame: Frame) -> dict[Key, NDArray[Any]]:
    """An event's arrays, in the only dtypes that Wire-Cell reads."""
    data = np.asarray(frame.data, np.float32)
    layers = data[None] if data.ndim == 2 else data
    ids = whole_numbers(frame.channel_ids, "channel_ids")
    if layers.shape[:-1] != (len(frame.tags), len(ids)) or frame.dead.shape != layers.shape[1:]:
        raise InputError(
            f"data has shape {data.shape} and dead {frame.dead.shape}, "
            f"for {len(frame.tags)} tags and {len(ids)} channels"
        )
    if np.any(ids.astype(np.int32) != ids):
        raise InputError("channel IDs must fit in int32")
    check_array("data", layers.shape[1:], layers.dtype)
    arrays: dict[Key, NDArray[Any]] = {}
    for tag, layer in zip(frame.tags, layers, strict=True):
        # A member's whole name has to fit the 100 bytes of a tar header.
        if not re.fullmatch(r"[ -.0-~]{0,64}", tag) or ("frame", tag) in arrays:
            raise InputError(f"tag {tag!r} must be unique, and up to 64 ASCII characters but '/'")
        arrays["frame", tag] = layer
        arrays["channels", tag] = ids.astype(np.int32)
        arrays["tickinfo", tag] = np.array([frame.time, frame.tick, frame.first_tick], np.float64)
        parse_tickinfo(arrays["tickinfo", tag], tag)
    if len(rows := np.flatnonzero(frame.dead.any(axis=1))):
        row, edge = np.nonzero(np.diff(frame.dead[rows] != 0, prepend=False, append=False))
        edge = edge + frame.first_tick
        mask = np.stack([ids[rows[row[::2]]], edge[::2], edge[1::2]], axis=1)
        arrays[DEAD_MASK] = mask.astype(np.int32)
    return arrays
