"""The primitives as Triton kernels."""

from wirelap.projection.backends.cuda.extremes import pair_extremes
from wirelap.projection.backends.cuda.finding import active
from wirelap.projection.backends.cuda.gathering import dot, gather
from wirelap.projection.backends.cuda.pairing import pair
from wirelap.projection.backends.cuda.routing import route
from wirelap.projection.backends.cuda.scattering import scatter
from wirelap.projection.backends.cuda.softmax import exponentials, moments

__all__ = [
    "active",
    "dot",
    "exponentials",
    "gather",
    "moments",
    "pair",
    "pair_extremes",
    "route",
    "scatter",
]
