"""The text that `wirelap detectors` and `wirelap info` print."""

from collections.abc import Sequence
from typing import Any

from wirelap.app.terminal import printable
from wirelap.configs import detector_presets, preset_path
from wirelap.configs.reading import read_toml

_SHOWN_IDS = 12


def preset_list() -> str:
    """Each preset with its description."""
    presets = detector_presets()
    width = max(map(len, presets))
    return "\n".join(
        f"{n:{width}}  {read_toml(path)['description']}" for n, path in presets.items()
    )


def preset_text(name: str) -> str:
    """A preset's TOML, under a note on how to vary it."""
    return (
        f'# Lengths are mm and angles degrees. A file that says extends = "{name}" needs only\n'
        "# the keys that change. If you edit a pitch, angle or size here, remove the keys count,\n"
        "# shift, back_shift, channels, numbering and first_channel: they then follow from it.\n"
        + preset_path(name).read_text(encoding="utf-8").rstrip()
    )


def summary_text(summary: dict[str, Any]) -> str:
    """The figures of `geometry.summarize`, for a person."""
    planes = [["plane", "channels", "IDs", "groups", "cells a channel: least", "mean", "most"]]
    for p in summary["by_plane"]:
        ids = f"{p['first_channel']}-{p['last_channel']}"
        spread = [f"{value:,.0f}" for value in p["cells_per_channel"].values()]
        planes.append([p["plane"], p["channels"], ids, p["groups"], *spread])
    faces = [["", "anode", "face", "drift", "cells", "m2", "coverage", "pitch, mm", "angle"]]
    for index, f in enumerate(summary["by_face"]):
        sizes = [f"{f['cells']:,}", f"{f['area_m2']:.3f}", f"{f['coverage']:.2%}"]
        # In full: a rounded pitch, copied into a variant, would number its channels afresh.
        wires = [" ".join(f"{round(x, 6) + 0:.12g}" for x in f[key]) for key in ("pitch", "angle")]
        faces.append([str(index), f["anode"], f["face"], f["drift"], *sizes, *wires])
    lines = [
        "{source}: {cells:,} cells ({definition}) on {channels:,} channels".format(**summary),
        f"fingerprint {summary['fingerprint']}",
        "",
        *_table(planes),
        "",
        *_table(faces),
        "",
        f"channels with no cell: {_ids(summary['channels_without_cells'])}",
        f"dead channels: {_ids(summary['dead_channels'])}",
        f"cells that share a channel triple: {summary['ambiguous_cells']:,}",
    ]
    return printable("\n".join(lines))


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(value)) for value in column) for column in zip(*rows, strict=True)]
    return ["  ".join(f"{v:>{w}}" for v, w in zip(row, widths, strict=True)) for row in rows]


def _ids(ids: list[int]) -> str:
    if not ids:
        return "0"
    more = ", ..." if len(ids) > _SHOWN_IDS else ""
    return f"{len(ids):,} (IDs {', '.join(map(str, ids[:_SHOWN_IDS]))}{more})"
