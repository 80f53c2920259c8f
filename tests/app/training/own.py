"""A user's networks and losses, sound and faulty."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import wirelap as wl

if marker := os.getenv("OWN_MARKS_IMPORT"):
    Path(marker).touch()


class Net(nn.Module):
    """With a stored buffer that follows from the map, and a layer that it never uses."""

    def __init__(self, cells, tags, hidden=2, noisy=False):
        super().__init__()
        self.first, self.unused = nn.Conv2d(tags, hidden, (1, 3), padding=(0, 1)), nn.Linear(1, 1)
        self.noise = nn.Sequential(*[nn.BatchNorm2d(hidden), nn.Dropout(0.3)] * noisy)
        self.last, self.projector = nn.Conv2d(2 * hidden, 1, 1), wl.Projector(cells)
        self.register_buffer("planes", torch.tensor(cells.planes / 3).float()[:, None])

    def forward(self, frame):
        hidden = self.noise(self.first(frame) + self.planes).sigmoid()
        return self.last(torch.cat([hidden, self.projector.coincidence(hidden)[0]], 1))


class Dice(nn.Module):
    calls = 0

    def forward(self, logits, signal, live):
        self.calls += torch.is_grad_enabled()
        if str(self.calls) == os.getenv("OWN_WAITS_AT_STEP"):
            print("waiting", flush=True)
            sys.stdin.read()
        found, true = (logits.sigmoid() * live).flatten(1), (signal & live).flatten(1)
        return 1 - 2 * (found * true).sum(1) / (found.sum(1) + true.sum(1) + 1)


class Flat(Net):
    def forward(self, frame):
        return super().forward(frame)[:, 0]


class Failing(Net):
    def forward(self, frame):
        return frame.no_such_method()


class Mean(Dice):
    def forward(self, logits, signal, live):
        return super().forward(logits, signal, live).mean()


class Detached(Dice):
    def forward(self, logits, signal, live):
        return super().forward(logits.detach(), signal, live)


class Learning(Dice):
    def __init__(self):
        super().__init__()
        self.balance = nn.Parameter(torch.ones(()))


class InPlace(Net):
    def forward(self, frame):
        return super().forward(frame).exp().add_(1)
