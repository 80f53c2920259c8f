"""Frames as `<kind>_<tag>_<ident>.npy` members of a tar or zip archive, never extracted."""

import io
import mmap
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wirelap.data.frames.events import IDENT_PATTERN, KEY_PATTERN, Event, Key, Needed, reading
from wirelap.data.frames.npy import read_npy
from wirelap.errors import InputError

_HELD_BYTES = 2**29  # of one compressed event's frames; a whole detector's would not fit in memory
_NAME = re.compile(rf"{KEY_PATTERN}_({IDENT_PATTERN})\.npy")


class _Member(NamedTuple):
    ident: int
    key: Key
    name: str
    size: int
    open: Callable[[], Any]
    open_later: Callable[[], Any]

    def read(self, later: bool) -> NDArray[Any]:
        with (self.open_later if later else self.open)() as stream:
            return read_npy(stream, self.name, self.size)


def _member(path: str, size: int, *openers: Callable[[], Any]) -> Iterator[_Member]:
    """The member, if its name is that of a frame's array."""
    if match := _NAME.fullmatch(PurePosixPath(path).name):
        yield _Member(int(match[3]), (match[1], match[2]), path, size, openers[0], openers[-1])


def _indexed(members: Iterable[_Member], keep: Needed = lambda ident, key: False) -> list[Event]:
    """The events of members in any order. Those to `keep` are read as they pass, while they fit."""
    events: dict[int, Event] = {}
    held = 0
    for member in members:
        event = events.setdefault(member.ident, Event(member.ident, orientation="channels-ticks"))
        if member.key in event.arrays:
            raise InputError(f"{member.name} occurs twice; each event needs an ident of its own")
        event.arrays[member.key] = partial(member.read, later=True)
        if keep(member.ident, member.key) and (held < _HELD_BYTES or member.key[0] != "frame"):
            held += member.size
            with reading(f"event {member.ident}"):
                event.arrays[member.key] = partial(np.asarray, member.read(later=False))
    return list(events.values())


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip, so that a damaged directory is an error and never hides a member."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = data.rfind(b"PK\3\4")  # of the last member, whose name follows it
            name = _NAME.search(data[header : header + 256].decode("latin-1"))
        place = f" in or after event {name[3]}" if name else ""
        raise InputError(f"it is damaged or truncated{place}: the zip file's directory is missing")
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            # The directory has no checksum. Opening a member compares the two copies of its name.
            with reading(info.filename):
                archive.open(info).close()
                if b"PK\1\2" in info.comment + info.extra:
                    raise zipfile.BadZipFile("its entry in the directory runs over the next")
        yield archive


def zip_events(path: Path) -> Iterator[Event]:
    with open_zip(path) as archive:
        yield from _indexed(
            member
            for info in archive.infolist()
            for member in _member(info.filename, info.file_size, partial(archive.open, info))
        )


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged header for the archive's end, which would drop events unseen."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error


def open_tar(path: Path) -> tarfile.TarFile:
    """Open a tar of any compression, so that damage is an error and never a silent end."""
    try:
        # Like Wire-Cell, read on past an end marker: archives are often joined with `cat`.
        return tarfile.open(path, tarinfo=_StrictHeader, ignore_zeros=True)
    except tarfile.ReadError as error:
        raise InputError(
            "it is not a tar, zip, npz or HDF5 file, or its start is damaged or truncated"
        ) from error


def _is_plain(archive: tarfile.TarFile) -> bool:
    return isinstance(archive.fileobj, io.BufferedReader)


def tar_files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """The files of a tar. A plain one that was cut between two of them is an error too."""
    end = 0
    for info in archive:
        end = archive.offset
        if info.isfile():
            yield info
    if _is_plain(archive) and archive.fileobj.tell() <= end:
        raise tarfile.ReadError("the archive's end marker is missing")


def _tar_members(archive: tarfile.TarFile, follower: tarfile.TarFile) -> Iterator[_Member]:
    place = ""
    try:
        for info in tar_files(archive):
            openers = (partial(tar.extractfile, info) for tar in (archive, follower))
            for member in _member(info.name, info.size, *openers):
                place = f" in or after event {member.ident}"
                yield member
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"it is damaged or truncated{place}: {error}") from error


def tar_events(
    path: Path, needed: Needed, is_whole: Callable[[Event], bool] | None
) -> Iterator[Event]:
    """The events of a tar archive.

    Going back in a compressed one means starting again, so its `needed` arrays are read as they
    pass. Those that do not fit in memory are read when asked for, by a second reader that follows
    the first. With `is_whole`, each event is given as soon as it has passed, and the next is not
    yet read. Members that are not grouped by event cost a pass of their own to find.
    """
    done: dict[int, set[Key]] = {}

    def keep(ident: int, key: Key) -> bool:
        if needed(ident, key) and ident in done and key[0] != "tickinfo":
            raise InputError(
                f"{key[0]}_{key[1]}_{ident}.npy lies apart from the rest of its event, or two "
                "events share an ident; group the members by event, or decompress the archive"
            )
        return needed(ident, key)

    with open_tar(path) as archive, open_tar(path) as follower:
        passing = partial(_tar_members, archive, follower)
        if _is_plain(archive):
            yield from _indexed(passing())
            return
        if is_whole is None:
            yield from _indexed(passing(), keep)
            return
        for ident, members in groupby(passing(), lambda member: member.ident):
            (event,) = _indexed(members, keep)
            if ident not in done:
                if not is_whole(event):
                    break
                done[ident] = set(event.arrays)
                yield event
        else:
            return
        rest = (m for m in passing() if m.ident not in done or m.key not in done[m.ident])
        events = _indexed(rest, lambda ident, key: keep(ident, key) and key[0] != "frame")
        yield from (event for event in events if event.ident not in done)
