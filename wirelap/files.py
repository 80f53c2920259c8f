"""Writing files so that a failed run loses nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wirelap.errors import InputError


def check_output(output: Path, endings: tuple[str, ...], source: Path | None = None) -> None:
    """Refuse an output that has none of these endings, or that is the input."""
    if source and source.exists() and output.exists() and output.samefile(source):
        raise InputError(f"{output}: the output would overwrite the input; choose another name")
    if not output.name.lower().endswith(endings):
        raise InputError(f"{output}: the output's name must end in one of {', '.join(endings)}")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same name, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".wirelap-", dir=target.parent) as folder:
        draft = Path(folder, Path(path).name)
        yield draft
        draft.replace(target)
