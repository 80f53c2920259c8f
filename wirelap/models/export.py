"""Networks as files that need only torch, in the form that Wire-Cell calls."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry import CellMap
from wirelap.models.networks import PlaneUNet, StackedUNet
from wirelap.models.unet import GroupUNets, UNet
from wirelap.projection import portable

SUFFIXES = (".ts", ".pt", ".pt2")


class Deployed(nn.Module):
    """Maps `(1, tags, channels, ticks)` to contiguous probabilities `(1, 1, channels, ticks)`.

    The rows are in Wire-Cell's order with `sort_chanids`: by plane, then by channel ID.
    """

    to_map: Tensor
    from_map: Tensor

    def __init__(self, network: nn.Module, cells: CellMap, plane: int | None = None) -> None:
        super().__init__()
        if plane is not None and not isinstance(network, PlaneUNet | StackedUNet):
            raise InputError(
                "this network looks across planes, so it cannot be exported for one plane; "
                "leave out --plane to export it for the whole anode"
            )
        self.network = portable(network).cpu().float()
        rows = np.full(len(cells.planes), True) if plane is None else cells.planes == plane
        if plane is not None:
            for unets in [m for m in self.network.modules() if isinstance(m, GroupUNets)]:
                unets.keep_plane(plane)
        order = np.lexsort((cells.channel_ids[rows], cells.planes[rows]))
        self.register_buffer("from_map", torch.from_numpy(order))
        self.register_buffer("to_map", torch.from_numpy(np.argsort(order)))
        # Wire-Cell never calls eval(), and not every caller turns gradients off.
        self.eval().requires_grad_(False)

    def forward(self, frame: Tensor) -> Tensor:
        logits: Tensor = self.network(frame.index_select(2, self.to_map))
        return logits.index_select(2, self.from_map).sigmoid().contiguous()


def shortest_pt2(network: nn.Module) -> int:
    """The fewest ticks for a `.pt2` file: `torch.export` wants two at every level of a U-Net."""
    return 1 + max((1 << len(m.down) for m in network.modules() if isinstance(m, UNet)), default=1)


def export(
    network: nn.Module,
    cells: CellMap,
    tags: int,
    path: str | os.PathLike[str],
    plane: int | None = None,
) -> None:
    """Write TorchScript (`.ts`, `.pt`) or a `torch.export` program (`.pt2`), for any tick count."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: the name must end in .ts or .pt (TorchScript), or in .pt2")
    module = Deployed(network, cells, plane)
    example = torch.zeros(1, tags, len(module.to_map), 2 * shortest_pt2(network) + 1)
    content = io.BytesIO()  # torch's own file writer aborts the process on a full disk
    with torch.no_grad(), warnings.catch_warnings():
        # TorchScript is deprecated in Python, but it is what Wire-Cell loads.
        warnings.filterwarnings("ignore", "`torch.jit")
        if suffix == ".pt2":
            # A .pt2 file stores a weight in full only if it is contiguous.
            module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            ticks = {3: torch.export.Dim.DYNAMIC}
            program = torch.export.export(module, (example,), dynamic_shapes=(ticks,))
            torch.export.save(program, content)
        else:
            torch.jit.save(torch.jit.trace(module, example, check_trace=False), content)
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())
