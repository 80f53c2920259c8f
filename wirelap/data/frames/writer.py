"""Writing `Frame`s as Wire-Cell's named arrays, in the format that a file's name ends in."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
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


def write_frames(path: str | os.PathLike[str], frames: Frame | Iterable[Frame]) -> None:
    """Write events one at a time, under their `tags`, in the format that the name ends in.

    Consecutive frames with one ident and different tags, such as one an anode, are one event.
    """
    write = _writer(path)
    if Path(path).name.lower().endswith(".xz"):
        message = f"{path}: Wire-Cell cannot read .tar.xz; for Wire-Cell, write .tar.gz"
        warnings.warn(message, stacklevel=2)
    frames = [frames] if isinstance(frames, Frame) else frames
    with replacing(path) as draft:
        write(draft, _events(path, frames))


def _writer(path: str | os.PathLike[str]) -> Callable[[Path, NamedArrays], None]:
    for suffix, write in _WRITERS.items():
        if Path(path).name.lower().endswith(suffix):
            return write
    raise InputError(f"{path}: the name of a frame file ends in one of {', '.join(_WRITERS)}")


def _events(path: str | os.PathLike[str], frames: Iterable[Frame]) -> NamedArrays:
    written: set[int] = set()
    for name, pieces in groupby(frames, lambda frame: f"{frame.ident}"):
        place = f"{path}: event {name}"
        # Readers pass over an array that has anything else in its name.
        if not re.fullmatch(IDENT_PATTERN, name):
            raise InputError(f"{place}: its ident must be an integer of up to 18 digits")
        ident, masks = int(name), []
        keys: set[Key] = set()
        for frame in pieces:
            with naming(place):
                arrays = _arrays(frame)
                if ident in written or not keys.isdisjoint(arrays):
                    raise InputError("an earlier event has the same ident")
            keys.update(arrays)
            masks.append(_dead_spans(frame))
            yield ident, arrays
        if len(mask := np.concatenate(masks)):
            yield ident, {DEAD_MASK: mask}
        written.add(ident)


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
    return arrays


def _dead_spans(frame: Frame) -> NDArray[np.int32]:
    """`(n, 3)`: the channel, first tick and end tick of each stretch that is dead."""
    rows = np.flatnonzero(frame.dead.any(axis=1))
    row, edge = np.nonzero(np.diff(frame.dead[rows] != 0, prepend=False, append=False))
    edge = edge + frame.first_tick
    ids = np.asarray(frame.channel_ids)[rows[row[::2]]]
    return np.stack([ids, edge[::2], edge[1::2]], axis=1).astype(np.int32)
