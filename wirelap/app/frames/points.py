"""The work of `wirelap image`: each event's image, written for HDF5 or Bee, or drawn.

With a detector, an event comes anode by anode. torch is imported when the first is solved.
"""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wirelap.app.frames.inputs import Event
from wirelap.app.frames.many_files import Job
from wirelap.app.progress import counted
from wirelap.errors import naming
from wirelap.files import replacing
from wirelap.geometry import CellMap
from wirelap.hdf5 import create_hdf5

if TYPE_CHECKING:
    from wirelap.imaging.imager import Imager

FORMAT_VERSION = 2
_BEE_LAYER = "wirelap"
# Bee's name of a detector, by the letters and digits in the name of a preset or wires file.
_BEE_GEOMETRIES = {
    "protodunehd": "protodunehd",
    "protodunevd": "protodunevd",
    "protodune|pdsp": "protodune",
    "sbnd": "sbnd",
    "icarus": "icarus",
    "dune10kt": "dune10kt_workspace",
}


class Cloud(NamedTuple):
    """The points of one event on one map."""

    ident: int
    arrays: dict[str, NDArray[Any]]  # the datasets of a points file
    source: str  # the map's preset or file
    charges: NDArray[np.float64]  # (2, 3): each plane's measured and explained electrons


@dataclass(frozen=True)
class Solver:
    """The command's options, in mm, µs and electrons."""

    rebin: int
    drift_speed: float
    t0: float
    threshold: float
    keep_ghosts: bool
    dead_as_hit: bool
    check: bool

    def plan(self, cells: CellMap) -> "Imager":
        from wirelap.imaging.imager import Imager

        where = self.rebin, self.drift_speed, self.t0
        return Imager(cells, *where, threshold=self.threshold, check=self.check)

    def cloud(self, event: Event) -> Cloud:
        import torch

        frame, hits = event.hits(self.threshold, self.rebin, self.dead_as_hit)
        with naming(event.place):
            image = event.prepared(self.plan).to(event.device)(event.frame)
            found = [(image.active, image.points, image.electrons)]
            if self.keep_ghosts:
                lit = event.projector.active(torch.from_numpy(hits).to(event.device))
                ghosts = lit[image.active.find(lit.cell, lit.tick) < 0]
                points = ghosts.drifted(self.drift_speed * (frame.drift_times - self.t0))
                found.append((ghosts, points, points.new_zeros(len(points))))
        columns = zip(*((pairs.cell, pairs.tick, *rest) for pairs, *rest in found), strict=True)
        cell, column, xyz, electrons = (torch.cat(parts).cpu().numpy() for parts in columns)
        order = np.argsort(column * len(event.cells) + cell, kind="stable")
        cell, column = cell[order], column[order]
        arrays = {
            "points": xyz[order],
            "electrons": electrons[order],
            "charge": frame.data[event.cells.cells_chans.take(cell, axis=1), column].T,
            "cell": cell.astype(np.int32),
            "tick": column + frame.first_tick,
        }
        if event.anode is not None:
            arrays["anode"] = np.full(len(cell), event.anode, np.int32)
        charges = torch.stack([image.measured, image.measured * image.explained]).cpu().numpy()
        return Cloud(frame.ident, arrays, event.cells.source, charges)


def write_image(job: Job, events: Iterator[Event], solver: Solver, bee_geometry: str | None) -> str:
    """Write the output that `job` names, and give its summary."""
    ending, idents = job.output.suffix.lower(), set[int]()
    points, charges = 0, np.zeros((2, 3))

    def clouds() -> Iterator[Cloud]:
        nonlocal points, charges
        for event in events:
            if ending in (".png", ".html") and idents and event.frame.ident not in idents:
                return
            cloud = solver.cloud(event)
            idents.add(cloud.ident)
            points, charges = points + len(cloud.arrays["cell"]), charges + cloud.charges
            yield cloud
            if ending in (".png", ".html") and event.anode is None:
                return

    if ending in (".png", ".html"):
        first = _joined(clouds())
        _draw(job.output, first, f"{job.path.name}, event {first.ident}")
        contents = f"{points:,} points of event {first.ident}"
    else:
        with replacing(job.output) as draft:
            if ending == ".zip":
                _write_bee(draft, clouds(), bee_geometry)
            else:
                _write_points(draft, clouds(), solver)
        contents = f"{counted(len(idents), 'event')}, {points:,} points"
    shares = [
        f"{plane} {explained / measured:.1%}"
        for plane, measured, explained in zip("UVW", *charges, strict=True)
        if measured
    ]
    explained = f"charge explained: {', '.join(shares)}" if shares else "there is no charge"
    return f"{job.output}: {contents}; {explained}"


def _joined(clouds: Iterable[Cloud]) -> Cloud:
    """The points and electrons of one event's anodes."""
    parts, names = list(clouds), ("points", "electrons")
    arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in names}
    return parts[0]._replace(arrays=arrays)


def _draw(path: Path, cloud: Cloud, title: str) -> None:
    from wirelap.app.plots.frames import save
    from wirelap.app.plots.image import image_figure, image_page

    points, electrons = cloud.arrays["points"], cloud.arrays["electrons"]
    if path.suffix.lower() == ".png":
        save(image_figure(points, electrons, title), path)
        return
    with replacing(path) as draft:
        draft.write_text(image_page(points, electrons, title), encoding="utf-8")


def _write_points(path: Path, clouds: Iterable[Cloud], solver: Solver) -> None:
    with create_hdf5(path) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs.update(drift_speed=solver.drift_speed, t0=solver.t0, rebin=solver.rebin)
        for cloud in clouds:
            group = file.require_group(str(cloud.ident))
            for name, array in cloud.arrays.items():
                _append(group, name, array)


def _append(group: Any, name: str, array: NDArray[Any]) -> None:
    if name not in group:
        rest = array.shape[1:]
        chunks = (int(np.clip(len(array), 256, 16384)), *rest)
        group.create_dataset(name, (0, *rest), array.dtype, maxshape=(None, *rest), chunks=chunks)
    start = len(group[name])
    group[name].resize(start + len(array), axis=0)
    group[name][start:] = array


def _write_bee(path: Path, clouds: Iterable[Cloud], geometry: str | None) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for index, (ident, parts) in enumerate(groupby(clouds, lambda cloud: cloud.ident)):
            cloud = _joined(parts)
            source = re.sub("[^a-z0-9]", "", cloud.source.lower())
            known = (name for key, name in _BEE_GEOMETRIES.items() if re.search(key, source))
            cm = (cloud.arrays["points"].T.astype(np.float64) / 10).round(2)
            layer = {
                **{"runNo": 0, "subRunNo": 0, "eventNo": int(ident), "type": _BEE_LAYER},
                "geom": geometry or next(known, "uboone"),
                **dict(zip("xyz", cm.tolist(), strict=True)),
                "q": cloud.arrays["electrons"].astype(np.float64).round(1).tolist(),
            }
            text = json.dumps(layer, separators=(",", ":"))
            archive.writestr(f"data/{index}/{index}-{_BEE_LAYER}.json", text)
