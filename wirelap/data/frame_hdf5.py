"""Frames as `/<ident>/<kind>_<tag>` datasets of an HDF5 file."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from wirelap.data.frame_events import KEY_PATTERN, Event, NamedArrays, check_array
from wirelap.errors import InputError

_CHUNK = (256, 256)
# Wire-Cell's layout leaves a square frame ambiguous. This attribute is a number, since libhdf5 can
# loop forever on a damaged variable-length string.
_CHANNELS_FIRST = "channels_first"


def is_hdf5(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


def hdf5_events(path: Path, ident: int | None) -> Iterator[Event]:
    """The events by ascending ident. With `ident`, the others may be left out."""
    with h5py.File(path, "r") as file:
        names = [str(ident)] if str(ident) in file else list(file)
        for name in sorted((n for n in names if re.fullmatch(r"-?[0-9]{1,18}", n)), key=int):
            group = file[name]
            if isinstance(group, h5py.Group):
                matches = filter(None, (re.fullmatch(KEY_PATTERN, key) for key in group))
                arrays: Any = {(m[1], m[2]): partial(_dataset, group, m[0]) for m in matches}
                if arrays:
                    known = "channels-ticks" if _CHANNELS_FIRST in group.attrs else None
                    yield Event(int(name), arrays, known)


def _dataset(group: Any, name: str) -> Any:
    dataset = group[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise InputError(f"{dataset.name} is not an array")
    check_array(dataset.name, dataset.shape, dataset.dtype)
    return dataset


def write_hdf5(path: Path, events: NamedArrays) -> None:
    with h5py.File(path, "w") as file:
        for ident, arrays in events:
            group = file.create_group(str(ident))
            group.attrs[_CHANNELS_FIRST] = 1
            for (kind, tag), array in arrays.items():
                options: dict[str, Any] = {}
                if kind == "frame" and array.size:
                    chunks = tuple(map(min, _CHUNK, array.shape))
                    options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
                group.create_dataset(f"{kind}_{tag}", data=array, **options)
