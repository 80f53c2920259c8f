"""`wirelap export`: a run's network as a file, and the Wire-Cell settings that go with it."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from wirelap.app.progress import note
from wirelap.app.training.options import Map, OwnModel, Run
from wirelap.errors import InputError
from wirelap.files import check_output


class Plane(StrEnum):
    U = "U"
    V = "V"
    W = "W"


class Host(StrEnum):
    spng = "spng"
    dnnroi = "dnnroi"


def export(
    run: Run,
    output: Annotated[
        Path, Option("--output", "-o", help="TorchScript (.ts or .pt), or torch.export (.pt2).")
    ],
    plane: Annotated[
        Plane | None, Option(case_sensitive=False, help="One plane of a baseline network.")
    ] = None,
    host: Annotated[
        Host | None,
        Option(help="What runs it in Wire-Cell. Default: spng, or with --plane dnnroi."),
    ] = None,
    rows: Annotated[
        str | None,
        Option(
            metavar="IDS",
            help="The channel of each row, as in 0-799,1199-800,... Default: the host's order.",
        ),
    ] = None,
    anode: Annotated[
        int | None, Option(metavar="ID", help="The anode's ident. Default: the run's first.")
    ] = None,
    detector: Map = None,
    model: OwnModel = None,
) -> None:
    """Write a run's network as a file that needs only torch, and print Wire-Cell's settings."""
    from wirelap.models import export as files
    from wirelap.models import wirecell
    from wirelap.models.runs import load_run

    trained = load_run(run, model, detector=detector, anode=anode)
    check_output(output, files.SUFFIXES, trained.path)
    cells, data = trained.cells, trained.config.data
    index = None if plane is None else "UVW".index(plane)
    chosen = wirecell.choose_host(host.value if host else None, index)
    if rows is not None and chosen == "dnnroi":
        raise InputError("--rows is for --host spng; the DNN-ROI finder sorts its rows by ID")
    ids = (
        _parse(rows, len(cells.planes))
        if rows
        else wirecell.row_order(cells, index, chosen).tolist()
    )
    files.export(trained.network, cells, len(data.inputs), output, index, ids)
    note(f"{output}: takes (1, {len(data.inputs)}, {len(ids)}, ticks): {', '.join(data.inputs)}")
    note(f"Its rows are the channels {_format(ids)}")
    if output.suffix.lower() == ".pt2":
        shortest = files.shortest_pt2(trained.network)
        note(f"It needs {shortest} ticks or more. Wire-Cell loads .ts, not .pt2.")
        return
    anodes = list(dict.fromkeys(ident for ident, _ in cells.faces))
    if len(anodes) > 1:
        note(f"The map spans anodes {anodes}: Wire-Cell must pass the channels of them all.")
    if chosen == "spng":
        if not rows and wirecell.spng_order(cells) is None:
            note("SPNG's order for this detector is not known, so that is by plane and then by ID.")
        note("SPNGFrameToTdm logs its order as `chids`. If that differs, give it with --rows.")
    else:
        note("Put in your own AnodePlane's name, and your readout's nticks.")
        if plane is None:
            note("DNNROIFindingMultiPlane is only in Wire-Cell 0.35 and 0.36.")
    needed = json.dumps(wirecell.sigproc_settings(data))
    note(f"An OmnibusSigProc that makes the input needs {needed}, or the output is empty.")
    print(json.dumps(wirecell.settings(data, anodes[0], output, index, chosen), indent=2))


def _parse(text: str, most: int) -> list[int]:
    """The IDs in ranges such as `0-799,1199->800`, which include their ends."""
    ids: list[int] = []
    for part in text.replace(",", " ").split():
        if not (ends := re.fullmatch(r"(\d{1,18})(?:->?(\d{1,18}))?", part)):
            raise InputError(f"--rows takes ranges of IDs such as 0-799,1199-800, not {part!r:.40}")
        first, last = int(ends[1]), int(ends[2] or ends[1])
        if len(ids) + abs(last - first) >= most:
            raise InputError(f"--rows lists more than the map's {most:,} channels")
        ids += range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return ids


def _format(ids: list[int]) -> str:
    """The ranges that `_parse` reads as these IDs, which are distinct."""
    starts = [i for i in range(len(ids)) if not i or abs(ids[i] - ids[i - 1]) != 1]
    spans = zip(starts, [*starts[1:], len(ids)], strict=True)
    return ",".join(f"{ids[a]}-{ids[b - 1]}" if b - a > 1 else f"{ids[a]}" for a, b in spans)
