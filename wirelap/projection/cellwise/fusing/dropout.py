"""Dropout in a fused function: each of its draws becomes one bit of an input of the kernel.

A column's draws are numbered, and packed into *words*, each of which is one more row of input. The
backend fills those rows from a seed, the cell, the column and the number of the draw. So backward
gets the same bits without their being kept, and they do not depend on blocks or threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import WORD, require
from wirelap.projection.cellwise.fusing.symbols import COUNT, Array, Symbols, apply
from wirelap.projection.cellwise.tape import Tape, places_in, rerun, tensors_at
from wirelap.projection.torch_private import signature


class Word(NamedTuple):
    bits: int
    chance: float  # that each is 1


class Masks:
    """The draws of a function, in the order of its operators. `row` is its first word's input."""

    def __init__(self, row: int, tags: Array) -> None:
        self._row, self._tags = row, tags.ravel()
        self.words: list[Word] = []
        self._places: list[tuple[Array, Array, Array]] = []  # each element's word, bit and column

    def drawn(self, like: Symbols, chance: float) -> Symbols:
        """Zeros and ones, with a draw for each element of `like`, in that element's column."""
        tags, program = like.tags.ravel(), like.program
        own = tags.size and (tags % COUNT == 1).all()
        require(own, "it draws random numbers that ticks or cells share")
        order, by_tag = tags.argsort(kind="stable"), self._tags.argsort()
        number = np.empty_like(order)  # of each element, among those of its column
        number[order] = np.arange(tags.size) - tags[order].searchsorted(tags[order])
        word, bit, count = len(self.words) + number // WORD, number % WORD, int(number.max()) + 1
        self.words += [Word(min(WORD, count - first), chance) for first in range(0, count, WORD)]
        self._places.append((word, bit, by_tag[self._tags[by_tag].searchsorted(tags)]))

        def taken(steps: list[int], which: Array) -> Symbols:
            return Symbols.of(
                program, np.take(steps, which).reshape(like.shape), like.tags, like.shape
            )

        words = taken([program.step("input", self._row + n) for n in range(len(self.words))], word)
        shifts = [program.literal(0.5**n) for n in range(WORD + 1)]
        low, high = (apply("floor", words * taken(shifts, n)) for n in (bit, bit + 1))
        return low + high * -2

    def of_torch(self, tape: Tape) -> Tensor:
        """The words that hold what torch drew on a tape, which may since have overwritten it."""
        words = np.zeros((len(self.words), self._tags.size))
        calls = (call for call in tape.calls if signature(call.op).random)
        for (word, bit, column), call, draw in zip(self._places, calls, tape.draws, strict=False):
            memory = {x.storage: tape.memory[x.storage].clone() for x in places_in(call.args)}
            rerun([call], [draw], memory)
            mask = tensors_at(places_in(call.result)[-1], memory).flatten().bool()
            np.add.at(words, (word, column), mask.numpy(force=True) * 2.0**bit)
        return torch.from_numpy(words)


def random_words(words: Sequence[Word], seed: Tensor, start: int, like: Tensor) -> Tensor:
    """The words of a block whose first cell is `start`. `like` is (before, cells, after)."""
    random_bits, (before, cells, after) = backend_for(like.device).random_bits, like.shape
    assert random_bits is not None
    out = like.new_empty(len(words), before, cells * after)
    for number, (bits, chance) in enumerate(words):
        random_bits(out[number], seed, start * after, number * WORD, bits, round(chance * 2**32))
    return out.flatten(1)
