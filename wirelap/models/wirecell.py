"""What Wire-Cell needs beside an exported file: its rows' order, and the components' settings.

Two parts of Wire-Cell can run a file. SPNG, its signal processing in torch, takes a whole anode.
The older DNN-ROI finder takes one plane, and took a whole anode in releases 0.35 and 0.36 only.
`docs/wirecell.md` says which settings have been run, and which are only read from the source.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from wirelap.configs.training import DataConfig
from wirelap.errors import InputError
from wirelap.geometry import CellMap
from wirelap.geometry.rows import named_order
from wirelap.geometry.wires import Ints

Host = Literal["spng", "dnnroi"]
Component = dict[str, Any]
READOUT = 6000  # ticks; Wire-Cell's default


def choose_host(host: Host | None, plane: int | None) -> Host:
    """`host`, or by default the one in which current Wire-Cell runs a whole anode or a plane."""
    if host not in (None, "spng", "dnnroi"):
        raise InputError(f"host must be 'spng' or 'dnnroi', not {host!r}")
    return host or ("spng" if plane is None else "dnnroi")


def spng_order(cells: CellMap) -> Ints | None:
    """The channel IDs as SPNG passes them, or None where that is unknown.

    Its `view_groups` set the order for each detector, and only ProtoDUNE-HD's are settled.
    """
    with suppress(InputError):
        return named_order("spng", cells.channel_ids, cells.planes)
    return None


def row_order(cells: CellMap, plane: int | None = None, host: Host | None = None) -> Ints:
    """The channel ID of each row that Wire-Cell passes: SPNG's order, or by plane and then ID."""
    ids = spng_order(cells) if choose_host(host, plane) == "spng" else None
    if ids is None:
        ids = cells.channel_ids[np.lexsort((cells.channel_ids, cells.planes))]
    return ids if plane is None else ids[np.isin(ids, cells.channel_ids[cells.planes == plane])]


def settings(
    data: DataConfig,
    anode: int,
    model: str | os.PathLike[str],
    plane: int | None = None,
    host: Host | None = None,
) -> list[Component]:
    """The components that prepare the input as training did, and run a TorchScript file on it.

    The first holds the file. The others are nodes of the graph, in the order of the data.
    """
    name = f"wirelap{anode}{'' if plane is None else 'uvw'[plane]}"
    path = str(Path(model).resolve())
    if choose_host(host, plane) == "spng":
        return _spng(data, name, path)
    return _dnnroi(data, name, path, anode, plane)


def sigproc_settings(data: DataConfig) -> dict[str, bool]:
    """What `OmnibusSigProc` must be given. Without these the output is empty, with no error."""
    needed = {"sparse": False, "use_roi_debug_mode": True}
    if any(tag.startswith(("mp2_roi", "mp3_roi")) for tag in data.inputs):
        needed["use_multi_plane_protection"] = True
    return needed


def _component(kind: str, name: str, **data: object) -> Component:
    return {"type": kind, "name": name, "data": data}


def _spng(data: DataConfig, name: str, path: str) -> list[Component]:
    """From a (channels, ticks) tensor for each tag, to (1, 1, channels, ticks) probabilities."""
    stack = {"operation": "stack", "dim": -3, "multiplicity": len(data.inputs)}
    scale = {"operation": "scale", "scalar": 1 / data.scale}
    # "interpolation" averages on the way down, and repeats on the way up. The default would sum.
    return [
        _component("SPNGTensorForwardTS", name, ts_filename=path, device="cpu"),
        _component("SPNGReduce", f"{name}_stack", **stack),
        _component("SPNGRebinner", f"{name}_rebin", factor=data.rebin, norm="interpolation"),
        _component("SPNGTransform", f"{name}_scale", operations=[scale]),
        # With the default, nbatch = 0, the file would get no batch axis.
        _component(
            "SPNGTensorForward", name, forward=f"SPNGTensorForwardTS:{name}", nbatch=1, device="cpu"
        ),
        _component("SPNGRebinner", f"{name}_unbin", factor=-data.rebin, norm="interpolation"),
    ]


def _dnnroi(
    data: DataConfig, name: str, path: str, anode: int, plane: int | None
) -> list[Component]:
    outputs: dict[str, object]
    if plane is None:
        outputs = {"planes": [0, 1, 2], "outtags": [f"dnnsp{anode}{p}" for p in "uvw"]}
    else:
        outputs = {"plane": plane, "outtag": f"dnnsp{anode}{'uvw'[plane]}"}
    ticks = max(READOUT, data.ticks[1] if data.ticks else 0)
    finder = _component(
        "DNNROIFindingMultiPlane" if plane is None else "DNNROIFinding",
        name,
        anode=f"AnodePlane:apa{anode}",
        forward=f"TorchService:{name}",
        intags=[tag if tag[-1:].isdigit() else f"{tag}{anode}" for tag in data.inputs],
        decon_charge_tag=f"decon_charge{anode}",
        **outputs,
        sort_chanids=True,
        nchunks=1,
        input_scale=1 / data.scale,
        input_offset=0.0,
        # The finder numbers its output from 0, so any other start would shift it.
        tick0=0,
        # Its rebinning writes past its array unless the bins come out even.
        nticks=-(-ticks // data.rebin) * data.rebin,
        tick_per_slice=data.rebin,
        mask_thresh=0.5,
    )
    return [_component("TorchService", name, model=path, device="cpu"), finder]
