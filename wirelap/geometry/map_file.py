"""A `CellMap`'s fields to and from an HDF5 file, whose layout `docs/maps.md` describes."""

import os
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from wirelap.configs import DetectorConfig
from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry.cells import FINDERS
from wirelap.geometry.face import measure_faces
from wirelap.geometry.wires import FaceWires, Wires
from wirelap.hdf5 import create_hdf5, open_hdf5
from wirelap.memory import check_memory

FORMAT_VERSION = 1
Arrays = dict[str, NDArray[Any]]
Fields = dict[str, Any]

# The type and shape of each dataset, for N cells, C channels, F faces and W wires.
_OF_MAP: dict[str, tuple[str, tuple[str | int, ...]]] = {
    "channel_ids": ("<i8", ("C",)),
    "planes": ("<i8", ("C",)),
    "dead": ("bool", ("C",)),
    "cells_chans": ("<i4", (3, "N")),
    "wires": ("<i4", (3, "N")),
    "face": ("<i4", ("N",)),
    "centers": ("<f4", ("N", 3)),
    "areas": ("<f4", ("N",)),
}
_TEXTS = ("definition", "source", "source_hash", "config")
_DATASETS = (
    _OF_MAP
    | {
        "faces": ("<i8", ("F", 2)),
        "wire_counts": ("<i8", ("F", 3)),
        "wire_ends": ("<f8", ("W", 2, 3)),
        "wire_channels": ("<i8", ("W",)),
    }
    | dict.fromkeys(_TEXTS, ("S", ()))
)


def write(path: str | os.PathLike[str], fields: Fields) -> None:
    """Write the fields of a map. Of its faces only the wires are stored."""
    faces = [face.source for face in fields["layout"]]
    planes = [plane for face in faces for plane in face.planes]
    config = fields["config"].model_dump_json(exclude_unset=True) if fields["config"] else ""
    texts = (fields["definition"], fields["source"], fields["source_hash"], config)
    values = (
        {name: fields[name] for name in _OF_MAP}
        | {
            "faces": [(face.anode, face.ident) for face in faces],
            "wire_counts": np.reshape([len(plane.channels) for plane in planes], (-1, 3)),
            "wire_ends": np.concatenate([plane.ends for plane in planes]),
            "wire_channels": np.concatenate([plane.channels for plane in planes]),
        }
        | {name: text.encode(errors="replace") for name, text in zip(_TEXTS, texts, strict=True)}
    )
    # From format 1.10 on, HDF5 checks its own metadata; our checksums cover the rest.
    with replacing(path) as draft, create_hdf5(draft, libver=("v110", "v110")) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for name, (dtype, _) in _DATASETS.items():
            array = np.asarray(values[name], dtype, order="C")
            file.create_dataset(name, data=array).attrs["crc32"] = zlib.crc32(array.data)


def read(path: str | os.PathLike[str]) -> Fields:
    """The fields of a stored map, checked."""
    Path(path).open("rb").close()  # a missing file gets the usual error, not HDF5's
    if not h5py.is_hdf5(path):
        raise InputError(f"{path}: not a map, since it is not HDF5; make one with `wirelap build`")
    try:
        with open_hdf5(path) as file:
            _check_version(file)
            arrays = _read_arrays(file)
        return _assemble(arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: damaged map: {error}") from None


def _check_version(file: h5py.File) -> None:
    if "format_version" not in file.attrs:
        raise InputError("not a map, since it has no format_version; make one with `wirelap build`")
    if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
        raise InputError(
            f"format_version {version} is newer than this wirelap reads ({FORMAT_VERSION}); "
            "upgrade wirelap"
        )
    if version < 1:
        raise ValueError(f"format_version is {version}")


def _read_arrays(file: h5py.File) -> Arrays:
    sizes: dict[str | int, int] = {2: 2, 3: 3}
    for name, (dtype, shape) in _DATASETS.items():
        found = file.get(name)
        if not isinstance(found, h5py.Dataset):
            raise ValueError(f"the dataset {name} is missing")
        wanted = tuple(sizes.setdefault(*pair) for pair in zip(shape, found.shape, strict=False))
        typed = found.dtype.kind == "S" if dtype == "S" else found.dtype == dtype
        if not typed or len(shape) != found.ndim or wanted != found.shape:
            raise ValueError(f"{name} is {found.dtype} {found.shape}, which does not fit the rest")
    check_memory(sum(file[name].nbytes for name in _DATASETS), f"a map of {sizes['N']:,} cells")
    arrays = {}
    for name in _DATASETS:
        arrays[name] = file[name][...]
        if zlib.crc32(arrays[name].data) != file[name].attrs.get("crc32"):
            raise ValueError(f"{name} does not match its checksum")
    return arrays


def _assemble(arrays: Arrays) -> Fields:
    definition, source, source_hash, config = (arrays[name].item().decode() for name in _TEXTS)
    if definition not in FINDERS:
        raise ValueError(f"unknown definition {definition!r}")
    bounds = {"cells_chans": len(arrays["planes"]), "face": len(arrays["faces"]), "planes": 3}
    for name, stop in bounds.items():
        if arrays[name].min(initial=0) < 0 or arrays[name].max(initial=0) >= stop:
            raise ValueError(f"{name} has a value outside 0 to {stop - 1}")
    cuts = np.cumsum(arrays["wire_counts"])[:-1]
    planes = list(
        map(Wires, np.split(arrays["wire_ends"], cuts), np.split(arrays["wire_channels"], cuts))
    )
    faces = [
        FaceWires(anode, ident, tuple(planes[3 * f : 3 * f + 3]))
        for f, (anode, ident) in enumerate(arrays["faces"].tolist())
    ]
    return dict(
        **{name: arrays[name] for name in _OF_MAP},
        layout=measure_faces(faces),
        definition=definition,
        source=source,
        source_hash=source_hash,
        config=DetectorConfig.model_validate_json(config) if config else None,
    )
