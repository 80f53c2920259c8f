"""A sweep's operands as its body sees them: in place, or staged. None gives None throughout."""

from typing import Any

from wirelap.projection.backends.compiling import helper
from wirelap.projection.backends.cpu.access import interleaved, item, load, picked, store
from wirelap.projection.backends.cpu.cells.blocks import BUFFER, Rows, Stream
from wirelap.projection.backends.cpu.cells.columns import locate_tiles
from wirelap.projection.backends.cpu.memory import Array, Flat
from wirelap.projection.backends.cpu.simd import Lanes, masked
from wirelap.projection.backends.cpu.tiles import BAND, copy_in, copy_out

AHEAD = 2  # blocks between the one being read and the one being prefetched

# A band's first tile, its number of tiles, and their lanes.
Band = tuple[int, int, int]
# A block's first cell and length; its tile's first column in the band; the band's columns; lanes.
Place = tuple[int, int, int, int, int]
# Where a block is staged, and the offsets of the band's columns.
Room = tuple[Array, Array]


@helper
def _stage(
    tile: Array, to: int, source: Flat, offsets: Array, place: Place, few: Lanes | None
) -> None:
    """`copy_in`, also for tiles of 2 or 4 lanes, for which `few` is as many zeros."""
    array, step, (first, rows, at, _, lanes) = source[0], source[1][1], place
    if few is None:
        copy_in(tile, to, lanes, array, step, offsets, at, first, rows)
    else:
        places, done = load(offsets, at, few), rows // 8 * 8 if step == 1 else 0
        places = masked(places > few, places)
        for row in range(0, done, 8):
            store(tile, to + row * lanes, interleaved(array, first + row, places))
        for row in range(done, rows):
            store(tile, to + row * lanes, picked(array, (first + row) * step, places))


@helper
def repack(
    frame: Flat | None, packed: Array, to: int, offsets: Array, height: int, band: Band, few: Lanes
) -> None:
    if frame is not None:
        first, tiles, lanes = band
        locate_tiles(offsets, frame[1], first, tiles, lanes)
        for at in range(0, tiles * lanes if lanes > 1 else 0, lanes):
            _stage(packed, to + at * height, frame, offsets, (0, height, at, 0, lanes), few)


@helper
def rows_of(
    frame: Flat | None, packed: Array, to: int, offsets: Array, height: int, place: Place
) -> Rows | None:
    if frame is None:
        return None
    _, _, at, _, lanes = place
    if lanes == 1:
        return Rows(frame[0], item(offsets, 0), frame[1][1])
    return Rows(packed, to + at * height, lanes)


@helper
def enter(cells: Flat | None, room: Room, band: Band) -> None:
    if cells is not None:
        locate_tiles(room[1], cells[1], *band)


@helper
def _stream(cells: Flat, room: Room, place: Place, direct: bool) -> Stream:
    (source, shape), (staged, offsets), (start, length, at, columns, lanes) = cells, room, place
    first, step = item(offsets, at), shape[1]
    rows = Rows(source, first + start * step, step) if direct else Rows(staged, 0, lanes)
    later = (start + AHEAD * BUFFER // lanes) * step
    if step <= columns:  # The band is all of each row, so one stream serves every tile.
        return Stream(rows, direct, source, item(offsets, 0) + later + at * length, lanes)
    return Stream(rows, direct, source, first + later, step)


@helper
def stream_of(cells: Flat | None, room: Room, place: Place, few: Lanes) -> Stream | None:
    """Columns that lie side by side are read where they are. Spare lanes get whatever follows.

    A single column is always contiguous, so that a body can read eight of its cells at once.
    """
    if cells is None:
        return None
    (source, shape), (staged, offsets), (start, length, at, _, lanes) = cells, room, place
    end = item(offsets, at) + (start + length - 1) * shape[1] + max(8, lanes)
    direct = (item(offsets, BAND + at // lanes) > 0) & (end <= len(source))
    direct &= (lanes > 1) | (shape[1] == 1)
    if not direct:
        _stage(staged, 0, cells, offsets, place, few)
    return _stream(cells, room, place, direct)


@helper
def output(cells: Flat | None, room: Room, place: Place, stop: int) -> Stream | None:
    """Spare lanes may spill over the next cells, if the task, which ends at `stop`, has those."""
    if cells is None:
        return None
    start, length, at, _, lanes = place
    width = item(room[1], BAND + at // lanes)
    spills = (width == cells[1][1]) & (start + length + lanes <= stop)
    return _stream(cells, room, place, (width == lanes) | spills)


@helper
def flush(cells: Flat | None, room: Room, place: Place, lanes: int, stream: Any) -> None:
    """The copy is faster for `lanes` that is a constant."""
    if cells is not None and not stream.direct:
        start, length, at, _, _ = place
        copy_out(room[0], 0, lanes, cells[0], cells[1][1], room[1], at, start, length)
