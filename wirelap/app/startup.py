"""Importing torch with the garbage collector paused, for the commands on frames.

The import is most of a command on one file, and this takes about a quarter off such a command.
"""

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
        # Triton's bindings report every object that is still frozen at exit as a leak.
        atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
        sys.setswitchinterval(interval)
