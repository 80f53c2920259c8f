"""The figures that `wirelap evaluate` gives, as data and as a table."""

import math
from itertools import pairwise
from typing import Any

from rich.table import Table

from wirelap.models.metrics import ANGLE_EDGES, FIGURES, HALF, THRESHOLDS, Scores


def summary(scores: Scores, purity: float) -> dict[str, Any]:
    """For each plane, the figures over all angles and in each bin of angle that has tracks."""

    def row(plane: int, angles: tuple[int, int] | None) -> dict[str, float | None]:
        figures = {name: curve[HALF] for name, curve in scores.curves([plane], angles).items()}
        figures["roi_efficiency_at_purity"] = scores.efficiency_at(purity, [plane], angles)
        known = {name: None if math.isnan(x) else float(x) for name, x in figures.items()}
        return {"true_rois": scores.true_rois([plane], angles), **known}

    planes = {}
    for plane, name in enumerate("UVW"):
        bins = [edges for edges in pairwise(ANGLE_EDGES) if scores.true_rois([plane], edges)]
        by_angle = {f"{low}-{high}": row(plane, (low, high)) for low, high in bins}
        planes[name] = {**row(plane, None), "by_angle": by_angle}
    return {"threshold": float(THRESHOLDS[HALF]), "purity": purity, "planes": planes}


def table(report: dict[str, Any]) -> Table:
    """`summary`, for the terminal."""
    result = Table(caption=f"In %, at a threshold of {report['threshold']:g} but for the last")
    names = [name.replace("_", "\n").replace("roi", "ROI") for name in FIGURES]
    last = f"ROI eff. at\npurity {report['purity'] * 100:g}"
    for heading in ("plane,\nangle", "true\nROIs", *names, last):
        result.add_column(heading.replace("efficiency", "eff."), justify="right")
    for plane, whole in report["planes"].items():
        for angles, row in {"all": whole, **whole["by_angle"]}.items():
            figures = [row[name] for name in (*FIGURES, "roi_efficiency_at_purity")]
            percents = ("-" if x is None else f"{100 * x:.1f}" for x in figures)
            result.add_row(f"{plane} {angles:>5}", str(row["true_rois"]), *percents)
        result.add_section()
    return result
