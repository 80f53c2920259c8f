"""From a function to its fused form, if a probe shows that it has one."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from wirelap.projection.arguments import Values
from wirelap.projection.backends import accumulator
from wirelap.projection.fusing.following import Shadow
from wirelap.projection.fusing.forms import Form, result_form
from wirelap.projection.fusing.fused import Fused
from wirelap.projection.fusing.probe import Probe, apart, check_against, probed
from wirelap.projection.fusing.program import ZERO, Program, Unfusable, require
from wirelap.projection.fusing.symbols import Array, Symbols, tags_for

_log = logging.getLogger("wirelap")

# The longest feature axis. Torch is faster along a longer one, which is likely to be the ticks.
FEATURES = 32

# The check waits for a GPU, so there it is made once for each function and its arithmetic.
_agreed: set[object] = set()


class _Translation:
    """Follows a probe, on the guess that `source` names its feature axes."""

    def __init__(self, probe: Probe, source: Form) -> None:
        self._probe, self._source, self._tags = probe, source, tags_for(source.columns)
        first = probe.arguments[0]
        self._program, self._rows = Program(accumulator(first.dtype), first.device), 0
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

    def fused(self, dim: int) -> Fused:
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
        stored, summed, parameters = [], [], []
        for (form, tags), gradient in zip(arguments, own, strict=True):
            if gradient is not None:
                stored += form.steps(self._gradient(gradient, tags))
        for parameter, gradient in zip(probe.parameters, others, strict=True):
            if gradient is not None:
                summed += self._gradient(gradient, self._tags.sum()).steps.flatten().tolist()
                parameters.append(parameter)
        return Fused(
            constants=self._program.values(),
            rows=self._rows,
            source=self._source,
            result=forms.pop(),
            dtype=probe.results[0].dtype,
            given=probe.given,
            wanted=[gradient is not None for gradient in own],
            parameters=parameters,
            forward=self._program.extract(results, []),
            backward=self._program.extract(stored, summed),
        )


def _first_that_fits(probe: Probe, dim: int) -> tuple[Fused, list[StorageWeakRef]]:
    """Try with no feature axis, then with each in turn."""
    shape = tuple(probe.arguments[0].shape)
    cell_axis, reasons = dim % len(shape), []
    for axes in [
        (),
        *((axis,) for axis, n in enumerate(shape) if 1 < n <= FEATURES and axis != cell_axis),
    ]:
        try:
            translation = _Translation(probe, Form(shape, cell_axis, axes))
            return translation.fused(dim), translation.shadow.storages
        except Unfusable as error:
            reasons.append(str(error))
    raise Unfusable(", or ".join(dict.fromkeys(reasons)))


def _checked(fn: Callable[..., Values], examples: Sequence[Tensor], dim: int) -> Fused:
    probe = probed(fn, examples)
    device = examples[0].device.type
    with torch.no_grad(), torch.autocast(device, enabled=False), torch.device("cpu"):
        fused, storages = _first_that_fits(probe, dim)
    key = device, getattr(fn, "__code__", type(fn)), fused.forward, fused.backward
    if key not in _agreed:
        check_against(probe, fused)
    if device != "cpu":
        _agreed.add(key)
    del probe
    require(all(storage.expired() for storage in storages), "it keeps a tensor")
    return fused


def fuse(fn: Callable[..., Values], examples: Sequence[Tensor], dim: int) -> Fused | None:
    """`examples` are the arguments for two cells. None means that torch must run `fn`."""
    try:
        with apart(examples[0].device.type):
            return _checked(fn, examples, dim)
    except Exception as error:  # If the fault is `fn`'s own, torch's run will raise it again.
        _log.info("cellwise does not fuse its function: %s", str(error))
        return None
