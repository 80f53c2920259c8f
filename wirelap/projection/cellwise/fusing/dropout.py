"""Dropout in a fused function: each of its draws becomes one bit of an input of the kernel.

A column's draws are numbered, and packed into *words*, each of which is one more row of input. The
backend fills those rows from a seed, the cell, the column and the number of the draw. So backward
gets the same bits without their being kept, and they do not depend on blocks or threads.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wirelap.errors import InputError
from wirelap.projection.backends import backend_for
from wirelap.projection.backends.steps import WORD, Word, require
from wirelap.projection.cellwise.fusing.symbols import COUNT, Array, Symbols, apply
from wirelap.projection.cellwise.tape import Tape, places_in, rerun, tensors_at
from wirelap.projection.torch_private import signature


def dropped(x: Any, mask: Any, p: float) -> tuple[Any, Any]:
    """The results of `native_dropout` for this mask, from tensors or from symbols."""
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


class Masks:
    """The draws of a function, in the order of its operators. `row` is its first word's input."""

    def __init__(self, row: int, tags: Array, cell_axis: int) -> None:
        self._row, self._tags = row, tags.ravel()
        self._before, self._after = prod(tags.shape[:cell_axis]), prod(tags.shape[cell_axis + 1 :])
        self.words: list[Word] = []
        self._places: list[Array] = []  # the word, bit and column of each element of each draw

    def drawn(self, like: Symbols, chance: float) -> Symbols:
        """Zeros and ones, with a draw for each element of `like`, in that element's column."""
        tags, program = like.tags.ravel(), like.program
        own = tags.size and (tags % COUNT == 1).all()
        require(own, "it draws random numbers that ticks or cells share")
        order, by_tag = tags.argsort(kind="stable"), self._tags.argsort()
        number = np.empty_like(order)  # of each element, among those of its column
        number[order] = np.arange(tags.size) - tags[order].searchsorted(tags[order])
        word, bit, count = len(self.words) + number // WORD, number % WORD, int(number.max()) + 1
        for first in range(0, count, WORD):
            bits = min(WORD, count - first)
            self.words.append(Word(len(self.words) * WORD, bits, round(chance * 2**32)))
        column = by_tag[self._tags[by_tag].searchsorted(tags)]
        # The elements must be laid out as (..., cells, ...), so that `drop` can add more cells.
        run = int((column // self._after % 2).argmax())
        require(run and tags.size % (2 * run) == 0, "it reorders the cells")
        places = np.stack([word, bit, column]).reshape(3, -1, 2, run)
        uneven = np.diff(places, axis=2).T - [0, 0, self._after]
        require(not uneven.any(), "it reorders the cells")
        self._places.append(places)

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
        for places, call, draw in zip(self._places, calls, tape.draws, strict=False):
            word, bit, column = places.reshape(3, -1)
            memory = {x.storage: tape.memory[x.storage].clone() for x in places_in(call.args)}
            rerun([call], [draw], memory)
            mask = tensors_at(places_in(call.result)[-1], memory).flatten().bool()
            np.add.at(words, (word, column), mask.numpy(force=True) * 2.0**bit)
        return torch.from_numpy(words)

    def filled(self, seed: Tensor, cells: range, dtype: torch.dtype) -> Tensor:
        """The words of a block, as (words, before, cells, after)."""
        random_bits, start = backend_for(seed.device).random_bits, cells.start * self._after
        assert random_bits is not None
        out = seed.new_empty(len(self.words), self._before, len(cells), self._after, dtype=dtype)
        for row, word in zip(out, self.words, strict=True):
            random_bits(row.flatten(1), seed, start, *word)
        return out

    def drop(self, seed: Tensor, cells: range, request: Any, op: Any, args: Any, _: Any) -> Any:
        """Run a dropout operator with the kernel's mask, where torch runs the function."""
        x, number = args[0], request[0]
        sizes = [places[0].size // 2 * len(cells) for places in self._places]
        if number >= len(sizes) or x.numel() != sizes[number]:
            raise InputError("fn's dropout changes with the number of cells; pass block=")
        word, bit, column = torch.from_numpy(self._places[number][:, :, 0]).to(x.device)
        words = self.filled(seed, cells, torch.float32).int()
        own = words[word, column // (2 * self._after), :, column % self._after]
        mask = (own >> bit[..., None].int() & 1).bool().transpose(1, 2).reshape(x.shape)
        if signature(op).name == "bernoulli_":
            return x.copy_(mask)
        return dropped(x, mask, args[1])
