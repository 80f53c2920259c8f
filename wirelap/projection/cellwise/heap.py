"""Handing freed memory back to the system.

A block of `cellwise` may leave small plans or autograd nodes between its large, freed temporaries.
glibc then cannot fit the next block's aligned tensors into those holes, and the heap would grow by
megabytes with every block.
"""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def release() -> None:
    if _trim is not None:
        _trim(0)
