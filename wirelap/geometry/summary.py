"""The figures that describe a map."""

from typing import Any

import numpy as np

from wirelap.configs import PLANES
from wirelap.geometry.cellmap import CellMap


def summarize(cells: CellMap) -> dict[str, Any]:
    """Plain numbers, lists and text, fit for JSON. `docs/maps.md` lists the keys."""
    per_row = sum(np.bincount(rows, minlength=len(cells.planes)) for rows in cells.cells_chans)
    assert isinstance(per_row, np.ndarray)
    counts = np.bincount(cells.face, minlength=len(cells.faces))
    areas = np.bincount(cells.face, cells.areas, minlength=len(cells.faces))
    return {
        "source": cells.source,
        "definition": cells.definition,
        "fingerprint": cells.fingerprint,
        "cells": len(cells),
        "channels": len(cells.channel_ids),
        "faces": len(cells.faces),
        "ambiguous_cells": cells.count_ambiguous(),
        "channels_without_cells": cells.channel_ids[per_row == 0].tolist(),
        "dead_channels": cells.channel_ids[cells.dead].tolist(),
        "by_plane": [_plane(cells, k, per_row[cells.planes == k]) for k in range(3)],
        "by_face": [
            {
                "anode": face.source.anode,
                "face": face.source.ident,
                "drift": face.drift,
                "cells": int(count),
                "area_m2": face.area / 1e6,
                "coverage": float(area) / face.area,
                "wires": [len(plane.strip) for plane in face.planes],
                "pitch": [plane.pitch for plane in face.planes],
                "angle": [plane.angle for plane in face.planes],
            }
            for face, count, area in zip(cells.layout, counts, areas, strict=True)
        ],
    }


def _plane(cells: CellMap, k: int, per_row: Any) -> dict[str, Any]:
    ids = cells.channel_ids[cells.planes == k]
    return {
        "plane": PLANES[k],
        "channels": len(ids),
        "first_channel": int(ids.min()),
        "last_channel": int(ids.max()),
        "groups": sum(int(cells.planes[group[0]]) == k for group in cells.groups),
        "cells_per_channel": {
            "min": int(per_row.min()),
            "mean": float(per_row.mean()),
            "max": int(per_row.max()),
        },
    }
