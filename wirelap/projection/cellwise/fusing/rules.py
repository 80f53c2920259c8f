"""What torch's operators compute, stated on `Symbols`, with the operators' own signatures.

To fuse another operator, add a line to `RULES`. One that torch can state in terms of these, as it
can most activations and norms, needs none. `shadow.py` looks the rules up.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import inf, log, prod
from typing import Any

from wirelap.projection.backends.steps import require
from wirelap.projection.cellwise.fusing import elementary
from wirelap.projection.cellwise.fusing.elementary import is_nan, maximum, minimum
from wirelap.projection.cellwise.fusing.symbols import Operand, Symbols, apply, where

# Operators that only move elements and add zeros.
MOVES = {"cat", "stack", "clone", "repeat", "flip", "roll", "select_backward", "slice_backward"}

COMPARISONS = {"lt", "gt", "le", "ge", "eq", "ne"}

# Operators that fill a tensor with one number: that number, or None for the last argument.
FILLS: dict[str, float | None] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], 0.0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1.0),
    **dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor", "fill"]),
}


def _without(x: Symbols, axes: Sequence[int]) -> Symbols:
    return x[tuple(0 if axis in axes else slice(None) for axis in range(len(x.shape)))]


def _reduction(reduce: Callable[[Symbols, list[int]], Symbols]) -> Callable[..., Symbols]:
    def rule(x: Symbols, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbols:
        require(x.shape, "it reduces a single number")
        axes = [dim % len(x.shape) for dim in dims or range(len(x.shape))]
        return reduce(x, axes) if keepdim else _without(reduce(x, axes), axes)

    return rule


_sum = _reduction(Symbols.sum)
_product_along = _reduction(lambda x, axes: x.fold(operator.mul, axes))


def _product(a: Symbols, b: Symbols) -> Symbols:
    return _sum(a[..., None] * b[..., None, :, :], [-2])


def _added_product(
    c: Symbols, a: Symbols, b: Symbols, beta: float = 1, alpha: float = 1
) -> Symbols:
    return _product(a, b) * alpha + (c * beta if beta else 0)


def _require_one_by_one(weight: Symbols, settings: Sequence[Any]) -> None:
    stride, padding, _, transposed, _, groups = settings
    plain = {*weight.shape[2:], *stride, groups} == {1} and not any(padding) and not transposed
    require(plain, "it has a convolution that is not 1 x 1")


def _convolution(x: Symbols, weight: Symbols, bias: Symbols | None, *settings: Any) -> Symbols:
    _require_one_by_one(weight, settings)
    out = _sum(x[:, None] * weight, [2])
    return out if bias is None else out + bias[:, *[None] * (len(x.shape) - 2)]


def _convolution_backward(
    grad: Symbols, x: Symbols, weight: Symbols, _: Any, *settings: Any
) -> tuple[Symbols, ...]:
    _require_one_by_one(weight, settings[:-1])
    places = range(2, len(x.shape))
    to_weight = (grad[:, :, None] * x[:, None]).sum([0, *(axis + 1 for axis in places)])[0]
    return _sum(grad[:, :, None] * weight, [1]), to_weight, _sum(grad, [0, *places])


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Symbols:
    require(rounding_mode is None, "it divides with rounding")
    return apply("div", a, b)


def _clamp(x: Symbols, low: Any = None, high: Any = None) -> Symbols:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _variance(x: Symbols, dims: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    total = _sum(x, dims, True)
    count = prod(x.shape) // prod(total.shape)
    excess = x - total / count
    freedom = max(0, count - (1 if correction is None else correction))
    return _sum(excess * excess, dims, keepdim) / freedom, _sum(x, dims, keepdim) / count


def _extreme(better: Callable[..., Symbols], x: Symbols, dim: int, keepdim: bool = False) -> Any:
    """The value and the place of the first NaN, or else of the first extreme."""
    axis = dim % len(x.shape)
    best, *others = x.slices(axis)
    place = where(is_nan(best), 0, 0)
    for number, other in enumerate(others, 1):
        wins = where(is_nan(best), 0, where(is_nan(other), 1, better(other, best)))
        best, place = where(wins, other, best), where(wins, number, place)
    return [y if keepdim else _without(y, [axis]) for y in (best, place)]


def _scatter(x: Symbols, dim: int, index: Symbols, source: Symbols) -> Symbols:
    """The backward of `_extreme`."""
    axis = dim % len(x.shape)
    single = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    require(index.shape == source.shape == single, "it scatters")
    numbers = [x.program.literal(float(number)) for number in range(x.shape[axis])]
    places = Symbols.of(x.program, numbers, 0, (len(numbers),))[
        :, *[None] * len(single[axis + 1 :])
    ]
    return where(apply("==", index, places), source, x)


def _is_false(x: Symbols) -> Symbols:
    return apply("==", x, 0)


def _sign(x: Symbols) -> Symbols:
    return (x > 0) - (x < 0)


# By name, or by name and overload. A result that is bool is then compared with 0.
RULES: dict[str, Callable[..., Any]] = {
    "_to_copy": lambda x, **_: x,
    "convert_element_type": lambda x, dtype: x,
    "copy": lambda _, x, non_blocking=False: x,
    "add": lambda a, b, alpha=1: apply("add", a, b * alpha),
    "sub": lambda a, b, alpha=1: apply("add", a, -b * alpha),
    "mul": partial(apply, "mul"),
    "div": _divide,
    "neg": operator.neg,
    **{name: partial(apply, name) for name in ("abs", "sqrt", "floor", "ceil", "trunc")},
    **{name: partial(apply, name) for name in ("sin", "cos")},
    "round.default": partial(apply, "round"),
    "log2": lambda x: elementary.log(x) * (1 / log(2)),
    "log10": lambda x: elementary.log(x) * (1 / log(10)),
    "sign": _sign,
    "sgn": _sign,
    "rsqrt": lambda x: elementary.reciprocal(apply("sqrt", x)),
    "pow": elementary.power,
    **{
        name: getattr(elementary, name)
        for name in ("reciprocal", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf")
    },
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: maximum(x, 0),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "threshold_backward": lambda grad, x, threshold: where(apply("<=", x, threshold), 0, grad),
    "sigmoid_backward": lambda grad, y: grad * ((-y + 1) * y),
    "tanh_backward": lambda grad, y: grad * (-y * y + 1),
    "lt": operator.lt,
    "gt": operator.gt,
    "le": partial(apply, "<="),
    "ge": lambda a, b: apply("<=", b, a),
    "eq": partial(apply, "=="),
    "ne": partial(apply, "!="),
    "isnan": is_nan,
    "isposinf": lambda x: apply("==", x, inf),
    "isneginf": lambda x: apply("==", x, -inf),
    **dict.fromkeys(["logical_not", "bitwise_not"], _is_false),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: where(a, b, 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: where(a, 1, b)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "sum": _sum,
    "mean": _reduction(lambda x, axes: x.sum(axes) / prod(x.shape[axis] for axis in axes)),
    "amax": _reduction(lambda x, axes: x.fold(maximum, axes)),
    "amin": _reduction(lambda x, axes: x.fold(minimum, axes)),
    "max.dim": partial(_extreme, operator.gt),
    "min.dim": partial(_extreme, operator.lt),
    "scatter.src": _scatter,
    "prod.dim_int": lambda x, dim, *rest, **more: _product_along(x, [dim], *rest, **more),
    "var_mean.correction": _variance,
    "var.correction": lambda *args, **kwargs: _variance(*args, **kwargs)[0],
    "mm.default": _product,
    "bmm.default": _product,
    "addmm.default": _added_product,
    "baddbmm.default": _added_product,
    "mv": lambda a, b: _sum(a * b, [1]),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
