"""The `cell-conv` network with attention in place of its `CellConv`, for `compare_networks`.

Every token of a tick attends to every other, in all three planes. It is not told which channels
cross: each token has a learnt position, from which it can find that out.
"""

import torch
from torch import nn

from wirelap.models.networks import CellConvNet


class TickAttention(nn.Module):
    """One transformer block over the tokens of each tick: `(B, F, tokens, T)` in and out."""

    def __init__(self, tokens, in_features, out_features, hidden, heads=2):
        super().__init__()
        self.embed = nn.Linear(in_features, hidden)
        self.positions = nn.Parameter(torch.randn(tokens, hidden))
        self.block = nn.TransformerEncoderLayer(
            hidden, heads, hidden, dropout=0.0, batch_first=True, norm_first=True
        )
        self.out = nn.Linear(hidden, out_features)

    def forward(self, frame):
        tokens = self.embed(frame.permute(0, 3, 2, 1)) + self.positions
        mixed = self.block(tokens.flatten(0, 1)).view_as(tokens)
        return self.out(mixed).permute(0, 3, 2, 1)


class AttentionNet(CellConvNet):
    def __init__(self, cells, tags, width, depth, hidden, coarsen):
        super().__init__(cells, tags, width, depth, hidden, coarsen)
        tokens = len(cells.coarsen(coarsen).planes)
        self.across = TickAttention(tokens, width, self.across.out.out_features, hidden)
