"""Networks that find signal: `(B, tags, C, T)` in, logits `(B, 1, C, T)` out.

Each normalises its input pixel by pixel, with asinh: noise passes unchanged, and showers a
hundred times a track's charge stay in range.
"""

import torch
from torch import Tensor, nn

from wirelap.configs.training import ModelConfig
from wirelap.geometry import CellMap
from wirelap.models.unet import GroupUNets
from wirelap.projection import Projector

# Signal is rare. Starting from that guess keeps the first coincidences from being all alike.
_PRIOR_LOGIT = -3.0


class PlaneUNet(nn.Module):
    """The baseline: one U-Net a plane, which sees no other plane."""

    def __init__(self, cells: CellMap, tags: int, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        self.unets = GroupUNets(cells, tags, 1, width, depth)

    def forward(self, frame: Tensor) -> Tensor:
        logits: Tensor = self.unets(frame.asinh()) + _PRIOR_LOGIT
        return logits


class TwoStageNet(nn.Module):
    """A U-Net guesses, `evidence` weighs the guess, and a second U-Net corrects it.

    The first U-Net gives `features` frames, of which the first is the guess, as logits. A subclass
    turns them into `clues` frames, which the second sees beside the input and the guess.
    """

    def __init__(
        self, cells: CellMap, tags: int, width: int, depth: int, features: int = 1, clues: int = 2
    ) -> None:
        super().__init__()
        self.first = GroupUNets(cells, tags, features, width, depth)
        self.second = GroupUNets(cells, tags + 1 + clues, 1, width, depth)

    def evidence(self, guess: Tensor, features: Tensor) -> list[Tensor]:
        """From probabilities `(B, 1, C, T)` and `(B, features, C, T)`, frames `(B, n, C, T)`."""
        raise NotImplementedError

    def forward(self, frame: Tensor) -> Tensor:
        # Under autocast, back to the weights' precision: bfloat16 would round many guesses to 1.
        dtype = next(self.parameters()).dtype
        frame = frame.asinh()
        features = self.first(frame).to(dtype)
        logits: Tensor = features[:, :1] + _PRIOR_LOGIT
        guess = logits.sigmoid()
        correction: Tensor = self.second(
            torch.cat([frame, guess, *self.evidence(guess, features)], dim=1)
        )
        return logits + correction


class CrossPlaneNet(TwoStageNet):
    """Shows the second U-Net the MP2 and MP3 of the first one's guess."""

    def __init__(self, cells: CellMap, tags: int, width: int = 16, depth: int = 3) -> None:
        super().__init__(cells, tags, width, depth)
        self.projector = Projector(cells)

    def evidence(self, guess: Tensor, features: Tensor) -> list[Tensor]:
        return list(self.projector.coincidence(guess, reduce="amax"))


class StackedUNet(TwoStageNet):
    """`CrossPlaneNet` with each plane standing in for the other two.

    It has the same parameters and the same reach, so the two differ only by the projection.
    """

    def __init__(self, cells: CellMap, tags: int, width: int = 16, depth: int = 3) -> None:
        super().__init__(cells, tags, width, depth)

    def evidence(self, guess: Tensor, features: Tensor) -> list[Tensor]:
        return [guess**2, guess**3]


class CellMLP(nn.Module):
    """Scores cells from their channels' features: three `(B, F, N, T)` to `(B, 1, N, T)`."""

    def __init__(self, features: int, hidden: int = 8) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3 * features, hidden, 1), nn.ReLU(inplace=True), nn.Conv2d(hidden, 1, 1)
        )

    def forward(self, u: Tensor, v: Tensor, w: Tensor) -> Tensor:
        scores: Tensor = self.layers(torch.cat([u, v, w], dim=1))
        return scores


class CellwiseNet(TwoStageNet):
    """Shows the second U-Net the best score, by a learned MLP, among each channel's cells."""

    def __init__(
        self, cells: CellMap, tags: int, width: int = 16, depth: int = 3, features: int = 2
    ) -> None:
        super().__init__(cells, tags, width, depth, features, clues=1)
        self.projector = Projector(cells)
        self.mlp = CellMLP(features)

    def evidence(self, guess: Tensor, features: Tensor) -> list[Tensor]:
        return [self.projector.cellwise(self.mlp, features, reduce="amax")]


def build_network(cells: CellMap, tags: int, config: ModelConfig) -> nn.Module:
    """The network that a config names, for `tags` input tags."""
    if config.kind == "cellwise":
        return CellwiseNet(cells, tags, config.width, config.depth, config.features)
    kinds = {"unet": PlaneUNet, "stacked-unet": StackedUNet, "cross-plane": CrossPlaneNet}
    network: nn.Module = kinds[config.kind](cells, tags, config.width, config.depth)
    return network
