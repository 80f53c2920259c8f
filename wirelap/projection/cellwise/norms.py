"""Refusing a batch norm, whose result would depend on the blocking."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from wirelap.errors import InputError

_BATCH_NORM = (
    "cellwise refuses a batch norm that uses the batch's statistics, since they would depend on "
    "the blocking; put it in eval mode with running statistics, or use LayerNorm"
)


class NoBatchNorm(TorchFunctionMode):
    """Finds a batch norm that a plain function hides in its closure."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.batch_norm and (kwargs or {}).get("training"):
            raise InputError(_BATCH_NORM)
        return func(*args, **(kwargs or {}))


def check_module(fn: Callable[..., Any]) -> None:
    for module in fn.modules() if isinstance(fn, nn.Module) else ():
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_norm and (module.training or module.running_mean is None):
            raise InputError(_BATCH_NORM)
