"""A sparse network on active cells, which tells the cells that tracks crossed from ghosts.

A ghost is lit because its three channels saw charge from other places at the same tick. All the
work is on the lit (cell, tick) pairs, so its cost follows the activity, not the detector's size.

python examples/sparse_network.py [STEPS]
"""

import sys

import torch
from torch import Tensor, nn

import wirelap as wl

TICKS, TRACKS = 32, 5


class SparseNetwork(nn.Module):
    """Each pair reads its channels, then hears from the pairs that share a channel and a tick."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width))
        self.decide = nn.Sequential(nn.Linear(4 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, active: wl.ActiveCells, frame: Tensor) -> Tensor:
        """From a frame (channels, ticks) to one logit for each pair."""
        u, v, w = active.gather(frame.log1p())  # (pairs,) each
        own = self.read(torch.stack([u, v, w, (u - v).abs(), (v - w).abs(), (w - u).abs()], -1)).T
        best = active.scatter(own, "amax")  # (width, channels, ticks)
        rivals = [plane - own for plane in active.gather(best)]  # (width, pairs) each
        return self.decide(torch.cat([own, *rivals]).T)[:, 0]


def event(projector: wl.Projector, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Straight tracks between random cells: the frame, and the true cell of each track and tick."""
    ends = centers[torch.randint(len(centers), (2, TRACKS))]
    points = torch.lerp(ends[0], ends[1], torch.linspace(0, 1, TICKS)[:, None, None])
    crossed = torch.cdist(points, centers[None]).argmin(-1).T  # (tracks, ticks)
    charge = torch.zeros(len(centers), TICKS).scatter_add_(
        0, crossed, torch.empty(TRACKS, TICKS).log_normal_(3, 1)
    )
    frame = projector.scatter(charge)
    return frame * (1 + 0.1 * torch.randn_like(frame)), crossed


def main(steps: int = 300) -> tuple[float, float, float]:
    """Train; return the purity before and after, and the efficiency, on other events."""
    torch.manual_seed(0)
    cells = wl.build("toy")
    projector, centers = wl.Projector(cells), torch.tensor(cells.centers, dtype=torch.float32)
    network = SparseNetwork()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)

    def predict() -> tuple[Tensor, Tensor]:
        frame, crossed = event(projector, centers)
        active = projector.active(frame > 0)
        return network(active, frame), (crossed[:, active.tick] == active.cell).any(0)

    for step in range(steps):
        logits, real = predict()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, real.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: {len(real)} pairs, loss {loss.item():.3f}")

    with torch.no_grad():
        logits, real = map(torch.cat, zip(*(predict() for _ in range(20)), strict=True))
    kept = logits > 0
    before, purity, efficiency = (x.float().mean().item() for x in (real, real[kept], kept[real]))
    print(f"Real pairs are {before:.0%} of those lit, and {purity:.0%} of those that are kept.")
    print(f"The network keeps {efficiency:.0%} of the real pairs.")
    return before, purity, efficiency


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
