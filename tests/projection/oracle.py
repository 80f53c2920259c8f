"""The operations, stated in a few lines of plain torch each, on tensors (..., rows, ticks)."""

from math import inf

import torch


def random_index(size=23, cells=150, planes=3, seed=0):
    """No structure, and the last two rows are empty."""
    return torch.randint(size - 2, (planes, cells), generator=torch.Generator().manual_seed(seed))


def staircase_index(wires=7):
    """Like a detector's: runs of every length in both directions, and an empty last row."""
    cells = [
        (u, 2 * wires - 1 - v, 2 * wires + w)
        for u in range(wires)
        for v in range(wires)
        for w in range((u + v) // 3, (u + v) // 3 + 1 + (u * v) % 5)
    ]
    index = torch.tensor(cells).T
    return index, int(index.max()) + 2


def first_extreme(x, reduce, dim):
    """The extreme along `dim`, with its whole gradient at the first NaN or else the first tie."""
    best = getattr(x, reduce)(dim, keepdim=True)
    return x.gather(dim, ((x == best) | x.isnan()).byte().argmax(dim, keepdim=True)).squeeze(dim)


def gather(index, frame, combine=None, weights=None):
    entries = frame[..., index, :]
    if weights is not None:
        entries = entries * weights[..., None]
    if combine is None:
        return entries.unbind(-3)
    if combine in ("amax", "amin"):
        return first_extreme(entries, combine, -3)
    return getattr(entries, combine)(-3)


def scatter(index, size, values, reduce="sum", weights=None, mask=None, empty=0.0):
    values = [values] * len(index) if isinstance(values, torch.Tensor) else values
    planes = [k for k, plane in enumerate(values) if plane is not None]
    entries = torch.stack([values[k] for k in planes], -2)  # (..., cells, planes, ticks)
    keep = torch.ones_like(entries, dtype=torch.bool)
    if mask is not None:
        keep = keep & (mask[:, None] if mask.ndim == 1 else mask).unsqueeze(-2)
    entries = torch.where(keep, entries, 0)
    if weights is not None:
        entries = entries * weights.expand(index.shape)[planes].T[..., None]
    entries, keep = entries.flatten(-3, -2), keep.flatten(-3, -2)
    rows = []
    for row in range(size):
        mine = index[planes].T.flatten() == row
        x, kept = entries[..., mine, :], keep[..., mine, :]
        if reduce in ("sum", "mean") or not mine.any():
            value = x.sum(-2) / (kept.sum(-2).clamp_min(1) if reduce == "mean" else 1)
        else:
            value = first_extreme(
                x.masked_fill(~kept, -inf if reduce == "amax" else inf), reduce, -2
            )
        rows.append(torch.where(kept.any(-2), value, empty))
    return torch.stack(rows, -2)


def coincidence(index, frame, reduce="amax", exclusive=False):
    size = frame.shape[-2]
    u, v, w = gather(index, frame)
    products = [v * w, u * w, u * v]
    mp2 = factor = scatter(index, size, products, reduce)
    if reduce == "amax":
        factor = torch.where(frame < 0, scatter(index, size, products, "amin"), mp2)
    own = torch.where(torch.isin(torch.arange(size), index)[:, None], frame, 0)
    return mp2 * (1 - own) if exclusive else mp2, own * factor


def max_plus(index, frame):
    size = frame.shape[-2]
    u, v, w = gather(index, frame)
    mp2 = scatter(index, size, [v + w, u + w, u + v], "amax")
    return mp2, mp2 + torch.where(torch.isin(torch.arange(size), index)[:, None], frame, 0)


def softmax(rows, logits, mask=None):
    keep = logits != -inf if mask is None else (logits != -inf) & mask
    out = torch.zeros_like(logits)
    for row in rows.unique():
        mine = keep & (rows == row)[:, None]
        x = torch.where(mine, logits, -1e30)
        out = out + torch.where(mine, x.softmax(-2), 0)
    return out


def entropy(rows, size, logits, mask=None):
    p = softmax(rows, logits, mask)
    return scatter(rows[None], size, -p * torch.where(p > 0, p, 1).log())
