"""Networks that find signal: `(B, tags, C, T)` in, logits `(B, 1, C, T)` out.

Each normalises its input pixel by pixel, with asinh: noise passes unchanged, and showers a
hundred times a track's charge stay in range.
"""

from collections.abc import Callable
from copy import deepcopy
from inspect import signature

import torch
from torch import Tensor, nn

from wirelap.configs.reading import suggestion
from wirelap.configs.training import ModelConfig, is_own
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.models.layers import CellConv, CoarsePool
from wirelap.models.own_classes import import_class, running
from wirelap.models.unet import GroupUNets
from wirelap.projection import Projector

# Signal is rare. Starting from that guess keeps the first coincidences from being all alike.
_PRIOR_LOGIT = -3.0
_TOKEN_CLUES = 4  # the frames that `CellConvNet` brings back from its tokens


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


class CellConvNet(TwoStageNet):
    """Shows the second U-Net what a `CellConv` makes of the first one's features.

    The layer works on tokens of `coarsen` adjacent channels, which have far fewer cells.
    """

    def __init__(
        self,
        cells: CellMap,
        tags: int,
        width: int = 16,
        depth: int = 3,
        hidden: int = 32,
        coarsen: int = 4,
    ) -> None:
        super().__init__(cells, tags, width, depth, features=width, clues=_TOKEN_CLUES)
        coarse = cells.coarsen(coarsen)
        self.tokens = CoarsePool(coarse)
        self.across: nn.Module = CellConv(coarse, width, _TOKEN_CLUES, hidden)

    def evidence(self, guess: Tensor, features: Tensor) -> list[Tensor]:
        # The greatest, since a track lights only one or two of a token's channels in a tick.
        tokens = self.tokens.pool(torch.cat([guess, features[:, 1:]], dim=1), "amax")
        return [self.tokens.unpool(self.across(tokens).to(guess.dtype))]


# The one list of the networks that a config can name. Each takes `(cells, tags)` and, by name,
# any of the [model] table's keys.
KINDS: dict[str, type[nn.Module]] = {
    "unet": PlaneUNet,
    "stacked-unet": StackedUNet,
    "cross-plane": CrossPlaneNet,
    "cellwise": CellwiseNet,
    "cell-conv": CellConvNet,
}


def build_network(
    cells: CellMap, tags: int, config: ModelConfig, own: Callable[..., nn.Module] | None = None
) -> nn.Module:
    """The network that a config names, for `tags` input tags, or else one of the class `own`.

    This imports a user's class that the config names, so the config must be the user's own.
    """
    if own is None and not is_own(config.kind):
        if config.kind not in KINDS:
            raise InputError(
                f"model.kind: no network is called {config.kind!r}: "
                f"{suggestion(config.kind, KINDS)} (a class of your own is FILE.py:CLASS)"
            )
        wanted = signature(KINDS[config.kind]).parameters
        return KINDS[config.kind](cells, tags, **config.model_dump(include=set(wanted)))
    own = own or import_class(config.kind)
    name = getattr(own, "__name__", config.kind)
    with running(f"{name}(cells, tags, **args)"):
        network = own(cells, tags, **deepcopy(config.args))
    if not isinstance(network, nn.Module) or not list(network.parameters()):
        raise InputError(f"{name}: a network must be a torch.nn.Module with parameters")
    return network


def reach_of(network: nn.Module) -> int | None:
    """How many columns to either side of a pixel can change its logit, if that is known."""
    # Not a subclass: its own layers may reach further.
    if type(network) in KINDS.values():
        return sum(m.reach for m in network.modules() if isinstance(m, GroupUNets))
    reach = getattr(network, "reach", None)
    return reach if isinstance(reach, int) else None
