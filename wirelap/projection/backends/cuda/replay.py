"""Works out a primitive's allocations and launches once for each signature, and then repeats them.

A call's *signature* is its options, and each tensor's shape, strides, type, device and alignment.
Those settle everything that the host does, and working it out takes longer than a small job's
kernels. So when a signature comes again, the primitive is run on `StandIn`s, which write down what
is done with them as a Python function. For a gather, that is in outline

    def replay(_0, t0, _2, _3, _4, _5):   # t0 is the frame; the signature has settled the rest
        t1 = c2(t0, c0, dtype=c1)         # Tensor.new_empty
        c9((t1, c3, c4), (t0, c5), ...)   # Launch.run
        return t1

It holds no tensors but the plan's, and goes when the plan does.
"""

from collections.abc import Callable, Hashable
from functools import partial, wraps
from itertools import count
from typing import Any

from torch import Tensor

from wirelap.projection.plan import Plan

MOST = 256  # signatures that a plan remembers; one more, and it starts afresh
RECORD_FIRST = False  # Recording costs as much as several calls, so it waits for a second one.

# What a signature settles about a tensor. Anything else that is asked of one must give tensors.
_FACTS = {"shape", "stride", "dtype", "itemsize", "numel", "get_device", "is_floating_point"}


def stands_in(item: Any) -> bool:
    return type(item) is StandIn


def _varies(item: Any) -> bool:
    return any(map(_varies, item)) if isinstance(item, (list, tuple)) else stands_in(item)


class Recording:
    """The lines of a function, in which tensors are t0, t1, ... and all else is c0, c1, ..."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.names = map("t{}".format, count())

    def text(self, item: Any) -> str:
        if isinstance(item, StandIn):
            return item.name
        if not _varies(item):
            self.constants[name := f"c{len(self.constants)}"] = item
            return name
        items = "".join(f"{self.text(x)}, " for x in item)
        if type(item) in (list, tuple):
            return f"[{items}]" if type(item) is list else f"({items})"
        return f"{self.text(tuple.__new__)}({self.text(type(item))}, ({items}))"  # a named tuple

    def note(self, result: Any, function: Any, *args: Any, **options: Any) -> None:
        """Add the line `result = function(*args, **options)`."""
        given = [*map(self.text, args), *(f"{k}={self.text(x)}" for k, x in options.items())]
        target = "" if result is None else f"{self.text(result)} = "
        self.lines.append(f"{target}{self.text(function)}({', '.join(given)})")


class StandIn:
    """Has a tensor's methods, and records their calls. It refuses to tell the tensor's values.

    Each method is really run, so as to learn the shape and strides of its result. Kernels are not.
    """

    def __init__(self, recording: Recording, tensor: Tensor) -> None:
        self.recording, self.tensor, self.name = recording, tensor, next(recording.names)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a primitive that gets {tensor!r} from a tensor cannot be replayed")

    def __del__(self) -> None:  # so that a replay frees memory as early as the primitive does
        self.recording.lines.append(f"del {self.name}")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor, name) if name in _FACTS else partial(self._call, name)

    def __getitem__(self, key: Any) -> Any:
        return self._call("__getitem__", key)

    def __bool__(self) -> bool:
        raise TypeError("a primitive that branches on a tensor cannot be replayed")

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        if name == "contiguous" and self.tensor.is_contiguous():
            return self
        method, real = getattr(Tensor, name), (x.tensor if _varies(x) else x for x in args)
        found = method(self.tensor, *real, **options)
        if isinstance(found, tuple):
            result: Any = [StandIn(self.recording, x) for x in found]
        else:
            result = StandIn(self.recording, found)
        self.recording.note(result, method, self, *args, **options)
        return result


def _recorded(primitive: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """A function of the same arguments, which does the same if they have the same signature."""
    recording = Recording()
    given = [StandIn(recording, x) if isinstance(x, Tensor) else x for x in args]
    names = [x.name if isinstance(x, StandIn) else f"_{i}" for i, x in enumerate(given)]
    result = primitive(*given)
    lines = [f"def replay({', '.join(names)}):", *recording.lines]
    exec("\n    ".join([*lines, f"return {recording.text(result)}"]), recording.constants)
    replay: Callable[..., Any] = recording.constants.pop("replay")  # which would make a cycle
    return replay


def _replays(_: Plan) -> dict[Hashable, Any]:
    return {}


def replayed[Primitive: Callable[..., Any]](primitive: Primitive) -> Primitive:
    """Replay a function of a plan, if it takes one, then of a tensor and other arguments.

    It may use only its tensors' methods and `launch`, and must make every new tensor from them.
    Threads may record a signature at the same time, since either's replay will do.
    """
    without_plan: dict[Hashable, Any] = {}

    @wraps(primitive)
    def call(*args: Any) -> Any:
        planned = type(args[0]) is Plan
        if type(args[planned]) is StandIn:  # Another primitive is being recorded.
            return primitive(*args)
        replays = args[0].derived(_replays) if planned else without_plan
        parts: list[Hashable] = [primitive]
        for x in args[planned:]:
            if x is not None and isinstance(x, Tensor):
                # Triton compiles a kernel for whether each address is a multiple of 16. Those of
                # new tensors always are.
                x = x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16
            parts.append(x)
        replay = replays.get(signature := tuple(parts))
        if replay is None:
            again = RECORD_FIRST or signature in replays
            if len(replays) >= MOST:
                replays.clear()
            replay = replays[signature] = _recorded(primitive, args) if again else None
        return (replay or primitive)(*args)

    return call  # type: ignore[return-value]
