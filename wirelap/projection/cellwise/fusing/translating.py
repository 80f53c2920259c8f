"""From a probe to the arithmetic of one column."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from wirelap.projection.backends import accumulator
from wirelap.projection.backends.steps import Unfusable, require
from wirelap.projection.cellwise.fusing.following import Shadow
from wirelap.projection.cellwise.fusing.forms import Form, result_form
from wirelap.projection.cellwise.fusing.fused import Fused
from wirelap.projection.cellwise.fusing.probe import Probe
from wirelap.projection.cellwise.fusing.program import ZERO, Program
from wirelap.projection.cellwise.fusing.symbols import Array, Symbols, tags_for

# The longest feature axis. Torch is faster along a longer one, which is likely to be the ticks.
FEATURES = 32


class Translation(NamedTuple):
    make: Callable[..., Fused]  # takes the constants, as one tensor, and the parameters
    constants: list[Tensor | float]
    storages: set[StorageWeakRef]  # of all that was computed from the arguments


class _Guess:
    """Follows a probe, on the guess that `source` names its feature axes."""

    def __init__(self, probe: Probe, source: Form) -> None:
        self._probe, self._source, self._tags = probe, source, tags_for(source.columns)
        self._program, self._rows = Program(accumulator(probe.arguments[0].dtype)), 0
        self.shadow = Shadow(self._program)

    def _take(self, tensor: Tensor, form: Form, tags: Array | int) -> None:
        self.shadow.write(tensor, form.inputs(self._program, self._rows, tags))
        self._rows += form.features

    def _gradient(self, gradient: Tensor, tags: Array) -> Symbols:
        """A gradient that must have one term from each of the columns that `tags` names."""
        symbols = self.shadow.read(gradient)
        require(((symbols.tags == tags) | (symbols.steps == ZERO)).all(), "it mixes columns")
        return symbols

    def _arguments(self) -> list[tuple[Form, Array]]:
        """The form of each argument, and the columns that its elements serve."""
        for plane in self._probe.arguments[:3]:
            self._take(plane, self._source, self._tags)
        arguments = [(self._source, self._tags)] * 3
        for features in self._probe.arguments[3:]:
            require(features.numel(), "its cell features are empty")
            form = Form(tuple(features.shape), 0, tuple(range(1, features.ndim)))
            self._take(features, form, 0)
            by_cell = np.moveaxis(self._tags, self._source.cell_axis, 0).reshape(len(features), -1)
            arguments.append((form, by_cell.sum(1).reshape(form.columns)))
        return arguments

    def translation(self, dim: int) -> Translation:
        probe, arguments = self._probe, self._arguments()
        self.shadow.follow(probe.forward)
        results, forms = [], set()
        for tensor, seed in zip(probe.results, probe.seeds, strict=True):
            symbols = self.shadow.read(tensor)
            result, columns = result_form(symbols, dim, self._source, self._tags)
            results += result.steps(symbols)
            forms.add(result)
            self._take(seed, result, columns)
        require(len(forms) == 1, "its results are not alike")

        self.shadow.follow(probe.backward)
        own, others = probe.gradients[: len(arguments)], probe.gradients[len(arguments) :]
        stored, summed = [], []
        for (form, tags), gradient in zip(arguments, own, strict=True):
            if gradient is not None:
                stored += form.steps(self._gradient(gradient, tags))
        for gradient in others:
            if gradient is not None:
                summed += self._gradient(gradient, self._tags.sum()).steps.flatten().tolist()
        make = partial(
            Fused,
            rows=self._rows,
            source=self._source,
            result=forms.pop(),
            dtype=probe.results[0].dtype,
            given=probe.given,
            wanted=[gradient is not None for gradient in own],
            forward=self._program.extract(results, []),
            backward=self._program.extract(stored, summed),
        )
        return Translation(make, self._program.constants, set(self.shadow.storages))


def translated(probe: Probe, dim: int) -> Translation:
    """Try with no feature axis, then with each in turn."""
    shape = tuple(probe.arguments[0].shape)
    cell_axis, reasons = dim % len(shape), []
    for axes in [
        (),
        *((axis,) for axis, n in enumerate(shape) if 1 < n <= FEATURES and axis != cell_axis),
    ]:
        try:
            return _Guess(probe, Form(shape, cell_axis, axes)).translation(dim)
        except Unfusable as error:
            reasons.append(str(error))
    raise Unfusable(", or ".join(dict.fromkeys(reasons)))
