"""Bool frames with 64 columns to a word."""

import numpy as np
import torch
from torch import Tensor

from wirelap.projection.backends.cpu.memory import Array


def packed(hits: Tensor) -> Array:
    """(before, rows, after) bool to (rows, words) int64."""
    columns = hits.transpose(0, 1).flatten(1).contiguous().numpy()
    octets = np.packbits(columns, axis=1, bitorder="little")
    return np.pad(octets, ((0, 0), (0, -octets.shape[1] % 8))).view(np.int64)


def unpacked(words: Array, like: Tensor) -> Tensor:
    before, rows, after = like.shape
    columns = np.unpackbits(words.view(np.uint8), axis=1, count=before * after, bitorder="little")
    return (
        torch.from_numpy(columns.view(bool).reshape(rows, before, after))
        .transpose(0, 1)
        .contiguous()
    )
