"""Writing events as the `.npy` members of a tar or zip archive, which `archives` reads."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wirelap.data.frames.events import NamedArrays


def write_zip(path: Path, events: NamedArrays) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in _npy_members(events):
            archive.writestr(name, content)


def write_tar(path: Path, events: NamedArrays, mode: Any = "w", **options: Any) -> None:
    # Compressed as one stream: threads would need several, which tarfile's "r|*" cannot read.
    # Wire-Cell would take the extended headers of the default format for members.
    with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT, **options) as archive:
        for name, content in _npy_members(events):
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def _npy_members(events: NamedArrays) -> Iterator[tuple[str, bytes]]:
    for ident, arrays in events:
        for (kind, tag), array in arrays.items():
            content = io.BytesIO()
            np.save(content, array, allow_pickle=False)
            yield f"{kind}_{tag}_{ident}.npy", content.getvalue()
