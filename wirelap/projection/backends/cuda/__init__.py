"""The primitives as Triton kernels."""

from wirelap.projection.backends.cuda.finding import active
from wirelap.projection.backends.cuda.gathering import dot, gather
from wirelap.projection.backends.cuda.pairing import pair, pair_extremes
from wirelap.projection.backends.cuda.routing import route
from wirelap.projection.backends.cuda.scattering import scatter

__all__ = ["active", "dot", "gather", "pair", "pair_extremes", "route", "scatter"]
