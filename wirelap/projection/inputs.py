"""Turns what users may pass in place of a tensor into one: NumPy arrays, lists and `.pt` files.

The public methods call these first. Shapes and types are checked afterwards, by `arguments`.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from wirelap.errors import InputError

Array = Tensor | NDArray[Any]
Arrays = Array | Sequence[Array | None]  # one for all the planes, or one for each

_FACE = re.compile(r"cells_chans_f(\d+)")


def tensors(like: object, *items: object) -> Sequence[Any]:
    """The items, with each NumPy array copied to a tensor on the device of `like`."""
    for x in items:
        if not (x is None or isinstance(x, Tensor)):
            return [_converted(like, x) for x in items]
    return items  # as quickly as can be, for small calls


def _check_numbers(array: NDArray[Any]) -> None:
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise InputError(f"an array must hold real numbers or bools, not {array.dtype}")


def _converted(like: object, x: object) -> object:
    if isinstance(x, (list, tuple)):
        return list(tensors(like, *x))
    if not isinstance(x, np.ndarray):
        return x
    if not torch.compiler.is_compiling():
        _check_numbers(x)
        # torch cannot share an array that is read-only, reversed or byte-swapped. Nor would
        # autograd notice if a shared one changed before backward.
        x = x.astype(x.dtype.newbyteorder("="))
    return torch.as_tensor(x, device=like.device if isinstance(like, Tensor) else None)


def in_place(out: Array) -> Tensor:
    """`out` as a tensor that shares its memory."""
    if not isinstance(out, np.ndarray):
        return out
    _check_numbers(out)
    if not (out.flags.writeable and out.dtype.isnative and min(out.strides, default=0) >= 0):
        raise InputError("out is an array that is read-only, reversed or byte-swapped; copy it")
    return torch.from_numpy(out)


def as_integers(name: str, given: Tensor | ArrayLike) -> Tensor:
    """A tensor of any integer type. An empty list or tensor is accepted whatever its type."""
    if not isinstance(given, Tensor):
        try:
            array = np.asarray(given)
        except ValueError:
            raise InputError(f"{name} has rows of different lengths") from None
        if array.size and array.dtype.kind not in "iu":
            raise InputError(f"{name} must be integers, not {array.dtype}")
        kind = np.int32 if np.can_cast(array.dtype, np.int32) else np.int64
        return torch.from_numpy(array.astype(kind))
    if not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool):
        return given
    if given.numel():
        raise InputError(f"{name} must be integers, not {given.dtype}")
    return given.long()


def as_indices(indices: Tensor | ArrayLike) -> Tensor:
    """An (N,) or (K, N) integer tensor. Its values are checked when it is planned."""
    indices = as_integers("indices", indices)
    if indices.ndim not in (1, 2) or indices.shape[:-1] == (0,):
        raise InputError(f"indices must be (N,) or (K, N) with K > 0, not {tuple(indices.shape)}")
    return indices


def read_cells_chans(path: str | os.PathLike[str]) -> Tensor:
    """Read one (3, N) tensor, or join `cells_chans_f0`, `cells_chans_f1`, ... in that order."""
    with Path(path).open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch reports damage with a dozen types
            raise InputError(f"{path}: damaged, or not a torch file of plain tensors") from error
    faces = [stored]
    if isinstance(stored, dict):
        found = {int(m[1]): stored[key] for key in stored if (m := _FACE.fullmatch(str(key)))}
        if not found:
            raise InputError(f"{path}: no cells_chans_f0 among its keys {list(stored)[:10]}")
        faces = [found[face] for face in sorted(found)]
    for face in faces:
        if not isinstance(face, Tensor) or face.ndim != 2 or len(face) != 3:
            what = tuple(face.shape) if isinstance(face, Tensor) else type(face).__name__
            raise InputError(f"{path}: cells_chans must be a (3, N) tensor, not {what}")
    return torch.cat(faces, 1)
