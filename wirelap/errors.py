"""The error that bad input raises."""


class InputError(ValueError):
    """A file, config or argument is wrong. The message names the place and the cause."""
