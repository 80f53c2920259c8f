"""Showing text that came from users' files."""


def printable(text: str) -> str:
    """Escape control characters, so that a name in a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def complaint(error: Exception) -> str:
    """An error's message, without the number that Python puts before the system's."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
