"""Importing torch takes most of a short command's time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Wrap a command's heavy imports.

    They make many objects that never die. The garbage collector would walk over them again
    and again, and once more at exit. A thread that reads meanwhile needs the GIL after each block
    of its file, so that is handed over sooner.
    """
    if "torch" in sys.modules:
        yield
        return
    interval = sys.getswitchinterval()
    sys.setswitchinterval(interval / 20)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
        sys.setswitchinterval(interval)
