"""From the tape of a function to the steps that it takes for one column, forward and backward.

Nothing says which axis of the frame holds the features and which the ticks or samples. So each
choice is tried in turn, until one makes every column go through the same steps and touch no other.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.fusing.dropout import Masks
from wirelap.projection.cellwise.fusing.kernel import Form, Fused
from wirelap.projection.cellwise.fusing.program import ZERO, Program
from wirelap.projection.cellwise.fusing.shadow import Shadow
from wirelap.projection.cellwise.fusing.symbols import Array, Symbols, core, tags_for
from wirelap.projection.cellwise.tape import Call, Memory, Place, Tape

# The longest feature axis. Torch is faster along a longer one, which is likely to be the ticks.
FEATURES = 32


class Probe(NamedTuple):
    """Where things are on the tape of a function and of its backward, run on two cells."""

    arguments: tuple[Place, ...]
    given: tuple[bool, ...] | None  # which planes have a result; None if they share one
    results: tuple[Place, ...]
    seeds: tuple[Place, ...]  # the gradients that were given to the results
    gradients: tuple[Place | None, ...]  # of the arguments, then of the parameters
    forward_end: int  # the calls before this are the function's,
    backward_end: int  # and those from there to this its backward's
    storages: int  # how many those calls number


class Translation(NamedTuple):
    make: Callable[..., Fused]  # takes the constants, as one tensor, and the parameters
    constants: list[Place | float]
    prelude: list[Call]  # computes those of the constants that are not on the function's own tape
    literals: Memory  # the tensors that the prelude starts from, besides the probe's


def _steps_by_feature(form: Form, symbols: Symbols) -> list[int]:
    """Each feature's step, which must be the same in every column."""
    rows = core(symbols.steps.transpose(form.order).reshape(form.features, -1))
    require(rows.shape[1] == 1, "it treats ticks or samples differently")
    return [int(step) for step in np.broadcast_to(rows[:, 0], form.features)]


def _result_form(result: Symbols, dim: int, source: Form, tags: Array) -> tuple[Form, Array]:
    """The form and tags of a result, which must have the source's columns in their order."""
    own, shape = core(result.tags), result.shape
    require(-len(shape) <= dim < len(shape), "its result has no cell axis")
    form = Form(shape, dim % len(shape), tuple(i for i, n in enumerate(own.shape) if n == 1))
    mine, theirs = (
        x.reshape(prod(x.shape[:axis]), x.shape[axis], -1)
        for x, axis in ((own, form.cell_axis), (tags, source.cell_axis))
    )
    require(np.array_equal(mine, theirs), "it moves or mixes ticks or samples")
    return form, own


class _Guess:
    """Follows a probe, on the guess that `source` names its feature axes."""

    def __init__(self, tape: Tape, probe: Probe, source: Form) -> None:
        self._probe, self._source, self._tags = probe, source, tags_for(source.columns)
        self._program, self._rows = Program(accumulator(probe.arguments[0].dtype)), 0
        self.shadow = Shadow(tape, self._program)

    def _take(self, place: Place, form: Form, tags: Array | int) -> None:
        """Make a tensor the kernel's next rows of input, one for each of its features."""
        shape = [n if axis in form.feature_axes else 1 for axis, n in enumerate(form.shape)]
        steps = [self._program.step("input", self._rows + row) for row in range(form.features)]
        self.shadow.write(
            place, Symbols.of(self._program, np.reshape(steps, shape), tags, form.shape)
        )
        self._rows += form.features

    def _gradient(self, gradient: Place, tags: Array) -> Symbols:
        """A gradient that must have one term from each of the columns that `tags` names."""
        symbols = self.shadow.read(gradient)
        require(
            ((symbols.tags == tags) | (symbols.steps == ZERO)).all(), "it mixes ticks or samples"
        )
        return symbols

    def _arguments(self) -> list[tuple[Form, Array]]:
        """The form of each argument, and the columns that its elements serve."""
        for plane in self._probe.arguments[:3]:
            self._take(plane, self._source, self._tags)
        arguments = [(self._source, self._tags)] * 3
        for features in self._probe.arguments[3:]:
            require(all(features.shape), "its cell features are empty")
            exact = (
                features.dtype.is_floating_point
                and features.dtype.itemsize <= self._program.real.itemsize
            )
            require(
                exact or features.dtype == torch.bool, f"its cell features are {features.dtype}"
            )
            form = Form(features.shape, 0, tuple(range(1, len(features.shape))))
            self._take(features, form, 0)
            by_cell = np.moveaxis(self._tags, self._source.cell_axis, 0).reshape(form.shape[0], -1)
            arguments.append((form, by_cell.sum(1).reshape(form.columns)))
        return arguments

    def translation(self, dim: int) -> Translation:
        probe, arguments = self._probe, self._arguments()
        calls = self.shadow.tape.calls
        masks = self.shadow.masks = Masks(self._rows, self._tags, self._source.cell_axis)
        self.shadow.follow(calls[: probe.forward_end])
        self.shadow.masks, self._rows = None, self._rows + len(masks.words)
        results, forms = [], set()
        for place, seed in zip(probe.results, probe.seeds, strict=True):
            symbols = self.shadow.read(place)
            result, columns = _result_form(symbols, dim, self._source, self._tags)
            results += _steps_by_feature(result, symbols)
            forms.add(result)
            self._take(seed, result, columns)
        require(len(forms) == 1, "its results differ")

        self.shadow.follow(calls[probe.forward_end : probe.backward_end])
        own, others = probe.gradients[: len(arguments)], probe.gradients[len(arguments) :]
        stored, summed = [], []
        for (form, tags), gradient in zip(arguments, own, strict=True):
            if gradient is not None:
                stored += _steps_by_feature(form, self._gradient(gradient, tags))
        for gradient in others:
            if gradient is not None:
                summed += (
                    self._gradient(gradient, np.asarray(self._tags.sum())).steps.flatten().tolist()
                )
        make = partial(
            Fused,
            rows=self._rows,
            source=self._source,
            result=forms.pop(),
            dtype=probe.results[0].dtype,
            given=probe.given,
            wanted=[gradient is not None for gradient in own],
            masks=masks,
            forward=self._program.extract(results, []),
            backward=self._program.extract(stored, summed),
        )
        tape = self.shadow.tape
        literals = {n: tape.memory[n] for n in tape.memory.keys() - tape.own if n >= probe.storages}
        return Translation(make, self._program.constants, self.shadow.prelude, literals)


def translated(tape: Tape, probe: Probe, dim: int) -> Translation:
    """Try with no feature axis, then with each in turn."""
    shape = probe.arguments[0].shape
    cell_axis, reasons = dim % len(shape), []
    for axes in [
        (),
        *((axis,) for axis, n in enumerate(shape) if 1 < n <= FEATURES and axis != cell_axis),
    ]:
        try:
            return _Guess(tape, probe, Form(shape, cell_axis, axes)).translation(dim)
        except Unfusable as error:
            reasons.append(str(error))
    raise Unfusable(", or ".join(dict.fromkeys(reasons)))
