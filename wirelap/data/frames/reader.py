"""Reading Wire-Cell frame files into `Frame`s, one event at a time.

`archives` and `hdf5` give each event's named arrays, and `alignment` places those on the rows and
ticks that were asked for. This module chooses among the tags, and says what a file lacks.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from wirelap.data.frame import Frame
from wirelap.data.frames.alignment import (
    ORIENTATIONS,
    Ids,
    StoredFrame,
    foreign_channels,
    read_channels,
    read_dead,
    read_tickinfo,
    whole_numbers,
)
from wirelap.data.frames.archives import tar_events, zip_events
from wirelap.data.frames.events import DEAD_MASK, Event, Key, Needed, check_array, matching, reading
from wirelap.data.frames.hdf5 import hdf5_events, is_hdf5
from wirelap.errors import InputError


def read_frames(
    path: str | os.PathLike[str],
    tag: str | Sequence[str] = "gauss",
    channel_ids: ArrayLike | None = None,
    ticks: tuple[int, int] | None = None,
    *,
    ident: int | None = None,
    orientation: str | None = None,
    rows: ArrayLike | None = None,
    require_ticks: bool = False,
) -> Iterator[Frame]:
    """Yield each event of a tar, zip, npz or HDF5 file. What the file lacks is zero.

    Args:
        tag: gives `(C, T)` data, and a list of tags `(tags, C, T)`. `gauss` finds `gauss1` too.
        channel_ids: `(C,)`, the ID of each row to return. Default: the event's own, ascending.
        ticks: the first and the end tick to return. Default: all that the tags cover.
        ident: read this event alone.
        orientation: `channels-ticks` or `ticks-channels`, which a square HDF5 frame needs.
        rows: the channel ID of each stored row, for a file that does not list them.
        require_ticks: refuse `ticks` that lie outside every event, as the commands do.
    """
    parts = None if channel_ids is None else [channel_ids]
    reader = _Reader.of(path, tag, parts, ticks, ident, orientation, rows, require_ticks)
    return (frame for _, frame in reader.frames())


def read_parts(
    path: str | os.PathLike[str],
    tag: str,
    parts: Sequence[ArrayLike],
    ticks: tuple[int, int] | None = None,
    *,
    ident: int | None = None,
    orientation: str | None = None,
    rows: ArrayLike | None = None,
    whole: bool = False,
) -> Iterator[tuple[int, Frame]]:
    """As `read_frames` with `require_ticks`, but a part of the detector at a time.

    `parts` lists the channel IDs of each part. For each event, this yields the index and the frame
    of each part that it has channels of. An event that has none is one empty frame.
    With `whole`, the parts are all of the detector, and an event far beyond them is refused.
    """
    reader = _Reader.of(path, tag, parts, ticks, ident, orientation, rows, True)
    return replace(reader, whole=whole).frames()


def list_frames(path: str | os.PathLike[str]) -> dict[int, list[str]]:
    """The ident of each event in a file, with its tags as they are stored."""
    with _opening(Path(path)):
        events = _events(Path(path), lambda ident, key: False)
        return {event.ident: sorted(event.tags) for event in events}


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    """Name the file in any error."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    with reading(path):
        yield


def _events(
    path: Path,
    needed: Needed,
    is_whole: Callable[[Event], bool] | None = None,
    ident: int | None = None,
) -> Iterator[Event]:
    with path.open("rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    if is_zip:
        return zip_events(path)
    return hdf5_events(path, ident) if is_hdf5(path) else tar_events(path, needed, is_whole)


def _window(ticks: tuple[int, int]) -> range:
    ends = whole_numbers(ticks, "ticks").tolist()
    if any(abs(end) > 2**32 for end in ends):
        raise InputError(f"ticks must lie within {2**32:,} of 0, not at {ticks}")
    if len(ends) != 2 or ends[0] > ends[1]:
        raise InputError(f"ticks must be (first tick, end tick) in that order, not {ticks}")
    return range(*ends)


@dataclass
class _Reader:
    """One pass over a file. `channel_ids` joins the IDs of all `parts`; None takes any channel."""

    path: Path
    tags: tuple[str, ...]
    single: bool  # whether frames are (C, T), and not (tags, C, T)
    parts: list[Ids]
    channel_ids: Ids | None
    window: range | None
    ident: int | None
    orientation: str | None
    rows: Ids | None
    window_in_doubt: bool  # whether it has to reach some event, and is not yet known to
    whole: bool = False  # whether channels outside the parts are another detector's
    # The tags that some event of the file is known to hold on the wanted channels.
    found: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        tag: str | Sequence[str],
        parts: Sequence[ArrayLike] | None,
        ticks: tuple[int, int] | None,
        ident: int | None,
        orientation: str | None,
        rows: ArrayLike | None,
        require_ticks: bool,
    ) -> Self:
        tags = tuple(tag) if isinstance(tag, Iterable) and not isinstance(tag, str) else (tag,)
        if not tags or not all(isinstance(name, str) for name in tags):
            raise InputError(f"tag must be a name or a list of names, not {tag!r}")
        if orientation not in (None, *ORIENTATIONS):
            known = " or ".join(ORIENTATIONS)
            raise InputError(f"orientation must be {known}, not {orientation!r}")
        lists = [whole_numbers(part, "channel_ids") for part in parts or ()]
        ids = np.concatenate(lists) if lists else None
        if ids is not None and (not len(ids) or not np.diff(np.sort(ids)).all()):
            raise InputError("channel_ids must list at least one channel, and none twice")
        return cls(
            Path(path),
            tags,
            isinstance(tag, str),
            lists,
            ids,
            None if ticks is None else _window(ticks),
            ident,
            orientation,
            None if rows is None else whole_numbers(rows, "rows"),
            require_ticks and ticks is not None,
        )

    def frames(self) -> Iterator[tuple[int, Frame]]:
        ident = self.ident

        def needed(event: int, key: Key) -> bool:
            wanted = any(matching(tag, [key[1]]) for tag in self.tags)
            return ident in (None, event) and (wanted or key == DEAD_MASK or key[0] == "tickinfo")

        with _opening(self.path):
            empty, index = True, 0
            is_whole = self._is_whole if ident is None else None
            for event in _events(self.path, needed, is_whole, ident):
                if ident not in (None, event.ident):
                    continue
                empty = False
                with reading(f"event {event.ident}"):
                    self._refuse_foreign(event)
                    pieces = self._split(event) or {index: event}
                for index in list(pieces):
                    with reading(f"event {event.ident}"):
                        frame = self._frame(pieces.pop(index), index)
                    if not pieces:
                        event.arrays.clear()
                    if self.found != set(self.tags):
                        self._search_other_events()
                    if self.window_in_doubt:
                        self._search_for_window()
                    yield index, frame
                if ident is not None:
                    return
            if empty:
                raise InputError("it holds no frames" if ident is None else f"no event is {ident}")

    def _refuse_foreign(self, event: Event) -> None:
        names = [name for tag in self.tags for name in matching(tag, event.tags)]
        if self.whole and names and self.channel_ids is not None:
            ids = np.concatenate([read_channels(event, name, self.rows) for name in names])
            # With none in common, `_search_other_events` names both ranges of IDs.
            if self._is_ours(ids) and (why := foreign_channels(ids, self.channel_ids)):
                raise InputError(f"{why}. To go on all the same, give --no-check")

    def _split(self, event: Event) -> dict[int, Event]:
        """For each of several parts that the event has channels of, the arrays that hold them."""
        if len(self.parts) < 2 or self.channel_ids is None:
            return {}
        owners = np.repeat(np.arange(len(self.parts)), [len(part) for part in self.parts])
        names: dict[int, list[str]] = {}
        for name in (name for tag in self.tags for name in matching(tag, event.tags)):
            ours = np.isin(self.channel_ids, read_channels(event, name, self.rows))
            for index in np.unique(owners[ours]).tolist():
                names.setdefault(index, []).append(name)
        # One frame may hold several parts, and is then read once.
        last = lru_cache(1)(lambda key: event.arrays[key]())
        arrays = {k: partial(last, k) if k[0] == "frame" else v for k, v in event.arrays.items()}
        return {
            index: replace(
                event, arrays={k: v for k, v in arrays.items() if k[1] in own or k == DEAD_MASK}
            )
            for index, own in names.items()
        }

    def _is_whole(self, event: Event) -> bool:
        names = [name for tag in self.tags for name in matching(tag, event.tags) or [tag]]
        kinds = ("frame", "channels", "tickinfo")
        return all((kind, name) in event.arrays for name in names for kind in kinds)

    def _is_ours(self, ids: Ids) -> bool:
        return self.channel_ids is None or bool(np.isin(ids, self.channel_ids).any())

    def _stored_frames(self, event: Event, tag: str) -> Iterator[StoredFrame]:
        """A tag's arrays on the wanted channels: one for each anode."""
        earlier: dict[str, Ids] = {}
        for name in matching(tag, event.tags):
            ids = read_channels(event, name, self.rows)
            if self._is_ours(ids):
                for other, other_ids in earlier.items():
                    shared = np.intersect1d(ids, other_ids)
                    if len(shared) and self._is_ours(shared):
                        raise InputError(
                            f"tag {tag!r} could be {other!r} or {name!r}, "
                            "which share channels; name one in full"
                        )
                earlier[name] = ids
                stored = StoredFrame.of(event, name, ids, self.orientation)
                self.found.add(tag)
                window = self.window or range(0)
                if max(window.start, stored.ticks.start) < min(window.stop, stored.ticks.stop):
                    self.window_in_doubt = False
                yield stored

    def _frame(self, event: Event, index: int) -> Frame:
        layers = [list(self._stored_frames(event, tag)) for tag in self.tags]
        parts = [part for layer in layers for part in layer]
        if len({(part.time, part.tick) for part in parts}) > 1:
            clocks = ", ".join(f"{p.tag!r} {p.time:g} and {p.tick:g} ns" for p in parts)
            raise InputError(f"the tags differ in start time or tick length: {clocks}")
        time, tick = Frame.time, Frame.tick
        if names := [part.tag for part in parts] or event.tags:
            time, tick, _ = read_tickinfo(event, names[0])

        listed = np.concatenate([np.zeros(0, np.int64), *(part.channel_ids for part in parts)])
        ids, window = self.parts[index] if self.parts else np.unique(listed), self.window
        if window is None:
            spans = [part.ticks for part in parts if part.ticks] or [range(0)]
            window = range(min(s.start for s in spans), max(s.stop for s in spans))
        check_array("the frame", (len(ids), len(window)), np.dtype(np.float32))
        data = np.zeros((len(layers), len(ids), len(window)), np.float32)
        for out, layer in zip(data, layers, strict=True):
            for part in layer:
                part.copy_to(out, ids, window)
        dead = read_dead(event, ids, window)
        data, absent = data[0] if self.single else data, tuple(ids[~np.isin(ids, listed)].tolist())
        return Frame(
            event.ident, data, ids.copy(), dead, time, tick, window.start, self.tags, absent=absent
        )

    def _search_for_window(self) -> None:
        """Tell an event that is empty at the ticks asked for from a window outside the file."""
        ends: list[int] = []
        for event in _events(self.path, lambda ident, key: key[0] != "frame", ident=self.ident):
            with reading(f"event {event.ident}"):
                for tag in self.tags if self.ident in (None, event.ident) else ():
                    for stored in self._stored_frames(event, tag):
                        ends += [stored.ticks.start, stored.ticks.stop] if stored.ticks else []
                        if not self.window_in_doubt:
                            return
        if ends and self.window is not None:
            raise InputError(
                f"the ticks {self.window.start} to {self.window.stop} (--ticks) lie outside its "
                f"frames, which have ticks {min(ends)} to {max(ends)}"
            )
        self.window_in_doubt = False

    def _search_other_events(self) -> None:
        """Tell an event with no traces, which is zero, from a wrong tag or a wrong map."""
        present: set[str] = set()
        foreign: dict[str, list[int]] = {}
        for event in _events(self.path, lambda ident, key: key[0] == "channels"):
            present.update(event.tags)
            for tag in set(self.tags) - self.found:
                for name in matching(tag, event.tags):
                    with reading(f"event {event.ident}"):
                        ids = read_channels(event, name, self.rows)
                    if self._is_ours(ids):
                        self.found.add(tag)
                    elif len(ids):
                        foreign.setdefault(tag, []).extend([int(ids.min()), int(ids.max())])
            if self.found == set(self.tags):
                return
        for tag in (tag for tag in self.tags if tag not in self.found):
            if tag in foreign and self.channel_ids is not None:
                raise InputError(
                    f"no channel in common with the map: tag {tag!r} has IDs {min(foreign[tag])} "
                    f"to {max(foreign[tag])}, and the map {self.channel_ids.min()} to "
                    f"{self.channel_ids.max()}; is the map of another anode?"
                )
            if not matching(tag, sorted(present)):
                listed = ", ".join(map(repr, sorted(present))) or "none"
                raise InputError(f"there is no tag {tag!r}; the tags present are {listed}")
        self.found.update(self.tags)
