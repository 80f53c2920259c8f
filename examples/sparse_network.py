"""A graph network that takes charge away from the ghosts that are left in an image.

Its nodes are the `Imager`'s pairs, its edges their `neighbors`, and its labels the simulator's
truth. It learns from local charges alone, so it serves any map with about the same pitches.

python examples/sparse_network.py [DETECTOR]
"""

import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn

import wirelap as wl
from wirelap.data.simulator import SimulationConfig, Simulator


class Graph(NamedTuple):
    features: Tensor  # (pairs, 8)
    adjacency: Tensor  # sparse (pairs, pairs)


def graph_of(image: wl.Image) -> Graph:
    """Each pair's charge, that of its pixels in the image and in the frame, and its degree."""
    active, edges, pairs = image.active, image.active.neighbors(), len(image)
    imaged = active.scatter(image.electrons)
    charges = [image.electrons, *active.gather(imaged), *active.gather(imaged + image.residual)]
    features = [(charge.clamp_min(0) / 1000).log1p() for charge in charges]
    features.append(edges[0].bincount(minlength=pairs) / 20)
    adjacency = torch.sparse_coo_tensor(
        edges, torch.ones(edges.shape[1]), (pairs, pairs), is_coalesced=True, check_invariants=False
    )
    return Graph(torch.stack(features, 1), adjacency)


class GhostNetwork(nn.Module):
    """In each layer a pair hears the sum of its neighbours. Gives a logit: is the pair real?"""

    def __init__(self, width: int = 16, depth: int = 4) -> None:
        super().__init__()
        self.read, self.decide = nn.Linear(8, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(depth))

    def forward(self, graph: Graph) -> Tensor:
        state = self.read(graph.features).relu()
        for layer in self.layers:
            state = state + layer(torch.cat([state, graph.adjacency @ state / 20], 1)).tanh()
        return self.decide(state)[:, 0]


def cleaned(network: GhostNetwork, image: wl.Image) -> Tensor:
    """The electrons, with each W pixel's charge shared anew among its pairs."""
    with torch.no_grad():
        kept = image.electrons * network(graph_of(image)).sigmoid()
    before, after = (
        image.active.gather(image.active.scatter(q))[2] for q in (image.electrons, kept)
    )
    return kept * (before / after).clamp_max(3)  # a pixel with nothing but ghosts loses its charge


def labelled(simulator: Simulator, imager: wl.Imager, ident: int) -> tuple[wl.Image, Graph, Tensor]:
    """An event's image and graph, and which pairs have true charge on them or next to them."""
    image, truth = imager(simulator.event(ident, "gauss")), simulator.truth(ident, imager.rebin)
    graph, index = graph_of(image), image.active.find(truth.cell, truth.tick)
    true = torch.zeros(len(image), 1)
    true[index[index >= 0], 0] = torch.from_numpy(truth.electrons)[index >= 0]
    return image, graph, (true + graph.adjacency @ true)[:, 0] > 500


def main(
    detector: str = "protodune-hd",
    events: int = 16,
    steps: int = 300,
    ticks: int = 400,
    tracks: int = 20,
) -> tuple[GhostNetwork, float, float]:
    """Train; return the network, and the ghosts' share of other events' charge before and after."""
    torch.manual_seed(0)
    cells = wl.build(detector)
    simulator = Simulator(cells, SimulationConfig(ticks=ticks, tracks=tracks))
    imager, network = wl.Imager(cells), GhostNetwork()
    samples = [labelled(simulator, imager, ident) for ident in range(events + 3)]
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        image, graph, real = samples[step % events]
        weights = image.electrons / image.electrons.mean()
        loss = nn.functional.binary_cross_entropy_with_logits(network(graph), real.float(), weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: {len(real):,} pairs, loss {loss.item():.3f}")

    images, _, labels = zip(*samples[events:], strict=True)
    ghosts = ~torch.cat(labels)
    solved = torch.cat([image.electrons for image in images])
    kept = torch.cat([cleaned(network, image) for image in images])
    before, after = (float(charge[ghosts].sum() / charge.sum()) for charge in (solved, kept))
    print(f"Ghosts hold {before:.1%} of the Imager's charge, and {after:.1%} after the network.")
    print(f"The network keeps {kept.sum() / solved.sum():.1%} of the charge.")
    return network, before, after


if __name__ == "__main__":
    main(*sys.argv[1:])
