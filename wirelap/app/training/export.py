"""`wirelap export`: the file, and the Wire-Cell settings that go with it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from wirelap.app.progress import note
from wirelap.app.startup import importing_torch
from wirelap.app.training.options import Map, Run
from wirelap.files import check_output

if TYPE_CHECKING:
    from wirelap.configs.training import DataConfig

Plane = StrEnum("Plane", {name: name for name in "UVW"})  # type: ignore[misc]

_READOUT = 6000  # ticks; Wire-Cell's default


def wirecell_settings(
    data: "DataConfig", anode: int, model: Path, plane: int | None
) -> list[dict[str, Any]]:
    """The two components that run a TorchScript file on inputs prepared as in training."""
    first, end = data.ticks or (0, _READOUT)
    name = f"wirelap{anode}{'' if plane is None else 'uvw'[plane]}"
    if plane is None:
        outputs = {"planes": [0, 1, 2], "outtags": [f"dnnsp{anode}{p}" for p in "uvw"]}
    else:
        outputs = {"plane": plane, "outtag": f"dnnsp{anode}{'uvw'[plane]}"}
    finder = {
        "anode": f"AnodePlane:apa{anode}",
        "forward": f"TorchService:{name}",
        "intags": [tag if tag[-1:].isdigit() else f"{tag}{anode}" for tag in data.inputs],
        "decon_charge_tag": f"decon_charge{anode}",
        **outputs,
        "sort_chanids": True,
        "nchunks": 1,
        "input_scale": 1 / data.scale,
        "input_offset": 0.0,
        "tick0": first,
        # Wire-Cell's rebinning writes past its array unless the bins come out even.
        "nticks": -((first - end) // data.rebin) * data.rebin,
        "tick_per_slice": data.rebin,
        "mask_thresh": 0.5,
    }
    kind = "DNNROIFindingMultiPlane" if plane is None else "DNNROIFinding"
    service = {"model": str(model.resolve()), "device": "cpu"}
    return [
        {"type": "TorchService", "name": name, "data": service},
        {"type": kind, "name": name, "data": finder},
    ]


def export(
    run: Run,
    output: Annotated[
        Path, Option("--output", "-o", help="TorchScript (.ts or .pt), or torch.export (.pt2).")
    ],
    plane: Annotated[
        Plane | None, Option(case_sensitive=False, help="One plane of a baseline network.")
    ] = None,
    detector: Map = None,
) -> None:
    """Write a run's network as a file that needs only torch, and print Wire-Cell's settings."""
    export_run(run, detector, output, None if plane is None else "UVW".index(plane))


def export_run(run: Path, detector: str | None, output: Path, plane: int | None) -> None:
    """Write the file. For TorchScript, print the settings as JSON, which is Jsonnet too."""
    with importing_torch():
        from wirelap.app.training.setup import configured, first_map
        from wirelap.models.export import SUFFIXES, export, shortest_pt2
        from wirelap.models.runs import Checkpoint

    checkpoint = Checkpoint.load(run)
    config = configured(checkpoint.config, detector)
    check_output(output, SUFFIXES, checkpoint.path)
    cells, tags = first_map(config), len(config.data.inputs)
    network = checkpoint.network(cells)
    export(network, cells, tags, output, plane)
    rows = len(cells.planes) if plane is None else (cells.planes == plane).sum()
    note(f"{output}: takes (1, {tags}, {rows}, ticks), with rows by plane and then by channel ID")
    if output.suffix.lower() == ".pt2":
        note(f"It needs {shortest_pt2(network)} ticks or more. Wire-Cell loads .ts, not .pt2.")
        return
    anodes = list(dict.fromkeys(anode for anode, _ in cells.faces))
    if len(anodes) > 1:
        note(f"The map spans anodes {anodes}: the AnodePlane must hold the channels of them all.")
    note("Wire-Cell settings; put in your own AnodePlane's name and your readout's nticks:")
    print(json.dumps(wirecell_settings(config.data, anodes[0], output, plane), indent=2))
