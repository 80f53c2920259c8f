"""A network as a file that needs only torch, in the form that Wire-Cell calls.

`wirelap export` writes one from a run. `models.wirecell` has the settings that go with it.
"""

import io
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wirelap.errors import InputError
from wirelap.files import replacing
from wirelap.geometry import CellMap
from wirelap.geometry.rows import rows_of
from wirelap.models.networks import PlaneUNet, StackedUNet
from wirelap.models.own_classes import running
from wirelap.models.unet import GroupUNets, UNet
from wirelap.models.wirecell import row_order
from wirelap.projection import portable
from wirelap.projection.torch_private import inline_calls, tracer

SUFFIXES = (".ts", ".pt", ".pt2")


class Deployed(nn.Module):
    """Maps `(1, tags, channels, ticks)` to contiguous probabilities `(1, 1, channels, ticks)`.

    `rows` has the channel ID of each row, in and out. With `plane`, they are that plane's alone.
    """

    to_map: Tensor
    from_map: Tensor

    def __init__(
        self, network: nn.Module, cells: CellMap, plane: int | None, rows: ArrayLike
    ) -> None:
        super().__init__()
        if plane is not None and not isinstance(network, PlaneUNet | StackedUNet):
            raise InputError(
                "this network takes all planes at once, so it cannot be exported for one plane; "
                "leave out --plane to export it for the whole anode"
            )
        ids = cells.channel_ids if plane is None else cells.channel_ids[cells.planes == plane]
        given = np.asarray(rows)
        if given.ndim != 1 or not np.array_equal(np.sort(given), np.sort(ids)):
            raise InputError(
                f"rows must list each of the {len(ids):,} channel IDs from {ids.min()} to "
                f"{ids.max()} that the network takes, once"
            )
        with running(f"copying {type(network).__name__} to export it"):
            self.network = portable(network).cpu().float()
        if plane is not None:
            for unets in [m for m in self.network.modules() if isinstance(m, GroupUNets)]:
                unets.keep_plane(plane)
        self.register_buffer("from_map", torch.from_numpy(rows_of(ids, given)))
        self.register_buffer("to_map", torch.from_numpy(rows_of(given, ids)))
        # Wire-Cell never calls eval(), and not every caller turns gradients off.
        self.eval().requires_grad_(False)

    def forward(self, frame: Tensor) -> Tensor:
        logits: Tensor = self.network(frame.index_select(2, self.to_map))
        return logits.index_select(2, self.from_map).float().sigmoid().contiguous()


def shortest_pt2(network: nn.Module) -> int:
    """The fewest ticks for a `.pt2` file: `torch.export` wants two at every level of a U-Net."""
    return 1 + max((1 << len(m.down) for m in network.modules() if isinstance(m, UNet)), default=1)


def export(
    network: nn.Module,
    cells: CellMap,
    tags: int,
    path: str | os.PathLike[str],
    plane: int | None = None,
    rows: ArrayLike | None = None,
) -> None:
    """Write TorchScript (`.ts`, `.pt`) or a `torch.export` program (`.pt2`), for any tick count.

    Args:
        network: maps `(B, tags, C, T)`, on the rows of `cells`, to logits `(B, 1, C, T)`.
        plane: 0, 1 or 2, to export a baseline network for that plane alone.
        rows: the channel ID of each row that the file takes. By default, `wirecell.row_order`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: the name must end in .ts or .pt (TorchScript), or in .pt2")
    if suffix == ".pt2":
        save = _save_program
    elif trace := tracer():
        save = partial(_save_script, trace)
    else:
        raise InputError(
            f"{path}: torch {torch.__version__} cannot write TorchScript; export the run where "
            "torch 2.16 is installed, or write a .pt2 file"
        )
    module = Deployed(network, cells, plane, row_order(cells, plane) if rows is None else rows)
    # A network that is not ours may need a count that it can halve several times.
    ticks = 2 * shortest + 1 if (shortest := shortest_pt2(network)) > 2 else 64
    shape, generator = (1, tags, len(module.to_map)), torch.Generator().manual_seed(0)
    example, other = (torch.rand(*shape, n, generator=generator) for n in (ticks, 3 * ticks // 2))
    content = io.BytesIO()  # torch's own file writer aborts the process on a full disk
    refusal = f"{path}: this {type(network).__name__} cannot be saved for any number of ticks"
    with torch.no_grad(), warnings.catch_warnings():
        # TorchScript is deprecated in Python, but it is what Wire-Cell loads.
        warnings.filterwarnings("ignore", "`torch.jit")
        try:
            saved = save(module, example, content)
            # A trace silently keeps whatever Python decided from the example.
            alike = torch.allclose(saved(other), module(other), atol=1e-3, equal_nan=True)
        except Exception as error:  # A user's code may raise anything on a traced size.
            raise InputError(f"{refusal}: {_cause(error)}") from error
    if not alike:
        raise InputError(f"{refusal}: its Python code depends on its input's size or values")
    with replacing(path) as draft:
        draft.write_bytes(content.getvalue())


def _cause(error: Exception) -> str:
    """TorchScript's message is a traceback that ends in the cause. Others' start with it."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"{lines[-1 if 'TorchScript interpreter' in lines[0] else 0]:.300}"


def _save_script(trace: Any, module: Deployed, example: Tensor, file: io.BytesIO) -> Any:
    traced = trace(module, example, check_trace=False)
    inline_calls(graph := traced.graph)
    _check_portable(str(traced.inlined_graph))
    # A trace records the example's device wherever a tensor is made. Ask the input instead.
    device = graph.prependNode(graph.create("prim::device", [list(graph.inputs())[1]])).output()
    device.setType(graph.insertConstant(example.device).type())
    for constant in graph.findAllNodes("prim::Constant"):
        if constant.output().type() == device.type():
            constant.output().replaceAllUsesWith(device)
            constant.destroy()
    file.write(traced.save_to_buffer())
    return traced


def _save_program(module: Deployed, example: Tensor, file: io.BytesIO) -> Any:
    # A .pt2 file stores a weight in full only if it is contiguous. A convolution whose weight had
    # the features last, which is faster, gets its input in that order instead.
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and not layer.weight.is_contiguous():
            layer.register_forward_pre_hook(
                lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
            )
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.contiguous()
    ticks = {3: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (example,), dynamic_shapes=(ticks,))
    _check_portable(str(program.graph))
    _follow_input(program.graph)
    program.graph_module.recompile()
    torch.export.save(program, file)
    return program.module()


def _follow_input(graph: torch.fx.Graph) -> None:
    """Move each tensor that a program makes on the example's device to its input's."""
    frame = graph.find_nodes(op="placeholder")[-1]
    for node in [node for node in graph.nodes if node.kwargs.get("device") is not None]:
        if not isinstance(made := node.meta.get("val"), Tensor):  # a cast's check of its argument
            node.kwargs = {**node.kwargs, "device": None}
            continue
        users = list(node.users)
        with graph.inserting_before(node.next):
            like = graph.call_function(
                torch.ops.aten.new_empty.default, (frame, [0]), {"dtype": made.dtype}
            )
            moved = graph.call_function(torch.ops.aten.type_as.default, (node, like))
        like.meta["val"], moved.meta["val"] = made.new_empty(0), made
        for user in users:
            user.replace_input_with(node, moved)


def _check_portable(graph: str) -> None:
    if "wirelap::" in graph or "ops.wirelap." in graph:
        raise InputError("it calls `active`, or a Projector that is not one of its submodules")
