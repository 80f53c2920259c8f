"""Compiles the step program of a fused `cellwise` function into one kernel, and runs it.

The program (see `steps.py`) does the same arithmetic in every column. Each step becomes one vector
instruction or a few, on as many columns as fill a register, so hidden layers never reach memory.
These kernels depend on the user's function, and are not stored on disk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from math import factorial, pi
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from wirelap.projection.backends.compiling import cpu_features, register_bytes, transient
from wirelap.projection.backends.cpu import simd, threads
from wirelap.projection.backends.cpu.loads import narrowed, on_stack, widened
from wirelap.projection.backends.cpu.memory import NUMPY, Array, aligned
from wirelap.projection.backends.cpu.simd import constant, exponential, operation, retyped, splat
from wirelap.projection.backends.steps import Code

LANES = register_bytes() // 4
# Groups of lanes after which sums move into float64, before their rounding errors grow.
FLUSH = 64
# Pi in three parts. The first two have 33 bits, so their products with up to 20 bits are exact.
_PI = 3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21
# And in float32, which serves a processor that multiplies and adds with one rounding.
_SINGLE_PI = 3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14


def _intrinsic(name: str, builder: Any, *operands: Any) -> Any:
    return simd.intrinsic_call(builder, f"llvm.{name}.{{}}", operands[0].type, *operands)


def _compare(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    holds = simd.compare(symbol, builder, a, b)
    return builder.select(holds, constant(a.type, 1.0), constant(a.type, 0.0))


def _where(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, constant(a.type, 0.0)), a, b)


def _field(exponent: bool, builder: Any, x: Any) -> Any:
    """The e or the m of a positive, normal x = m 2^e, with m in [1, 2)."""
    width, digits, bias = (32, 23, 127) if x.type.element == ir.FloatType() else (64, 52, 1023)
    bits = builder.bitcast(x, retyped(ir.IntType(width), x))
    if exponent:
        biased = builder.lshr(bits, constant(bits.type, digits))
        return builder.sitofp(builder.sub(biased, constant(bits.type, bias)), x.type)
    fraction = builder.and_(bits, constant(bits.type, 2**digits - 1))
    return builder.bitcast(builder.or_(fraction, constant(bits.type, bias << digits)), x.type)


def _wave(name: str, builder: Any, x: Any) -> Any:
    """sin or cos, as ± sin(r), where r is the distance from x to the nearest zero."""
    single = x.type.element == ir.FloatType()
    narrow = single and "+fma" in cpu_features().split(",")
    wide, bits, digits = (x.type, 32, 23) if narrow else (retyped(ir.DoubleType(), x), 64, 52)

    def fma(a: Any, b: Any, c: Any) -> Any:
        b, c = (constant(a.type, v) if isinstance(v, float) else v for v in (b, c))
        return _intrinsic("fma" if narrow else "fmuladd", builder, a, b, c)

    # Adding `whole` rounds to an integer, whose parity is then the lowest bit.
    r, half, whole = builder.fpext(x, wide), 0.5 * (name == "cos"), 1.5 * 2.0**digits
    lifted = builder.fadd(fma(r, 1 / pi, half), constant(wide, whole))
    turns = builder.fsub(builder.fsub(lifted, constant(wide, whole)), constant(wide, half))
    for part in _SINGLE_PI if narrow else _PI:
        r = fma(turns, -part, r)
    words = retyped(ir.IntType(bits), x)
    sign = builder.shl(builder.bitcast(lifted, words), constant(words, bits - 1))
    r = builder.bitcast(builder.xor(builder.bitcast(r, words), sign), wide)
    r = builder.fptrunc(r, x.type)

    square, series = builder.fmul(r, r), constant(x.type, 0.0)
    for n in range(6 if single else 10, 0, -1):
        series = fma(series, square, (-1) ** n / factorial(2 * n + 1))
    size = STEPS["abs"](builder, fma(builder.fmul(series, square), r, r))
    one = constant(x.type, 1.0)  # which rounding could pass
    size = builder.select(builder.fcmp_ordered(">", size, one), one, size)
    near, before = STEPS["copysign"](builder, size, r), builder.block

    # Beyond the reach of `_PI`, the C library takes the lanes one at a time.
    far = builder.fcmp_ordered(">", STEPS["abs"](builder, x), constant(x.type, 2.0**20))
    lanes = builder.bitcast(far, ir.IntType(x.type.count))
    with builder.if_then(builder.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
        exact, slow = builder.select(far, _intrinsic(name, builder, x), near), builder.block
    value = builder.phi(x.type)
    value.add_incoming(near, before)
    value.add_incoming(exact, slow)
    return value


STEPS: dict[str, Callable[..., Any]] = {
    "add": lambda builder, a, b: builder.fadd(a, b, flags=["contract"]),
    "mul": lambda builder, a, b: builder.fmul(a, b, flags=["contract"]),
    "div": ir.IRBuilder.fdiv,
    "neg": ir.IRBuilder.fneg,
    "abs": partial(_intrinsic, "fabs"),
    "round": partial(_intrinsic, "rint"),
    **{name: partial(_intrinsic, name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc")},
    "exp": exponential,
    **{name: partial(_wave, name) for name in ("sin", "cos")},
    "exponent": partial(_field, True),
    "mantissa": partial(_field, False),
    "where": _where,
    **{symbol: partial(_compare, symbol) for symbol in ("<", "<=", "==", "!=")},
    "float16": lambda builder, x: widened(builder, narrowed(builder, x, False), False),
    "bfloat16": lambda builder, x: widened(builder, narrowed(builder, x, True), True),
}


def _places(steps: Sequence[int]) -> dict[int, list[int]]:
    """For each step, the places at which it is listed."""
    places = defaultdict(list)
    for place, step in enumerate(steps):
        places[step].append(place)
    return places


def element(builder: Any, array: Any, at: Any, kind: Any = None) -> Any:
    """A pointer to `array[at]`, or to a vector of type `kind` that starts there."""
    address = builder.gep(array, [cgutils.intp_t(at) if isinstance(at, int) else at])
    return builder.bitcast(address, kind.as_pointer()) if kind else address


def pointers(context: Any, builder: Any, call: Any, arrays: Sequence[Any]) -> list[Any]:
    """Where an operation's first arguments, which are arrays, start."""
    pairs = zip(call.args, arrays, strict=False)
    return [context.make_array(kind)(context, builder, array).data for kind, array in pairs]


def emit(
    builder: Any, code: Code, vector: Any, read: Callable[[int], Any], constants: Any, sums: Any
) -> Iterator[tuple[int, Any]]:
    """Emit the steps for one vector of columns, whose inputs `read` gives, and add to the `sums`.

    Yield each stored result with its number, as soon as it is known.
    """
    stored, summed = _places(code.stored), _places(code.summed)
    values: list[Any] = []
    for number, (name, operands) in enumerate(code.steps):
        if name == "zero":
            value = constant(vector, 0.0)
        elif name == "input":
            value = read(operands[0])
        elif name == "constant":
            value = splat(builder, builder.load(element(builder, constants, operands[0])), vector)
        else:
            value = STEPS[name](builder, *(values[operand] for operand in operands))
        values.append(value)
        yield from ((row, value) for row in stored[number])
        for row in summed[number]:
            total = element(builder, sums, row * vector.count, vector)
            builder.store(STEPS["add"](builder, builder.load(total, align=1), value), total, 1)


def _emitter(code: Code, inputs: int) -> Any:
    """An operation that does all the steps for the `LANES` columns from its last argument on.

    `rows` has the address of each input row and then of each stored result.
    """

    @operation(lambda *_: types.void)
    def steps(context: Any, builder: Any, call: Any, *arguments: Any) -> None:
        rows, constants, sums = pointers(context, builder, call, arguments[:3])
        vector = ir.VectorType(sums.type.pointee, LANES)

        def lanes_of(row: int) -> Any:
            start = builder.inttoptr(builder.load(element(builder, rows, row)), sums.type)
            return element(builder, start, arguments[3], vector)

        def read(row: int) -> Any:
            return builder.load(lanes_of(row), align=1)

        for row, value in emit(builder, code, vector, read, constants, sums):
            builder.store(value, lanes_of(inputs + row), align=1)

    return steps


@lru_cache(maxsize=64)
def _kernel(code: Code, inputs: int, dtype: Any) -> Any:
    steps, count, real = _emitter(code, inputs), len(code.summed) * LANES, dtype.type

    @transient
    def run_steps(rows: Array, constants: Array, totals: Array, own: Any) -> None:
        (first, stop), sums = own, on_stack(real, count)
        sums[:] = 0
        for start in range(first, stop, FLUSH):
            for group in range(start, min(start + FLUSH, stop)):
                steps(rows, constants, sums, group * LANES)
            for i in range(len(sums)):
                totals[i] += sums[i]
                sums[i] = 0

    return run_steps


def _run_groups(code: Code, constants: Array, rows: list[Array], groups: int) -> Array:
    """Run whole groups of lanes, on input rows and then output rows. Return each lane's sums."""
    function = _kernel(code, len(rows) - len(code.stored), constants.dtype)
    addresses = np.array([row.ctypes.data for row in rows], np.int64)
    parts = threads.ranges(groups, threads.threads_for(groups * LANES * len(code.steps)))
    totals = np.zeros((len(parts), len(code.summed) * LANES))

    def work(part: int) -> None:
        function(addresses, constants, totals[part], parts[part])

    threads.run(work, range(len(parts)))
    result: Array = totals.sum(0).reshape(-1, LANES)
    return result


def run_steps(code: Code, values: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    real, columns = NUMPY[inputs[0].dtype], inputs[0].shape[1]
    constants = values.numpy()
    out = aligned(len(code.stored) * columns, real).reshape(-1, columns)
    rows = [row for x in inputs for row in x.detach().contiguous().numpy()] + list(out)
    groups, rest = divmod(columns, LANES)
    sums = _run_groups(code, constants, rows, groups).sum(1) if groups else 0
    if rest:  # The last columns are padded to a whole group.
        padded = np.zeros((len(rows), LANES), real)
        padded[:, :rest] = [row[-rest:] for row in rows]
        sums += _run_groups(code, constants, list(padded), 1)[:, :rest].sum(1)
        out[:, -rest:] = padded[len(rows) - len(out) :, :rest]
    return torch.from_numpy(out), torch.from_numpy(sums)
