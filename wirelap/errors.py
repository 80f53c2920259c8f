"""The error that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, config or argument is wrong. The message names the place and the cause."""


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put `place` in front of any complaint about the input."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
