"""Writing the archives that `frame_archives` reads."""

import io
import os
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from wirelap.data.frame_events import NamedArrays

Compress = Callable[[bytes], bytes]

# Odd, so that a file which has lost its last pieces does not end neatly between two members.
_PIECE_BYTES = 2**20 - 1
_THREADS = min(os.cpu_count() or 1, 8)


def write_zip(path: Path, events: NamedArrays) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in _npy_members(events):
            archive.writestr(name, content.getbuffer())


def write_tar(path: Path, events: NamedArrays, compress: Compress | None = None) -> None:
    with path.open("wb") as file:
        if compress is None:
            _write_members(file, events)
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            pieces = _Pieces(file, compress, pool)
            _write_members(pieces, events)
            pieces.finish()


def _write_members(file: Any, events: NamedArrays) -> None:
    # Wire-Cell would take the extended headers of the default format for members.
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in _npy_members(events):
            info = tarfile.TarInfo(name)
            info.size = content.getbuffer().nbytes
            archive.addfile(info, content)


def _npy_members(events: NamedArrays) -> Iterator[tuple[str, io.BytesIO]]:
    for ident, arrays in events:
        for (kind, tag), array in arrays.items():
            content = io.BytesIO()
            np.save(content, array, allow_pickle=False)
            content.seek(0)
            yield f"{kind}_{tag}_{ident}.npy", content


class _Pieces:
    """A file that is compressed on several threads, a piece at a time.

    gzip, bzip2 and xz all define streams laid end to end as one, and Wire-Cell reads them so.
    """

    def __init__(self, file: IO[bytes], compress: Compress, pool: ThreadPoolExecutor) -> None:
        self._file, self._compress, self._pool = file, compress, pool
        self._unsent, self._size = bytearray(), 0
        self._sent: deque[Future[bytes]] = deque()

    def tell(self) -> int:
        return self._size

    def write(self, content: bytes) -> None:
        self._size += len(content)
        self._unsent += content
        while len(self._unsent) > _PIECE_BYTES:
            self._send(backlog=2 * _THREADS)

    def finish(self) -> None:
        self._send(backlog=0)

    def _send(self, backlog: int) -> None:
        self._sent.append(self._pool.submit(self._compress, bytes(self._unsent[:_PIECE_BYTES])))
        del self._unsent[:_PIECE_BYTES]
        while len(self._sent) > backlog:
            self._file.write(self._sent.popleft().result())
