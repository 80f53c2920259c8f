"""Turns the step program of a fused `cellwise` function into a Triton kernel, and runs it.

Each step becomes one line of source. A thread does all the steps for a few columns of its own, so
the function's intermediate values stay in registers. The helpers at the top are for the steps that
Triton lacks, or computes less exactly than torch.
"""

import linecache
from functools import lru_cache
from itertools import count
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda.launch import Block, Pointer, Scalar, launch
from wirelap.projection.backends.steps import Code, require

THREADS = 32
# Each thread keeps its own sums for the parameters' gradients. The most programs is fixed, so that
# every card adds in the same order.
PROGRAMS = 8448
# The most steps for which a thread has the registers to take four columns: without sums, and with.
SHORT = 2000, 600
# Triton's compile time grows as the rows read and written times the square of the steps.
EFFORT = 60_000_000


@triton.jit
def _bits(x: Block) -> Block:
    return x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True)


@triton.jit
def _copysign(x: Block, sign: Block) -> Block:
    return tl.where(_bits(sign) < 0, tl.abs(x) * -1, tl.abs(x))


@triton.jit
def _round(x: Block) -> Block:
    WHOLE: tl.constexpr = 2.0**x.dtype.fp_mantissa_width  # which leaves no bits for a fraction
    size = tl.abs(x)
    return _copysign(tl.where(size < WHOLE, size + WHOLE - WHOLE, size), x)


@triton.jit
def _exponent(x: Block) -> Block:
    return ((_bits(x) >> x.dtype.fp_mantissa_width) - x.dtype.exponent_bias).to(x.dtype)


@triton.jit
def _mantissa(x: Block) -> Block:
    fraction = _bits(x) & ((1 << x.dtype.fp_mantissa_width) - 1)
    return (fraction | _bits(tl.full((), 1, x.dtype))).to(x.dtype, bitcast=True)


@triton.jit
def _exp(x: Block) -> Block:
    if x.dtype.is_fp64():
        out = tl.exp(x)
    else:  # Triton's rounds the exponent, so take out whole powers of 2, with ln 2 in two parts.
        x = tl.where(x < -200, -200.0, x)
        power = tl.floor(x * 1.4426950408889634)
        out = tl.exp(x - power * 0.693359375 + power * 2.1219444005469057e-4) * tl.exp2(power)
    return out


_STEPS = {
    "zero": "zero",
    "add": "{} + {}",
    "mul": "{} * {}",
    "neg": "{} * -1",  # Triton's minus is a subtraction from 0, which loses the sign of -0.
    # In float32, the operator and the plain root are approximations.
    "div": "{0} / {1} if zero.dtype.is_fp64() else tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt({0}) if zero.dtype.is_fp64() else tl.sqrt_rn({0})",
    "trunc": "_copysign(tl.floor(tl.abs({0})), {0})",
    "copysign": "_copysign({}, {})",
    "where": "tl.where({} != 0, {}, {})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "ceil", "sin", "cos")},
    **{name: f"_{name}({{}})" for name in ("round", "exp", "exponent", "mantissa")},
    **{symbol: f"tl.where({{}} {symbol} {{}}, one, zero)" for symbol in ("<", "<=", "==", "!=")},
    **{name: f"{{}}.to(tl.{name}, 'rtne').to(tl.float32)" for name in ("float16", "bfloat16")},
}
_serial = count()


def _lines(code: Code, heights: tuple[int, ...]) -> list[str]:
    """The source of the steps, for inputs with those numbers of rows."""
    rows = [f"inputs[{i}] + at + {row} * width" for i, n in enumerate(heights) for row in range(n)]
    lines = []
    for number, (name, operands) in enumerate(code.steps):
        if name == "input":
            value = f"tl.load({rows[operands[0]]}, live)"
        elif name == "constant":
            value = f"tl.broadcast_to(tl.load(constants + {operands[0]}), zero.shape)"
        else:
            value = _STEPS[name].format(*(f"x{operand}" for operand in operands))
        lines.append(f"x{number} = {value}")
    lines += [f"tl.store(out + at + {i} * width, x{n}, live)" for i, n in enumerate(code.stored)]
    sums = "".join(f"sums[{i}] + tl.sum(x{n}, 1), " for i, n in enumerate(code.summed))
    return [*lines, f"return ({sums})" if sums else "return sums"]


@lru_cache(maxsize=64)
def _function(code: Code, heights: tuple[int, ...]) -> Any:
    effort = (sum(heights) + len(code.stored)) * len(code.steps) ** 2
    require(effort <= EFFORT, "it would take too long to compile")
    head = "def steps(inputs, constants, out, sums, at, width, live, zero, one):\n"
    lines = [head, *(f"    {line}\n" for line in _lines(code, heights))]
    # Triton compiles a function from its source, which it asks `linecache` for.
    name, scope = f"<wirelap steps {next(_serial)}>", dict(globals())
    linecache.cache[name] = 0, None, lines, name
    exec(compile("".join(lines), name, "exec"), scope)
    return triton.jit(scope["steps"])


@triton.jit(do_not_specialize=["columns"])
def steps_kernel(
    inputs: tl.tuple,
    constants: Pointer,
    out: Pointer,
    totals: Pointer,
    columns: Scalar,
    STEPS: tl.constexpr,
    SUMS: tl.constexpr,
    THREADS: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """Programs take whole blocks of columns in turn. The last program takes only the remainder, so
    that no sum needs a mask inside the loop."""
    BLOCK: tl.constexpr = THREADS * EACH
    width = columns.to(tl.int64) // EACH * EACH
    program, others = tl.program_id(0), tl.num_programs(0) - 1
    whole = width // BLOCK
    block = tl.where(program < others, program, whole)
    stop = tl.where(program < others, whole, whole + 1)
    threads = tl.arange(0, THREADS)
    real = block * BLOCK + threads * EACH < width
    zero = tl.zeros((THREADS, EACH), constants.dtype.element_ty)
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(SUMS):
        sums += (tl.zeros((THREADS,), zero.dtype),)
    while block < stop:
        at = block * BLOCK + threads[:, None] * EACH + tl.arange(0, EACH)[None, :]
        sums = STEPS(inputs, constants, out, sums, at, width, real[:, None], zero, zero + 1)
        block += tl.maximum(others, 1)
    for i in tl.static_range(SUMS):
        tl.store(totals + program * SUMS + i, tl.sum(tl.where(real, sums[i], 0)))


def run_steps(code: Code, constants: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    columns = inputs[0].shape[1]
    each = 4 if columns % 4 == 0 and len(code.steps) <= SHORT[bool(code.summed)] else 1
    programs = min(columns // (THREADS * each), PROGRAMS) + 1
    out = constants.new_empty(len(code.stored), columns)
    totals = constants.new_empty(programs, len(code.summed))
    launch(
        steps_kernel,
        programs,
        out,
        tuple(x.detach().contiguous() for x in inputs),
        constants,
        out,
        totals,
        columns,
        STEPS=_function(code, tuple(len(x) for x in inputs)),
        SUMS=len(code.summed),
        THREADS=THREADS,
        EACH=each,
        num_warps=THREADS // 32,
    )
    return out, totals.sum(0, dtype=torch.float64)
