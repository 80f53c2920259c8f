"""`wl.CellConv` and its backward beside plain torch: `python -m benchmarks.learning.cellconv`.

The peer has the same linear layers, and goes channel by channel, so that its sums stay in the
cache. It keeps only each winner for backward. Past `COLUMNS` (ticks x hidden units) it would take
minutes, so it is timed on fewer ticks, and scaled; it gains nothing from more at a time.
"""

import argparse
from functools import partial

import numpy as np
import torch

import wirelap as wl
from benchmarks.parts.measure import best, hardware, once, peak

FEATURES, COLUMNS = 16, 400
CASES = [(8, 1), (8, 36), (8, 600), (48, 6), (64, 1), (64, 60), (64, 600), (128, 1), (128, 600)]


def partners(cells, device):
    """For each channel, the other two rows of each of its cells."""
    index = cells.cells_chans.astype(np.int64)
    rows, others = index.ravel(), np.concatenate([np.delete(index, k, 0) for k in range(3)], 1)
    by_row = torch.from_numpy(others[:, rows.argsort(kind="stable")]).to(device)
    return by_row.split(np.bincount(rows, minlength=len(cells.planes)).tolist(), 1)


def plain(layer, cells):
    """The layer as a function in plain torch, for a map whose rows are sorted by plane."""
    device = layer.out.weight.device
    lists, sizes = partners(cells, device), np.bincount(cells.planes).tolist()
    empty = torch.tensor([not pair.numel() for pair in lists], device=device)
    lists = [pair if pair.numel() else pair.new_zeros(2, 1) for pair in lists]

    def winner(x, pair):
        return pair[:, x.index_select(0, pair[0]).add_(x.index_select(0, pair[1])).max(0).indices]

    def run(frame):
        planes = frame.permute(2, 0, 3, 1).contiguous().split(sizes)
        own, partner = (
            torch.cat([linear(plane) for linear, plane in zip(linears, planes, strict=True)])
            for linears in (layer.own, layer.partner)
        )
        x = partner.flatten(1)
        with torch.no_grad():
            winners = torch.stack([winner(x, pair) for pair in lists], 1)
        greatest = x.gather(0, winners[0]) + x.gather(0, winners[1])
        greatest[empty] = -torch.inf
        return layer.out((own + greatest.view_as(own)).relu()).permute(1, 3, 0, 2)

    return run


def step(function, frame):
    out = function(frame)
    out.backward(frame.detach())  # any gradient of that shape will do
    return out.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", type=int, nargs=2, action="append", metavar=("HIDDEN", "TICKS"))
    cells = wl.build("protodune-hd")
    print(f"{hardware('cpu')}\n\n| Hidden | Ticks | wirelap | Plain torch | Ratio | Peak MB |")
    for hidden, ticks in parser.parse_args().case or CASES:
        torch.manual_seed(0)
        layer = wl.CellConv(cells, FEATURES, FEATURES, hidden)
        frame = torch.randn(1, FEATURES, len(cells.planes), ticks, requires_grad=True)
        few = frame[..., : max(1, COLUMNS // hidden)].detach().requires_grad_()
        ours, peer = partial(step, layer), partial(step, plain(layer, cells))
        slow, expected = once(partial(peer, few), "cpu")
        slow = min(slow, once(partial(peer, few), "cpu")[0]) * ticks / few.shape[-1]
        torch.testing.assert_close(ours(few), expected, rtol=1e-4, atol=1e-4)
        fast, _, memory = peak(partial(ours, frame), "cpu")
        fast = fast if fast > 2 else best(partial(ours, frame), "cpu", least=2)
        figures = f"{fast * 1e3:,.1f} ms | {slow:.3g} s | {slow / fast:.0f}x | {memory / 1e6:.0f}"
        print(f"| {hidden} | {ticks} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
