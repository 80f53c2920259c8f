"""Reading `cells_chans.pt` files."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from wirelap.errors import InputError

_FACE = re.compile(r"cells_chans_f(\d+)")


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
