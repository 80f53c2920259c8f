"""Packs a bool frame into words of 32 columns, so that one `&` or `|` serves 32 ticks."""

import torch
import triton
from torch import Tensor

from wirelap.projection.backends.cuda.launch import Block


@triton.jit
def either(a: Block, b: Block) -> Block:
    return a | b


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(32, dtype=torch.int32, device=like.device)


def packed(hits: Tensor) -> Tensor:
    """(before, rows, after) bool to (1, rows, words) int32."""
    columns = hits.transpose(0, 1).flatten(1)
    padded = torch.nn.functional.pad(columns, (0, -columns.shape[1] % 32))
    return torch.sum(padded.unflatten(1, (-1, 32)) << _shifts(hits), 2, dtype=torch.int32)[None]


def unpacked(words: Tensor, like: Tensor) -> Tensor:
    before, _, after = like.shape
    columns = ((words[0, :, :, None] >> _shifts(words)) & 1).bool().flatten(1)
    return columns[:, : before * after].reshape(-1, before, after).transpose(0, 1).contiguous()
