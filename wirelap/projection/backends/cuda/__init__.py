"""The backend for NVIDIA GPUs: the functions of `Backend`, as Triton kernels.

    cells/          kernels that read or write cell tensors: gather, scatter, softmax
    coincidence/    kernels that go from a frame to a frame along each row's runs
    active.py       the search for lit (cell, tick) pairs
    codegen.py      the kernel of a fused `cellwise` function; `random_bits.py` draws its dropout
    launch.py       starts a kernel; `tuning.py` has the sizes that it is started with
    replay.py       repeats a call's launches without working them out again

A kernel is started as many *programs*, Triton's word for a group of threads that work together on
small arrays. No two programs add into the same number, so results repeat to the bit.
`docs/kernels.md` explains the methods, and defines the other words.
"""

# These imports are the backend's functions.
# ruff: noqa: F401
# mypy: implicit-reexport

from wirelap.projection.backends.cuda.active import active
from wirelap.projection.backends.cuda.cells.gather import combine_gradient, dot, gather
from wirelap.projection.backends.cuda.cells.route import route
from wirelap.projection.backends.cuda.cells.scatter import scatter
from wirelap.projection.backends.cuda.cells.softmax import exponentials, moments, softmax_gradient
from wirelap.projection.backends.cuda.codegen import run_steps
from wirelap.projection.backends.cuda.coincidence.extremes import pair_extremes
from wirelap.projection.backends.cuda.coincidence.sums import pair
from wirelap.projection.backends.cuda.random_bits import random_bits
from wirelap.projection.backends.reference import near, search  # sorted searches, as torch has

# `cellwise` composes the first of these shortcuts in blocks, and `ops` the others.
project_steps = mp2_and_mp3 = coincidence_gradient = None
NARROW = False
