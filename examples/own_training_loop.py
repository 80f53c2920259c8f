"""The projection in a network and a training loop of your own: plain torch, with no Lightning.

python examples/own_training_loop.py [STEPS]
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import wirelap as wl
from wirelap.configs.training import DataConfig
from wirelap.data.datasets import SimulatedEvents
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.models.loss import SignalLoss
from wirelap.models.metrics import Scores
from wirelap.models.unet import GroupUNets


class MyNetwork(nn.Module):
    """Guess in each plane, ask what the other two planes saw there, and decide."""

    def __init__(self, cells: wl.CellMap, tags: int) -> None:
        super().__init__()
        self.guess = GroupUNets(cells, tags, 1, width=8, depth=1)
        self.projector = wl.Projector(cells)
        self.decide = nn.Conv2d(2, 1, (1, 5), padding=(0, 2))

    def forward(self, frame: Tensor) -> Tensor:
        logits = self.guess(frame)  # (batch, 1, channels, ticks)
        mp2, mp3 = self.projector.coincidence(logits.sigmoid())
        return logits + self.decide(torch.cat([mp2, mp3], dim=1))


def main(steps: int = 200) -> float:
    """Train, and return the ROI efficiency of the induction planes on other events."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cells, data = wl.build("toy"), DataConfig()
    simulator = Simulator(cells, SimulationConfig(ticks=256))
    network = MyNetwork(cells, len(data.inputs)).to(device)
    optimizer, criterion = torch.optim.Adam(network.parameters(), 1e-2), SignalLoss(pos_weight=2.0)

    for step, batch in enumerate(DataLoader(SimulatedEvents(simulator, data, range(steps)))):
        logits = network(batch.frame.to(device))
        loss = criterion(logits, batch.signal.to(device), batch.live.to(device)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    scores = Scores(cells)
    with torch.no_grad():
        for batch in DataLoader(SimulatedEvents(simulator, data, range(steps, steps + 10))):
            probability = network(batch.frame.to(device)).sigmoid()
            scores.add(probability[0, 0], batch.signal[0, 0], batch.live[0, 0])
    efficiency = scores.efficiency_at(0.8, planes=[0, 1])
    print(f"U and V: ROI efficiency {efficiency:.1%} at a purity of 80%")
    return efficiency


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
