"""The training loss: the built-in one, or one of the user's own that a config names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from wirelap.configs.training import LoopConfig
from wirelap.errors import InputError
from wirelap.models.own_classes import import_class, running

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From logits, signal and live, all `(B, 1, C, T)`, to the loss of each sample, `(B,)`."""


class SignalLoss(nn.Module):
    """Binary cross-entropy with logits, in which pixels that are not live count as zero.

    The mean runs over all pixels, live or not, so that a batch split over several devices gives the
    same gradient as the whole. Signal pixels weigh `pos_weight` times the others.
    """

    def __init__(self, pos_weight: float = 1.0) -> None:
        super().__init__()
        self.pos_weight = pos_weight

    def forward(self, logits: Tensor, signal: Tensor, live: Tensor) -> Tensor:
        """The loss of each sample, `(B,)`, from `(B, 1, C, T)` logits and two bool tensors."""
        logits = logits.float()
        pixels = functional.binary_cross_entropy_with_logits(
            logits.where(live, 0.0),
            signal.float(),
            weight=live.float(),
            pos_weight=logits.new_full((1,), self.pos_weight),
            reduction="none",
        )
        return pixels.flatten(1).mean(1)


def build_loss(config: LoopConfig, device: torch.device) -> Loss:
    """The config's loss. One of the user's own is checked each time that it is called."""
    if config.loss is None:
        return SignalLoss(config.pos_weight)
    kind, name = import_class(config.loss), config.loss.rpartition(":")[2]
    with running(f"{name}()"):
        own = kind()
    if isinstance(own, nn.Module):
        if any(weights.requires_grad for weights in own.parameters()):
            raise InputError(f"{name}: a loss is not trained; move its parameters to the network")
        own.to(device)

    def checked(logits: Tensor, signal: Tensor, live: Tensor) -> Tensor:
        call = f"{name}()(logits, signal, live)"
        with running(call):
            losses = own(logits.float(), signal, live)
        if not isinstance(losses, Tensor) or losses.shape != logits.shape[:1]:
            given = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(f"{call} must return one loss a sample, ({len(logits)},), not {given}")
        return losses

    return checked
