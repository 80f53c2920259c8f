"""Importing a network or a loss of the user's own, and reporting what goes wrong inside it.

The name must come from the user, in a config or an option. A checkpoint stores it too, but may have
come from anywhere, so its copy is never imported.
"""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from wirelap.configs.reading import suggestion
from wirelap.configs.training import own_file
from wirelap.errors import InputError

_NOT_THE_USERS = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))


def import_class(name: str) -> Callable[..., Any]:
    """The class that `FILE.py:CLASS` or `MODULE:CLASS` names."""
    place, _, attribute = name.rpartition(":")
    if (file := own_file(name)) and not file.is_file():
        raise InputError(f"{name}: no such file")
    # As under `python FILE.py` and `python -m MODULE`, its neighbours can be imported too.
    if (folder := str(file.resolve().parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with running(f"importing {name}"):
        try:
            module = _import_file(file.resolve()) if file else import_module(place)
        except SystemExit as stop:  # It would end our command too, perhaps as a success.
            raise ImportError('it exits; put a script under `if __name__ == "__main__":`') from stop
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        hint = f": {suggestion(attribute, classes)}" if classes else ""
        raise InputError(f"{place}: it has no class {attribute!r}{hint}")
    return found


def _import_file(file: Path) -> ModuleType:
    """Run a file once, under a name that no other file has, and again once it has been edited."""
    source = file.read_bytes()
    name = f"own_{hashlib.sha256(bytes(file) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def running(what: str) -> Iterator[None]:
    """Report an exception from a user's code as bad input, with the user's line that led to it."""
    try:
        yield
    except Exception as error:
        calls = traceback.extract_tb(error.__traceback__)
        own = [call for call in calls if not call.filename.startswith(_NOT_THE_USERS)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{what} failed{place}: {type(error).__name__}: {error}") from error
