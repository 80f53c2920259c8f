"""Loads and stores of `simd` vectors in flat arrays, for all the CPU kernels.

`at` counts elements. Arrays of int16 and uint16 carry bfloat16 and float16 numbers; `load` gives
both as float32, as it does a bool mask, and `store` rounds them back. With `NUMBA_BOUNDSCHECK=1`
every access here is checked, like Numba's own.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from wirelap.projection.backends.compiling import cpu_features, register_bytes
from wirelap.projection.backends.cpu import simd
from wirelap.projection.backends.cpu.simd import I32, Vector, constant, operation, retyped

_NARROW = (types.uint8, types.int16, types.uint16)
_F32, _I16 = ir.FloatType(), ir.IntType(16)


def _address(context: Any, builder: Any, call: Any, array: Any, at: Any, count: int) -> Any:
    """A pointer to `count` elements, from the first two arguments of the call."""
    view = context.make_array(call.args[0])(context, builder, array)
    at = context.cast(builder, at, call.args[1], types.intp)
    if context.enable_boundscheck:
        for offset in {0, count - 1} if count else ():
            cgutils.do_boundscheck(context, builder, builder.add(at, at.type(offset)), view.nitems)
    return builder.gep(view.data, [at])


def _converts_float16() -> bool:
    """Without this instruction, LLVM would call a library that Numba does not link."""
    return "+f16c" in cpu_features()


def _from_float16(builder: Any, bits: Any) -> Any:
    """The bits of a float32, from those of a float16, in integer arithmetic."""
    floats = retyped(_F32, bits)
    size = builder.shl(builder.and_(bits, constant(bits.type, 0x7FFF)), constant(bits.type, 13))
    scaled = builder.fmul(builder.bitcast(size, floats), constant(floats, 2.0**112))
    special = builder.icmp_signed(">=", size, constant(bits.type, 0x7C00 << 13))
    size = builder.select(
        special,
        builder.or_(size, constant(bits.type, 0x7F800000)),
        builder.bitcast(scaled, bits.type),
    )
    sign = builder.shl(builder.lshr(bits, constant(bits.type, 15)), constant(bits.type, 31))
    return builder.or_(size, sign)


def _rounded(builder: Any, bits: Any, dropped: int) -> Any:
    """Shift right, rounding to the nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, constant(bits.type, dropped)), constant(bits.type, 1))
    bits = builder.add(builder.add(bits, odd), constant(bits.type, 2 ** (dropped - 1) - 1))
    return builder.lshr(bits, constant(bits.type, dropped))


def _to_float16(builder: Any, bits: Any) -> Any:
    """The reverse of `_from_float16`."""

    def below(limit: int) -> Any:
        return builder.icmp_signed("<", size, constant(bits.type, limit))

    floats = retyped(_F32, bits)
    size = builder.and_(bits, constant(bits.type, 0x7FFFFFFF))
    normal = _rounded(builder, builder.sub(size, constant(bits.type, 112 << 23)), 13)
    # Adding 0.5 leaves a subnormal, rounded, in the lowest bits.
    lifted = builder.fadd(builder.bitcast(size, floats), constant(floats, 0.5))
    tiny = builder.sub(builder.bitcast(lifted, bits.type), constant(bits.type, 126 << 23))
    finite = builder.select(below(113 << 23), tiny, normal)
    half = builder.select(below(143 << 23), finite, constant(bits.type, 0x7C00))
    sign = builder.shl(builder.lshr(bits, constant(bits.type, 31)), constant(bits.type, 15))
    return builder.or_(half, sign)


def widened(builder: Any, x: Any, bfloat: bool) -> Any:
    """The bits of bfloat16 or float16 numbers, as float32."""
    if not bfloat and _converts_float16():
        return builder.fpext(builder.bitcast(x, retyped(ir.HalfType(), x)), retyped(_F32, x))
    bits = builder.zext(x, retyped(I32, x))
    bits = builder.shl(bits, constant(bits.type, 16)) if bfloat else _from_float16(builder, bits)
    return builder.bitcast(bits, retyped(_F32, x))


def narrowed(builder: Any, x: Any, bfloat: bool) -> Any:
    """The reverse of `widened`."""
    if not bfloat and _converts_float16():
        return builder.bitcast(builder.fptrunc(x, retyped(ir.HalfType(), x)), retyped(_I16, x))
    bits = builder.bitcast(x, retyped(I32, x))
    bits = _rounded(builder, bits, 16) if bfloat else _to_float16(builder, bits)
    bits = builder.select(builder.fcmp_unordered("!=", x, x), constant(bits.type, 0x7FFF), bits)
    return builder.trunc(bits, retyped(_I16, x))


def _fetch(context: Any, builder: Any, call: Any, array: Any, at: Any, count: int) -> Any:
    stored = ir.VectorType(context.get_data_type(call.args[0].dtype), count)
    address = _address(context, builder, call, array, at, count)
    return builder.load(builder.bitcast(address, stored.as_pointer()), align=1)


def _as_number(builder: Any, x: Any, dtype: Any) -> Any:
    if dtype == types.uint8:
        return builder.sitofp(builder.zext(x, retyped(I32, x)), retyped(_F32, x))
    return widened(builder, x, dtype == types.int16) if dtype in _NARROW else x


def _loaded_type(array: Any, at: Any, lanes: Any) -> Vector:
    count = lanes.lanes if isinstance(lanes, Vector) else lanes.literal_value
    return Vector(types.float32 if array.dtype in _NARROW else array.dtype, count)


@operation(_loaded_type)
def load(context: Any, builder: Any, call: Any, array: Any, at: Any, lanes: Any) -> Any:
    """`lanes` is a constant, or a vector of the width that is wanted."""
    x = _fetch(context, builder, call, array, at, call.return_type.lanes)
    return _as_number(builder, x, call.args[0].dtype)


@operation(lambda array, at, lanes: Vector(array.dtype, lanes.literal_value))
def verbatim(context: Any, builder: Any, call: Any, array: Any, at: Any, lanes: Any) -> Any:
    """A load that leaves narrow types as they are, for copying."""
    x = _fetch(context, builder, call, array, at, call.return_type.lanes)
    return x if call.args[0].dtype.bitwidth < 32 else simd.fenced(builder, x)


def _places(builder: Any, at: Any, offsets: Any) -> list[Any]:
    lanes = range(offsets.type.count)
    return [builder.add(at, builder.extract_element(offsets, I32(lane))) for lane in lanes]


@operation(lambda array, at, offsets: Vector(array.dtype, offsets.lanes))
def picked(context: Any, builder: Any, call: Any, array: Any, at: Any, offsets: Any) -> Any:
    """`array[at + offsets]`, verbatim."""
    x = ir.Constant(context.get_value_type(call.return_type), ir.Undefined)
    for lane, place in enumerate(_places(builder, at, offsets)):
        one = builder.load(_address(context, builder, call, array, place, 1))
        x = builder.insert_element(x, one, I32(lane))
    return x


@operation(lambda array, at, offsets: types.UniTuple(Vector(array.dtype, 8), 8))
def square(context: Any, builder: Any, call: Any, array: Any, at: Any, offsets: Any) -> Any:
    """Eight elements, verbatim, from each of the eight places `at + offsets`."""
    places = _places(builder, at, offsets)
    rows = [_fetch(context, builder, call, array, place, 8) for place in places]
    return context.make_tuple(builder, call.return_type, rows)


@operation(lambda array, at, offsets: Vector(array.dtype, 8 * offsets.lanes))
def interleaved(context: Any, builder: Any, call: Any, array: Any, at: Any, offsets: Any) -> Any:
    """Eight elements, verbatim, from each of the places `at + offsets`, taking them in turn."""
    places = _places(builder, at, offsets)
    rows = [_fetch(context, builder, call, array, place, 8) for place in places]
    x = simd.side_by_side(builder, rows)
    lanes = [8 * lane + i for i in range(8) for lane in range(len(places))]
    return simd.shuffle(builder, x, x, lanes)


@operation(lambda array, at, x: types.void)
def store(context: Any, builder: Any, call: Any, array: Any, at: Any, x: Any) -> None:
    dtype, given = call.args[0].dtype, call.args[2].dtype
    if given != dtype:
        x = _as_number(builder, x, given)
        x = narrowed(builder, x, dtype == types.int16) if dtype in _NARROW else x
    assert x.type.element == context.get_data_type(dtype)
    if register_bytes() < 64 and dtype.bitwidth >= 32 and x.type.count > 1:
        # With AVX2's masked stores, an amax of float64 would take up to 3.6 times as long.
        x = simd.fenced(builder, x)
    address = _address(context, builder, call, array, at, x.type.count)
    builder.store(x, builder.bitcast(address, x.type.as_pointer()), align=1)


@operation(lambda array, at: array.dtype if isinstance(array.dtype, types.Float) else types.int64)
def item(context: Any, builder: Any, call: Any, array: Any, at: Any) -> Any:
    """`array[at]`, without Numba's test for a negative index, and with integers as int64."""
    value = builder.load(_address(context, builder, call, array, at, 1))
    return context.cast(builder, value, call.args[0].dtype, call.return_type)


@operation(lambda array: types.int64)
def size_of(context: Any, builder: Any, call: Any, array: Any) -> Any:
    """The bytes of an element, as a constant."""
    return ir.IntType(64)(call.args[0].dtype.bitwidth // 8)


@operation(lambda array, at: types.void)
def prefetch(context: Any, builder: Any, call: Any, array: Any, at: Any) -> None:
    """Start to fetch a cache line. It may lie outside the array: nothing is read."""
    address = builder.bitcast(_address(context, builder, call, array, at, 0), cgutils.voidptr_t)
    for_reading = I32(0), I32(3), I32(1)  # data, into every level of the cache
    simd.intrinsic_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *for_reading)


def _stack_type(kind: Any, length: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return types.Array(kind.types[0].dtype, 1, "C")
    return types.Array(getattr(kind, "instance_type", types.uint8), 1, "C")


@operation(_stack_type)
def on_stack(context: Any, builder: Any, call: Any, kind: Any, length: Any) -> Any:
    """An array of a constant length, aligned to a cache line, that lasts until its caller returns.

    `kind` is a NumPy scalar type, a `View` whose type is wanted, or None for bytes.
    """
    element, count = context.get_data_type(call.return_type.dtype), call.args[1].literal_value
    with builder.goto_entry_block():
        data = builder.alloca(element, count)
    data.align = 64
    array = context.make_array(call.return_type)(context, builder)
    size = context.get_constant(types.intp, context.get_abi_sizeof(element))
    populate_array(array, data, [size.type(count)], [size], size, meminfo=None)
    return array._getvalue()


@operation(lambda table, numbers, at, row, like: like)
def load_rows(context: Any, builder: Any, call: Any, *values: Any) -> Any:
    """The table's rows `numbers[at:]`, each as wide as `row`, side by side to fill `like`."""
    table, numbers, at, row, like = values
    lanes, bits = min(row.type.count, like.type.count), call.args[1].dtype.bitwidth
    count, rows = like.type.count // lanes, []
    # Loads are what is scarce, so all the numbers are read as one word.
    address = _address(context, builder, types.void(*call.args[1:3]), numbers, at, count)
    word = builder.load(builder.bitcast(address, ir.IntType(count * bits).as_pointer()), align=1)
    for i in range(count):
        number = builder.trunc(builder.lshr(word, word.type(i * bits)), ir.IntType(bits))
        first = builder.mul(builder.zext(number, at.type), at.type(row.type.count))
        rows.append(_fetch(context, builder, types.void(*call.args[0:3:2]), table, first, lanes))
    return simd.side_by_side(builder, rows)
