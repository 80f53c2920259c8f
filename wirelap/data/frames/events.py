"""`Event`: the named arrays of one event, as each format gives them to `reader`.

The limits and the errors that all formats share are here too.
"""

import lzma
import math
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wirelap.errors import InputError, naming

MAX_ARRAY_BYTES = 8 * 2**30

# What the decompressors, NumPy's header parser and h5py raise on a damaged file.
_DAMAGE: tuple[type[Exception], ...] = (
    *(OSError, EOFError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, SyntaxError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)
with suppress(ImportError):  # Python can be built without it.
    from compression.zstd import ZstdError

    _DAMAGE += (ZstdError,)

Key = tuple[str, str]
"""An array's kind (frame, channels, tickinfo or chanmask) and tag."""

KEY_PATTERN = r"(frame|channels|tickinfo|chanmask)_(.*)"
IDENT_PATTERN = r"-?[0-9]{1,18}"
DEAD_MASK: Key = ("chanmask", "bad")

Needed = Callable[[int, Key], bool]
"""Whether the reader will ask for an array of the event with that ident."""

NamedArrays = Iterable[tuple[int, dict[Key, NDArray[Any]]]]
"""The ident and the arrays of each event to be written. An event may come in several pieces."""


@dataclass
class Event:
    """One event as its file stores it.

    Attributes:
        ident: the event's number.
        arrays: for each array, a function that gives it, or something sliced like it.
        orientation: that of a square frame, where the file settles it.
    """

    ident: int
    arrays: dict[Key, Callable[[], Any]] = field(default_factory=dict)
    orientation: str | None = None

    @property
    def tags(self) -> list[str]:
        """In the file's order, in which a compressed archive is quickest to read."""
        return list(dict.fromkeys(tag for kind, tag in self.arrays if kind != "chanmask"))


def matching(tag: str, stored: Sequence[str]) -> list[str]:
    """The stored tags that `tag` stands for: itself, or else itself with each anode's number."""
    return [tag] if tag in stored else [s for s in stored if s.rstrip("0123456789") == tag]


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Name `place` in any error, and report a library's errors as damage."""
    with naming(place):
        try:
            yield
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"it is damaged or truncated: {error}") from error


def check_array(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse an array that is no numbers or is too large, before it takes any memory."""
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype}, not real numbers")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{name} has shape {shape}, which takes {size / 2**30:,.1f} GiB; "
            f"the limit for one array is {MAX_ARRAY_BYTES // 2**30} GiB"
        )
