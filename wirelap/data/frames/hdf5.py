"""Reading and writing events as the datasets `/<ident>/<kind>_<tag>` of an HDF5 file."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wirelap.data.frames.events import (
    IDENT_PATTERN,
    KEY_PATTERN,
    Event,
    NamedArrays,
    check_array,
    reading,
)
from wirelap.errors import InputError
from wirelap.hdf5 import create_hdf5, open_hdf5

_CHUNK = (256, 256)
# Wire-Cell's layout leaves a square frame ambiguous. This attribute is a number, since libhdf5 can
# loop forever on a damaged variable-length string.
_CHANNELS_FIRST = "channels_first"


def is_hdf5(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


def hdf5_events(path: Path, ident: int | None) -> Iterator[Event]:
    """The events by ascending ident. With `ident`, the others may be left out."""
    with open_hdf5(path) as file:
        names = [str(ident)] if str(ident) in file else list(file)
        for name in sorted((n for n in names if re.fullmatch(IDENT_PATTERN, n)), key=int):
            with reading(f"event {name}"):
                event = _event(int(name), file[name])
            if event.arrays:
                yield event


def _event(ident: int, group: Any) -> Event:
    keys = group if isinstance(group, h5py.Group) else ()
    matches = filter(None, (re.fullmatch(KEY_PATTERN, key) for key in keys))
    arrays: Any = {(m[1], m[2]): partial(_dataset, group, m[0]) for m in matches}
    return Event(ident, arrays, "channels-ticks" if _CHANNELS_FIRST in group.attrs else None)


def _dataset(group: Any, name: str) -> Any:
    dataset = group[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise InputError(f"{dataset.name} is not an array")
    # Of a frame, only the block that is read has to be within the limit.
    check_array(dataset.name, () if name.startswith("frame") else dataset.shape, dataset.dtype)
    return dataset


def write_hdf5(path: Path, events: NamedArrays) -> None:
    with create_hdf5(path) as file:
        for ident, arrays in events:
            group = file[str(ident)] if str(ident) in file else file.create_group(str(ident))
            group.attrs[_CHANNELS_FIRST] = 1
            for (kind, tag), array in arrays.items():
                options: dict[str, Any] = {}
                # Noise takes seconds to compress, and shrinks by under a tenth.
                if kind == "frame" and 2 * np.count_nonzero(array) < array.size:
                    chunks = tuple(map(min, _CHUNK, array.shape))
                    options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
                group.create_dataset(f"{kind}_{tag}", data=array, **options)
