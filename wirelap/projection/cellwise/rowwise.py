"""Reading and updating a few rows of a frame, at a cost that follows those rows in backward too."""

from typing import Any

import torch
from torch import Tensor

from wirelap.projection.backends import NEUTRAL
from wirelap.projection.ops.scatter import Partial, beats


def add_rows(frame: Tensor, rows: Tensor, part: Tensor) -> Tensor:
    # The rows are distinct, so no atomic addition is needed.
    return frame.index_copy_(1, rows, frame.index_select(1, rows) + part)


def share_of(grad: Tensor, rows: Tensor, owners: Tensor | None, number: int) -> Tensor:
    """What one block gets of the result's gradient: its rows, where it won."""
    share = grad.index_select(1, rows)
    return share if owners is None else share.masked_fill(owners.index_select(1, rows) != number, 0)


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.rows, ctx.shape = rows, frame.shape
        ctx.set_materialize_grads(False)
        return frame.detach(), frame.index_select(1, rows)

    @staticmethod
    def backward(ctx: Any, total: Tensor | None, part: Tensor | None) -> tuple[Tensor | None, None]:
        if part is None:
            return total, None
        return add_rows(part.new_zeros(ctx.shape) if total is None else total, ctx.rows, part), None


def borrow(frame: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return a stand-in for the frame, which only the next `borrow` may use, and the rows.

    The stand-ins form a chain, along which one gradient is handed back and added to in place.
    """
    result: tuple[Tensor, Tensor] = _Borrow.apply(frame, rows)
    return result


class _Deposit(torch.autograd.Function):
    """Records that `part` went into some rows of `total`; the collector does the arithmetic."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, part: Tensor, rows: Tensor, owners: Tensor | None, number: int
    ) -> Tensor:
        ctx.rows, ctx.owners, ctx.number = rows, owners, number
        return total.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, share_of(grad, ctx.rows, ctx.owners, ctx.number), None, None, None


class Collector:
    """Merges the partial results of blocks, in order, into one frame.

    For amax and amin, the frame's tally names the block that won: all that backward keeps.
    """

    total: Partial

    def __init__(self, size: int, reduce: str) -> None:
        self._size, self._reduce, self._blocks = size, reduce, 0
        self._extreme = reduce in ("amax", "amin")

    @property
    def owners(self) -> Tensor | None:
        return self.total.tally if self._extreme else None

    def _blank(self, like: Tensor, value: float) -> Tensor:
        return like.new_full((like.shape[0], self._size, like.shape[2]), value)

    def add(self, rows: Tensor, part: Partial) -> None:
        """Take in a block's result, (before, len(rows), after)."""
        if self._blocks == 0:
            tally = None if part.tally is None else self._blank(part.tally, -int(self._extreme))
            self.total = Partial(self._blank(part.value, NEUTRAL[self._reduce]), tally)
        value, tally = self.total
        with torch.no_grad():
            if tally is None or part.tally is None:
                add_rows(value, rows, part.value)
            elif not self._extreme:
                add_rows(value, rows, part.value)
                add_rows(tally, rows, part.tally)
            else:
                old, owner = value.index_select(1, rows), tally.index_select(1, rows)
                wins = beats(part.value, old, self._reduce) | ((owner < 0) & (part.tally >= 0))
                value.index_copy_(1, rows, torch.where(wins, part.value, old))
                tally.index_copy_(1, rows, owner.masked_fill(wins, self._blocks))
        if value.requires_grad or part.value.requires_grad:
            value = _Deposit.apply(value, part.value, rows, self.owners, self._blocks)
            self.total = Partial(value, tally)
        self._blocks += 1
