"""exp, log, tanh and the like, as polynomials in the steps that every backend has.

Left to the C library, they would be computed for one number at a time, not for a whole vector
register. `rules.py` uses them; they agree with torch's to a few units in the last place.
"""

from collections.abc import Iterable
from functools import cache
from math import erfc, factorial, inf, isnan, nan, pi, sqrt
from math import log as ln

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from wirelap.projection.backends.steps import Unfusable
from wirelap.projection.cellwise.fusing.symbols import Operand, Symbols, apply, where


def _polynomial(x: Symbols, coefficients: Iterable[float]) -> Symbols:
    first, *rest, last = coefficients
    total = x * last
    for coefficient in reversed(rest):
        total = (total + coefficient) * x
    return total + first


def _terms(x: Symbols, single: int, double: int) -> range:
    return range(double if x.program.double else single)


def is_nan(x: Symbols) -> Symbols:
    return apply("!=", x, x)


def maximum(a: Symbols, b: Operand) -> Symbols:
    """NaN if either is."""
    larger = where(a < b, b, a)
    if isinstance(b, Symbols):
        return where(is_nan(b), b, larger)
    return a + b if isnan(b) else larger


def minimum(a: Symbols, b: Operand) -> Symbols:
    return -maximum(-a, -b)


def reciprocal(x: Symbols) -> Symbols:
    return apply("div", 1, x)


def power(x: Symbols, exponent: Operand) -> Symbols:
    if isinstance(exponent, Symbols) or not abs(exponent) <= 16:
        raise Unfusable("it has a tensor or a large number as an exponent")
    if exponent < 0:
        return power(reciprocal(x), -exponent)
    if exponent == 0:
        return where(is_nan(x), 1, 1)
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent % 1:
        return where(apply("==", x, -inf), inf, exp(log(x) * exponent))
    return x if exponent == 1 else x * power(x, exponent - 1)


def exp(x: Symbols) -> Symbols:
    # Squaring gives the overflow and the subnormals that the step itself lacks.
    root = apply("exp", minimum(x * 0.5, 700 if x.program.double else 80))
    return root * root


def expm1(x: Symbols) -> Symbols:
    series = _polynomial(x, (1 / factorial(n + 1) for n in _terms(x, 7, 14)))
    return where(apply("abs", x) < 0.4, x * series, exp(x) - 1)


def sigmoid(x: Symbols) -> Symbols:
    return reciprocal(exp(-x) + 1)


def tanh(x: Symbols) -> Symbols:
    less = expm1(apply("abs", x) * -2)
    return apply("copysign", less / (less + 2), x)


def log(x: Symbols) -> Symbols:
    tiny = x < 2.0**-100
    normal = where(tiny, x * 2.0**60, x)
    mantissa = apply("mantissa", normal)
    high = mantissa > sqrt(2)
    mantissa = where(high, mantissa * 0.5, mantissa)
    exponent = apply("exponent", normal) + high - tiny * 60
    s = (mantissa - 1) / (mantissa + 1)
    value = exponent * ln(2) + s * _polynomial(s * s, (2 / (2 * n + 1) for n in _terms(x, 5, 11)))
    return where(x > 0, where(x < inf, value, x), where(apply("==", x, 0), -inf, nan))


def log1p(x: Symbols) -> Symbols:
    # The quotient undoes the rounding of the sum.
    kept = (x + 1) - 1
    return where(apply("==", kept, 0), x, log(x + 1) * where(x < inf, x / kept, 1))


@cache
def _erfc_fit(degree: int) -> list[float]:
    """e^(x^2) erfc(x) for x from 0.5 to 6, as a polynomial in (x - 2) / (x + 2)."""

    def scaled(t: float) -> float:
        x = 2 * (1 + t) / (1 - t)
        return float(np.exp(x * x) * erfc(x))

    fit = Chebyshev.interpolate(np.vectorize(scaled), degree, domain=(-0.6, 0.5))
    return [float(c) for c in fit.convert(kind=Polynomial).coef]


def erf(x: Symbols) -> Symbols:
    size = minimum(apply("abs", x), 6)
    taylor = (2 / sqrt(pi) * (-1) ** n / (factorial(n) * (2 * n + 1)) for n in _terms(x, 6, 12))
    fit = _polynomial((size - 2) / (size + 2), _erfc_fit(len(_terms(x, 8, 20))))
    far = apply("copysign", apply("exp", -size * size) * fit - 1, x)
    return where(size < 0.5, x * _polynomial(x * x, taylor), far)
