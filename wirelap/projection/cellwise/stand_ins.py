"""Cutting a function off from the graphs of the tensors in its closure."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from wirelap.projection import torch_private


class StandIns(TorchFunctionMode):
    """Calls `fn` with a plain leaf in place of each tensor that has a history or a hook.

    The blocks can then add up that leaf's gradient, and hand the total to the original.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self._fn = fn
        self._leaves: dict[Tensor, Tensor] = {}

    def __call__(self, *arguments: Tensor) -> Any:
        self._arguments, self._since = set(map(id, arguments)), torch_private.nodes_made()
        with self:
            return self._fn(*arguments)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._replaced, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _replaced(self, x: Tensor) -> Tensor:
        foreign = (
            x._backward_hooks if x.grad_fn is None else torch_private.older(x.grad_fn, self._since)
        )
        if foreign and id(x) not in self._arguments and x not in self._leaves:
            self._leaves[x] = x.detach().requires_grad_()
        return self._leaves.get(x, x)

    def original(self, leaf: Tensor) -> Tensor:
        return next((x for x, own in self._leaves.items() if own is leaf), leaf)
