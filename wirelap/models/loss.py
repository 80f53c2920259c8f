"""The training loss."""

from torch import Tensor, nn
from torch.nn import functional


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
