"""A network and a loss for `wirelap train`. The configs beside this file name them."""

import torch
from torch import Tensor, nn

import wirelap as wl
from wirelap.models.unet import GroupUNets


class Net(nn.Module):
    """Guess in each plane, ask what the other two planes saw there, and decide."""

    def __init__(self, cells: wl.CellMap, tags: int, hidden: int = 8) -> None:
        super().__init__()
        self.guess = GroupUNets(cells, tags, 1, width=hidden, depth=1)
        self.projector = wl.Projector(cells)
        self.decide = nn.Conv2d(2, 1, (1, 5), padding=(0, 2))
        # Optional: how many ticks to either side a pixel sees. Long frames then go in windows.
        self.reach = self.guess.reach + 2

    def forward(self, frame: Tensor) -> Tensor:
        """From `(batch, tags, channels, ticks)` to logits `(batch, 1, channels, ticks)`."""
        logits = self.guess(frame.asinh()) - 2
        mp2, mp3 = self.projector.coincidence(logits.sigmoid())
        return logits + self.decide(torch.cat([mp2, mp3], dim=1))


class Dice(nn.Module):
    """One less the overlap of the found and the true signal, on live channels."""

    def forward(self, logits: Tensor, signal: Tensor, live: Tensor) -> Tensor:
        """One loss for each sample, `(batch,)`."""
        found, true = (logits.sigmoid() * live).flatten(1), (signal & live).flatten(1)
        return 1 - 2 * (found * true).sum(1) / (found.sum(1) + true.sum(1) + 1)
