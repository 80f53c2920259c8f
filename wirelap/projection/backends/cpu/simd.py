"""A vector type for Numba, and its arithmetic, from which all the CPU kernels are written.

A `Vector` is a fixed number of lanes, which LLVM keeps in AVX2, AVX-512 or NEON registers; Numba's
own loops would keep a row of totals in memory. `+ - * & | ^` and comparisons work lane by lane
between two vectors of one type.

A function marked `@operation` is called by kernels, without its first three arguments. It runs when
the kernel is compiled, and emits LLVM instructions. The unmarked ones work on LLVM values.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Lanes = Any  # a Vector, as a kernel sees it
I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel function from `emit(context, builder, signature, *values)`.

    `result` gives its type from the types of its arguments.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, values[0])
            call = signature.return_type(*signature.args[0])
            value = emit(context, builder, call, *arguments)
            return context.get_dummy_value() if value is None else value

        def typer(_: Any, *arguments: Any) -> Any:
            return result(*arguments)(types.StarArgTuple.from_types(arguments)), codegen

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return define


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like, [value] * like.count)


def retyped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, value: Any, like: Any) -> Any:
    first = builder.insert_element(ir.Constant(like, ir.Undefined), value, I32(0))
    return shuffle(builder, first, first, [0] * like.count)


def intrinsic_call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call one of LLVM's built-in functions. A `{}` in its name stands for the vector type."""
    if isinstance(result, ir.VectorType):
        name = name.format(f"v{result.count}{result.element.intrinsic_name}")
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def compare(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    """As in Python, a NaN makes only "!=" true."""
    if isinstance(a.type.element, ir.IntType):
        return builder.icmp_signed(symbol, a, b)
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)


def _binary(function: Any, name: str) -> None:
    compares = not name[0].isalpha()

    @type_callable(function)
    def typing(_: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            if isinstance(a, Vector) and a == b:
                return Vector(types.boolean, a.lanes) if compares else a
            return None

        return typer

    @lower_builtin(function, Vector, Vector)
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if compares:
            return compare(name, builder, *values)
        # Contraction to a fused multiply-add is the only fast-math rule that keeps NaN.
        flags = {"flags": ["contract"]} if name[0] == "f" else {}
        return getattr(builder, name)(*values, **flags)


for _function, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.xor: "xor",
    operator.gt: ">",
    operator.lt: "<",
    operator.eq: "==",
    operator.ne: "!=",
}.items():
    _binary(_function, _name)


@operation(lambda kind, lanes: Vector(kind.instance_type, lanes.literal_value))
def zeros_of(context: Any, builder: Any, call: Any, kind: Any, lanes: Any) -> Any:
    return constant(context.get_value_type(call.return_type), 0)


@operation(lambda x: types.int64)
def lanes_of(context: Any, builder: Any, call: Any, x: Any) -> Any:
    return ir.IntType(64)(x.type.count)


@operation(lambda x: types.int64)
def lane_bytes(context: Any, builder: Any, call: Any, x: Any) -> Any:
    return ir.IntType(64)(call.args[0].dtype.bitwidth // 8)


@operation(lambda like, value: like)
def filled(context: Any, builder: Any, call: Any, like: Any, value: Any) -> Any:
    """A vector of the same type as `like`, with `value` in every lane."""
    value = context.cast(builder, value, call.args[1], call.return_type.dtype)
    return splat(builder, value, like.type)


@operation(lambda condition, a, b: a)
def where(context: Any, builder: Any, call: Any, condition: Any, a: Any, b: Any) -> Any:
    return builder.select(condition, a, b)


@operation(lambda condition, x: x)
def masked(context: Any, builder: Any, call: Any, condition: Any, x: Any) -> Any:
    """`x`, or else 0."""
    plain = builder.select(condition, x, constant(x.type, 0))
    if x.type.count > 1:
        return plain
    # A single float would be selected by a branch, which is right only for a constant condition.
    bits = ir.VectorType(ir.IntType(call.return_type.dtype.bitwidth), 1)
    kept = builder.and_(builder.bitcast(x, bits), fenced(builder, builder.sext(condition, bits)))
    flag = builder.extract_element(condition, I32(0))
    known = intrinsic_call(builder, "llvm.is.constant.i1", flag.type, flag)
    return builder.select(known, plain, builder.bitcast(kept, x.type))


def fenced(builder: Any, x: Any) -> Any:
    """The same 32- or 64-bit lanes, from a source that LLVM cannot see.

    Where a store might change only some lanes, it makes a masked store, which takes ten times as
    long on AMD's processors.
    """
    wide = x.type.element in (ir.DoubleType(), ir.IntType(64))
    floats = retyped(ir.DoubleType() if wide else ir.FloatType(), x)
    x, kind = builder.bitcast(x, floats), x.type
    return builder.bitcast(intrinsic_call(builder, "llvm.arithmetic.fence.{}", floats, x), kind)


@operation(lambda x: x)
def opaque(context: Any, builder: Any, call: Any, x: Any) -> Any:
    """`x`, but LLVM cannot merge what made it with what uses it."""
    return fenced(builder, x)


@operation(lambda like: like)
def lane_numbers(context: Any, builder: Any, call: Any, like: Any) -> Any:
    return ir.Constant(like.type, list(range(like.type.count)))


@operation(lambda gap: Vector(types.int64, 8))
def progression(context: Any, builder: Any, call: Any, gap: Any) -> Any:
    """0, `gap`, ..., 7 `gap`."""
    counts = ir.Constant(ir.VectorType(gap.type, 8), list(range(8)))
    return builder.mul(counts, splat(builder, gap, counts.type))


@operation(lambda condition: types.boolean)
def anywhere(context: Any, builder: Any, call: Any, condition: Any) -> Any:
    bits = builder.bitcast(condition, ir.IntType(condition.type.count))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@operation(lambda x: x.dtype)
def summed(context: Any, builder: Any, call: Any, x: Any) -> Any:
    while (count := x.type.count) > 1:
        halves = list(range(count // 2)), list(range(count // 2, count))
        x = builder.fadd(*(shuffle(builder, x, x, half) for half in halves))
    return builder.extract_element(x, I32(0))


@operation(lambda rows: rows)
def transposed(context: Any, builder: Any, call: Any, rows: Any) -> Any:
    """Transpose a tuple of eight vectors of eight lanes."""
    v = cgutils.unpack_tuple(builder, rows)
    if call.return_type.dtype.dtype.bitwidth < 32:  # A row fits in half of an AVX register.
        zips = [0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15]
        for _ in range(3):
            v = [shuffle(builder, v[i], v[i + 4], lanes) for i in range(4) for lanes in zips]
        return context.make_tuple(builder, call.return_type, v)
    singles = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    doubles = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    v = [shuffle(builder, v[i], v[i + 1], lanes) for i in (0, 2, 4, 6) for lanes in singles]
    v = [shuffle(builder, v[i], v[i + 2], lanes) for i in (0, 1, 4, 5) for lanes in doubles]
    v = [shuffle(builder, v[i], v[i + 4], lanes) for lanes in halves for i in range(4)]
    return context.make_tuple(builder, call.return_type, v)


def _flipped(builder: Any, bits: Any) -> Any:
    """Invert all but the sign of negative numbers, whose bits would count the wrong way."""
    width = bits.type.element.width
    sign = builder.ashr(bits, constant(bits.type, width - 1))
    return builder.xor(bits, builder.and_(sign, constant(bits.type, 2 ** (width - 1) - 1)))


@operation(lambda x: Vector(types.Integer.from_bitwidth(x.dtype.bitwidth), x.lanes))
def key_of(context: Any, builder: Any, call: Any, x: Any) -> Any:
    """Integers in the order of the floats, with -0 equal to 0 and NaN above all."""
    keys = context.get_value_type(call.return_type)
    ordered = _flipped(builder, builder.bitcast(builder.fadd(x, constant(x.type, 0.0)), keys))
    top = constant(keys, 2 ** (keys.element.width - 1) - 1)
    return builder.select(builder.fcmp_unordered("!=", x, x), top, ordered)


@operation(lambda key: Vector(types.Float(f"float{key.dtype.bitwidth}"), key.lanes))
def float_of(context: Any, builder: Any, call: Any, key: Any) -> Any:
    """The reverse of `key_of`."""
    return builder.bitcast(_flipped(builder, key), context.get_value_type(call.return_type))


def _by_bits(greater: str) -> Any:
    """An operation that picks, of two vectors, the lanes whose bits are the greater integer."""

    def pick(context: Any, builder: Any, call: Any, x: Any, y: Any) -> Any:
        integers = retyped(ir.IntType(call.return_type.dtype.bitwidth), x)
        a, b = builder.bitcast(x, integers), builder.bitcast(y, integers)
        return builder.bitcast(builder.select(getattr(builder, greater)(">", a, b), a, b), x.type)

    return operation(lambda x, y: x)(pick)


# Of two floats that are not NaN: the greater, if either has no sign bit; and the lesser, if either
# has one. Comparing them as integers leaves the multipliers free.
higher, lower = _by_bits("icmp_signed"), _by_bits("icmp_unsigned")


def _floats_or(floats: str, integers: Callable[..., Any]) -> Any:
    """An operation that is the instruction `floats` for floats, and something else for integers."""

    def emit(context: Any, builder: Any, call: Any, a: Any, b: Any) -> Any:
        if isinstance(a.type.element, ir.IntType):
            return integers(builder, a, b)
        return getattr(builder, floats)(a, b, flags=["contract"])

    return operation(lambda a, b: a)(emit)


# Sums and products of floats are "or" and "and" for words of bits. Keys merge into the greater.
plus, times = _floats_or("fadd", ir.IRBuilder.or_), _floats_or("fmul", ir.IRBuilder.and_)
merge = _floats_or("fadd", lambda builder, a, b: builder.select(compare(">", builder, b, a), b, a))


def exponential(builder: Any, x: Any) -> Any:
    """e^x below its overflow, as 2^n e^r with |r| < 0.35 and a series. Subnormals become 0."""
    width = 32 if x.type.element == ir.FloatType() else 64
    mantissa, bias, degree = (23, 127, 7) if width == 32 else (52, 1023, 13)
    integers = retyped(ir.IntType(width), x)

    def fma(a: Any, b: Any, c: Any) -> Any:
        b, c = (constant(x.type, v) if isinstance(v, float) else v for v in (b, c))
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    # Adding this rounds to an integer, and leaves that integer plus the bias in the lowest bits.
    magic = 1.5 * 2.0**mantissa + bias
    lifted = fma(x, 1 / math.log(2), magic)
    n = builder.fsub(lifted, constant(x.type, magic))
    # ln 2 in two parts, of which the first multiplies exactly.
    r = fma(n, 2.1219444005469058e-4, fma(n, -0.693359375, x))
    series = constant(x.type, 1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = fma(series, r, 1 / math.factorial(power))
    scale = builder.shl(builder.bitcast(lifted, integers), constant(integers, mantissa))
    vanishes = builder.fcmp_ordered("<", x, constant(x.type, (1.5 - bias) * math.log(2)))
    value = builder.fmul(series, builder.bitcast(scale, x.type))
    return builder.select(vanishes, constant(x.type, 0.0), value)


@operation(lambda x: x)
def exp(context: Any, builder: Any, call: Any, x: Any) -> Any:
    return exponential(builder, x)


@operation(lambda word: types.int64)
def bits_set(context: Any, builder: Any, call: Any, word: Any) -> Any:
    return builder.ctpop(word)


@operation(lambda word: types.int64)
def lowest_bit(context: Any, builder: Any, call: Any, word: Any) -> Any:
    return builder.cttz(word, cgutils.true_bit)


def side_by_side(builder: Any, parts: list[Any]) -> Any:
    """One vector from a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    a, b = side_by_side(builder, parts[:half]), side_by_side(builder, parts[half:])
    return shuffle(builder, a, b, list(range(2 * a.type.count)))


@operation(lambda x, parts: x)
def rotated(context: Any, builder: Any, call: Any, x: Any, parts: Any) -> Any:
    """`x` with the first of so many equal parts moved to its end. `parts` is a constant."""
    count = x.type.count
    first = count // call.args[1].literal_value
    return shuffle(builder, x, x, [(first + lane) % count for lane in range(count)])


@operation(lambda x, like: like)
def repeated(context: Any, builder: Any, call: Any, x: Any, like: Any) -> Any:
    """The lanes of `x` over and over, or its first few, to the width of `like`."""
    return shuffle(builder, x, x, [lane % x.type.count for lane in range(like.type.count)])
