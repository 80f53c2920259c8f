"""Arrays that say how each element of a tensor is computed, and from which columns.

An element is a step of the program and a *tag*, which names the column that the step is taken in.
Arithmetic between elements of two columns is refused, since a kernel sees one column at a time.
The exception is a sum over columns, as in a parameter's gradient, which the kernel adds up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wirelap.projection.backends.steps import require
from wirelap.projection.cellwise.fusing.program import LONGEST, ZERO, Program

type Array = NDArray[np.int64]
type Operand = Symbols | float

# A column's tag is 1 plus a random multiple of this. So a sum of tags names a set of columns, and
# its remainder counts them.
COUNT = 2**24


def tags_for(shape: tuple[int, ...]) -> Array:
    require(prod(shape) < COUNT, "its frame has too many columns")
    return np.random.default_rng(0).integers(2**39, size=shape) * COUNT + 1


def core(array: Array) -> Array:
    """The array with length 1 along each axis on which it does not vary."""
    for axis, stride in enumerate(array.strides):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (stride == 0 or (array == first).all()):
            array = first
    return array


@dataclass(frozen=True)
class Symbols:
    """Each element is the result of a step, added up over the columns that its tag names.

    A tag of 0 marks what needs no column: a parameter, or a cell's own features.
    """

    program: Program
    steps: Array
    tags: Array

    @classmethod
    def of(cls, program: Program, steps: Any, tags: Any, shape: tuple[int, ...]) -> Symbols:
        steps, tags = (np.broadcast_to(core(np.asarray(x, np.int64)), shape) for x in (steps, tags))
        return cls(program, steps, tags)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps.shape

    def __getitem__(self, index: Any) -> Symbols:
        return Symbols(self.program, np.asarray(self.steps[index]), np.asarray(self.tags[index]))

    def slices(self, axis: int) -> list[Symbols]:
        require(0 < self.shape[axis] < LONGEST, "it reduces a long or empty axis")
        return [self[*[slice(None)] * axis, i : i + 1] for i in range(self.shape[axis])]

    def fold(self, function: Callable[..., Symbols], axes: Iterable[int]) -> Symbols:
        """Reduce along axes, which keep a length of 1."""
        for axis in axes:
            self = reduce(function, self.slices(axis))
        return self

    def sum(self, axes: Iterable[int]) -> Symbols:
        require(all(self.shape), "it reduces an empty tensor")
        for axis in axes:
            tags = core(self.tags)
            if ((tags != tags.max(axis, keepdims=True)) & (tags != 0)).any():
                self = self._over_columns(axis)
            self = self.fold(Symbols.__add__, [axis])
        return self

    def _over_columns(self, axis: int) -> Symbols:
        """Merge the slices along an axis that have the same steps, in different columns."""
        steps, tags = core(self.steps), core(self.tags)
        require(((tags != 0) | (steps == ZERO)).all(), "it mixes ticks or samples")
        distinct, kinds = np.unique(steps, return_inverse=True, axis=axis)
        kinds = np.broadcast_to(kinds.ravel(), self.shape[axis])
        sums = [tags.compress(kinds == kind, axis).sum(axis) for kind in range(kinds.max() + 1)]
        shape = (*self.shape[:axis], len(sums), *self.shape[axis + 1 :])
        return Symbols.of(self.program, distinct, np.stack(sums, axis), shape)

    def __add__(self, other: Operand) -> Symbols:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Symbols:
        return self + -other

    def __neg__(self) -> Symbols:
        return apply("neg", self)

    def __mul__(self, other: Operand) -> Symbols:
        return self if isinstance(other, int | float) and other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Symbols:
        return apply("div", self, other)

    def __lt__(self, other: Operand) -> Symbols:
        return apply("<", self, other)

    def __gt__(self, other: Operand) -> Symbols:
        return apply("<", other, self)


def is_sum(tags: Array) -> NDArray[np.bool_]:
    return tags % COUNT > 1


def _is_linear(name: str, steps: list[Array], tags: list[Array], joint: Array) -> Any:
    """Where a step on sums over columns equals the sum of that step on each column."""
    terms = [(tag == joint) | (step == ZERO) for step, tag in zip(steps, tags, strict=True)]
    match name:
        case "neg":
            return True
        case "add":
            return terms[0] & terms[1]
        case "mul":
            return (tags[0] == 0) | (tags[1] == 0)
        case "div":
            return tags[1] == 0
        case "where":
            return (tags[0] == 0) & terms[1] & terms[2]
    return False


def apply(name: str, *operands: Operand) -> Symbols:
    """One kind of step, element by element, with broadcasting."""
    program = next(x.program for x in operands if isinstance(x, Symbols))
    symbols = [symbolic(program, x) for x in operands]
    steps, tags = [core(x.steps) for x in symbols], [core(x.tags) for x in symbols]
    joint = reduce(lambda a, b: np.where(a == 0, b, a), tags)
    require(all(((tag == joint) | (tag == 0)).all() for tag in tags), "it mixes ticks or samples")
    if (sums := is_sum(joint)).any():
        require((~sums | _is_linear(name, steps, tags, joint)).all(), "it mixes ticks or samples")
    require(np.broadcast(*steps).size < COUNT, "it treats ticks or samples differently")
    # Each element's operands as the digits of one number, so as to make each distinct step once.
    bases = [LONGEST] * len(steps)
    distinct, places = np.unique(np.ravel_multi_index(tuple(steps), bases), return_inverse=True)
    combinations = np.transpose(np.unravel_index(distinct, bases)).tolist()
    made = np.array([program.step(name, *combination) for combination in combinations])[places]
    return Symbols.of(program, made, joint, np.broadcast_shapes(*(x.shape for x in symbols)))


def symbolic(program: Program, value: Operand) -> Symbols:
    if isinstance(value, Symbols):
        return value
    require(isinstance(value, int | float), "it uses complex numbers")
    return Symbols.of(program, program.literal(float(value)), 0, ())


def where(condition: Symbols, a: Operand, b: Operand) -> Symbols:
    return apply("where", condition, a, b)
