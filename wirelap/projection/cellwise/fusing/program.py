"""The arithmetic of one column, as a growing list of steps on single numbers.

A *step* is one operation, such as "add" or "where", on the results of earlier steps. `symbols.py`
appends them, and `translate.py` extracts those that the forward and the backward kernel need.
"""

from collections.abc import Sequence
from math import prod

import torch

from wirelap.projection.backends.steps import Code, Step, require
from wirelap.projection.cellwise.tape import Place

# The first two steps of every program: the number 0, and memory that nothing has written yet.
ZERO, UNSET = 0, 1
# Beyond this, compiling takes long, and the layers are wide enough for torch's matrix products.
LONGEST = 8000


class Program:
    """Each distinct step is listed once, after those that it takes. True is 1 and false is 0."""

    def __init__(self, real: torch.dtype) -> None:
        self.real, self.double = real, real == torch.float64
        self._steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        # A tensor's values are not read, since that would be to wait for a GPU.
        self.constants: list[Place | float] = []
        self._count = 0
        self._literals: dict[str, int] = {(0.0).hex(): self.step("zero")}
        self.step("unset")

    def step(self, name: str, *operands: int) -> int:
        if name == "add" and ZERO in operands:
            return max(operands)
        if (name, operands) not in self._numbers:
            require(len(self._steps) < LONGEST, "it has too much arithmetic")
            self._numbers[name, operands] = len(self._steps)
            self._steps.append((name, operands))
        return self._numbers[name, operands]

    def constant(self, values: Place | float) -> list[int]:
        """A step for each element, even if another has the same value."""
        first = self._count
        self.constants.append(values)
        self._count += prod(values.shape) if isinstance(values, Place) else 1
        return [self.step("constant", number) for number in range(first, self._count)]

    def literal(self, value: float) -> int:
        if value.hex() not in self._literals:
            (self._literals[value.hex()],) = self.constant(value)
        return self._literals[value.hex()]

    def extract(self, stored: Sequence[int], summed: Sequence[int]) -> Code:
        """The steps that those results need."""
        needed = {*stored, *summed}
        for number, (name, operands) in reversed(list(enumerate(self._steps))):
            if number in needed and name not in ("input", "constant"):
                needed.update(operands)
        require(UNSET not in needed, "it reads memory that torch has not written")
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        steps: list[Step] = []
        for name, operands in (self._steps[old] for old in renumbered):
            if name not in ("input", "constant"):
                operands = tuple(renumbered[operand] for operand in operands)
            steps.append((name, operands))
        results = (tuple(renumbered[old] for old in group) for group in (stored, summed))
        return Code(tuple(steps), *results)
