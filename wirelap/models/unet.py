"""A U-Net for one image, and three of them laid over the planes of a frame."""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wirelap.errors import InputError
from wirelap.geometry import CellMap


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_normal_(layer.weight, a=0.1)
    return nn.Sequential(layer, nn.LeakyReLU(0.1, inplace=True))


class UNet(nn.Module):
    """Maps `(B, inputs, H, T)` to `(B, outputs, H, T)`, for any H and T from 1 up.

    The image is halved `depth` times, and the `width` features double each time. No layer takes
    statistics over the batch or the image, so a pixel depends only on its neighbourhood: a network
    trained on crops sees nothing new in a whole frame, or in an empty one.
    """

    def __init__(self, inputs: int, outputs: int, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        levels = list(pairwise(width << level for level in range(depth + 1)))
        self.stem = nn.Sequential(_convolution(inputs, width), _convolution(width, width))
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(fine, coarse, stride=2), _convolution(coarse, coarse))
            for fine, coarse in levels
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in levels[::-1])
        self.up = nn.ModuleList(_convolution(fine, fine) for fine, _ in levels[::-1])
        self.head = nn.Conv2d(width, outputs, 1)
        # With the features last, oneDNN and cuDNN convolve without reordering each tensor.
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for narrow, up, skip in zip(self.narrow, self.up, skips[::-1], strict=True):
            x = up(skip + functional.interpolate(narrow(x), size=skip.shape[-2:]))
        result: Tensor = self.head(x)
        return result


class GroupUNets(nn.Module):
    """One U-Net a plane, run on each of its groups: `(B, inputs, C, T)` to `(B, outputs, C, T)`.

    The rows may be in any order. The parameters do not depend on the map.
    """

    order: Tensor
    inverse: Tensor

    def __init__(self, cells: CellMap, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.nets = nn.ModuleDict({name: UNet(inputs, outputs, width, depth) for name in "UVW"})
        self._lay_out([("UVW"[cells.planes[rows[0]]], rows.tolist()) for rows in cells.groups])

    def _lay_out(self, groups: list[tuple[str, list[int]]]) -> None:
        self.groups = groups
        order = np.concatenate([rows for _, rows in groups])
        inverse = np.argsort(order)
        # Ranks, not rows, so that one plane's groups address a frame of that plane alone.
        self.register_buffer("order", torch.from_numpy(np.argsort(inverse)), persistent=False)
        self.register_buffer("inverse", torch.from_numpy(inverse), persistent=False)

    @property
    def reach(self) -> int:
        """How many ticks to either side of a pixel can change the result there."""
        depth = len(cast(UNet, next(iter(self.nets.values()))).down)
        # The stem reaches 2. Each level adds 3 of its pixels going down, and 2 coming up.
        return 2 + 5 * ((1 << depth) - 1)

    def keep_plane(self, plane: int) -> None:
        """From now on take only the rows of one plane (0, 1, 2), in the map's order."""
        name = "UVW"[plane]
        self.nets = nn.ModuleDict({name: self.nets[name]})
        self._lay_out([group for group in self.groups if group[0] == name])

    def forward(self, frame: Tensor) -> Tensor:
        sizes = [len(rows) for _, rows in self.groups]
        expected = (self.inputs, sum(sizes))
        # Under torch.jit.trace the sizes are tensors, and a test of them would warn.
        if isinstance(frame.shape[0], int) and (frame.ndim != 4 or frame.shape[1:3] != expected):
            raise InputError(
                f"the network takes (batch, {expected[0]} tags, {expected[1]} channels, ticks), "
                f"not {tuple(frame.shape)}"
            )
        images = frame.index_select(2, self.order).split(sizes, dim=2)
        results = [
            self.nets[name](image) for (name, _), image in zip(self.groups, images, strict=True)
        ]
        return torch.cat(results, dim=2).index_select(2, self.inverse)
