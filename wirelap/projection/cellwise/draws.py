"""The random numbers that `fn` draws in one call of `cellwise`. Each `Tape` hands them over.

They must be distributed as if `fn` ran once on all the cells: a draw that the cells share, as in
`Dropout2d`, is repeated in every block, and no other is. They must also follow from the generators'
states alone, since a checkpoint calls without gradients and then with them, and expects the same.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor


class Draw(NamedTuple):
    """The state of a generator, or of a device's default one, before random numbers were drawn."""

    source: torch.Generator | torch.device
    state: Tensor
    instead: Callable[..., Any] | None = None  # what runs the operator, if it uses no generator
    left: bytes = b""  # the `key` of the state after it

    @classmethod
    def now(cls, source: Any) -> "Draw":
        if isinstance(source, torch.device) and source.type == "cpu":
            source = torch.default_generator
        if isinstance(source, torch.Generator):
            return cls(source, source.get_state())
        return cls(source, torch.get_device_module(source).get_rng_state(source))

    @property
    def key(self) -> bytes:
        return self.state.numpy().tobytes()

    def rewind(self) -> None:
        if isinstance(self.source, torch.Generator):
            self.source.set_state(self.state)
        else:
            torch.get_device_module(self.source).set_rng_state(self.state, self.source)

    def again(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an operator with these numbers, and leave the generator as it is."""
        if self.instead:
            return self.instead(op, args, kwargs)
        present = Draw.now(self.source)
        self.rewind()
        try:
            return op(*args, **kwargs)
        finally:
            present.rewind()


def rewind(draws: Sequence[Draw]) -> None:
    for draw in reversed(draws):
        draw.rewind()


class Draws:
    """Serves the trials of `fn`, and from the first `next_block` on, its blocks in their order."""

    def __init__(self) -> None:
        self.tried: list[Draw] = []  # what the trials took from the generators
        self.common: dict[object, Draw | None] = {}  # the requests that the cells share
        self.masks: Callable[..., Any] | None = None  # `Masks.drop`, with its seed
        self._start, self._end = -1, 0  # the block's cells
        self._first: set[bytes] = set()  # the states that the first block drew from

    def next_block(self, cells: int) -> None:
        self._start, self._end = self._end, self._end + cells

    def restart(self) -> None:
        """Undo all draws so far."""
        for draw in reversed(self.tried):
            if self._end or Draw.now(draw.source).key == draw.left:  # or `fn` has undone it
                draw.rewind()
        vars(self).update(vars(Draws()))

    def draw(self, source: Any, request: Any, op: Any, args: Any, kwargs: Any) -> tuple[Draw, Any]:
        """Call a random operator. Return what repeats it, and its result."""
        draw = Draw.now(source)
        if self.masks:
            draw = draw._replace(
                instead=partial(self.masks, range(self._start, self._end), request)
            )
            return draw, draw.again(op, args, kwargs)
        if shared := self.common.get(request):
            draw = shared._replace(source=draw.source)
            return draw, draw.again(op, args, kwargs)
        if self._start > 0 and draw.key in self._first:  # `fn` seeds a generator at each call.
            device: Any = getattr(draw.source, "device", draw.source)
            fresh = torch.Generator(device).manual_seed(crc32(draw.key, self._start))
            (draw := Draw(draw.source, fresh.get_state())).rewind()
        result = op(*args, **kwargs)
        if request in self.common:
            self.common[request] = draw
        if self._start > 0 or draw.key == (left := Draw.now(source).key):
            return draw, result  # Some operators, such as attention, may draw nothing.
        if self._start == 0:
            self._first.add(draw.key)
        elif isinstance(args[0], torch.nn.Parameter):  # A lazy layer's numbers stay taken.
            self.tried.clear()
        else:
            self.tried.append(draw._replace(left=left))
        return draw, result
