"""The primitives as Triton kernels."""

from wirelap.projection.backends.cuda.extremes import pair_extremes
from wirelap.projection.backends.cuda.finding import active
from wirelap.projection.backends.cuda.gathering import combine_gradient, dot, gather
from wirelap.projection.backends.cuda.pairing import pair
from wirelap.projection.backends.cuda.programs import run_steps
from wirelap.projection.backends.cuda.routing import route
from wirelap.projection.backends.cuda.scattering import scatter
from wirelap.projection.backends.cuda.softmax import (
    exponentials,
    moments,
    scaled_exponentials,
    softmax_gradient,
)

__all__ = [
    "active",
    "combine_gradient",
    "dot",
    "exponentials",
    "gather",
    "moments",
    "pair",
    "pair_extremes",
    "route",
    "run_steps",
    "scaled_exponentials",
    "scatter",
    "softmax_gradient",
]
