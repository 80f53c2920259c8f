"""What `wirelap build` writes: a map, `cells_chans` tensors or a wires file."""

from pathlib import Path

from wirelap.app.progress import note, progress
from wirelap.app.terminal import printable
from wirelap.errors import InputError, naming
from wirelap.files import check_output, replacing
from wirelap.geometry import CellMap, Detector, write_wires
from wirelap.geometry.cells import Definition
from wirelap.geometry.wires import Anodes

_MAPS = (".h5", ".hdf5", ".hdf")
_TENSORS = (".pt", ".pth")
_WIRES = (".json", ".json.gz", ".json.bz2")


def build_file(
    source: str, output: Path, anodes: list[str], cells: Definition, units: str | None, rows: str
) -> str:
    """Build `source` into `output`, and say what was written."""
    name = output.name.lower()
    with progress("Building"):
        detector, chosen = Detector(source, units), _idents(anodes)
        for path in (Path(source), detector.wires_file):
            check_output(output, _MAPS + _TENSORS + _WIRES, path)
        if name.endswith(_WIRES):
            write_wires(faces := detector.faces(chosen), output)
            made = f"{sum(len(p.ends) for f in faces for p in f.source.planes):,} wires"
        else:
            built = detector.build(chosen, cells)
            faces = built.layout
            with naming(source):
                built = built if rows == "ascending" else built.with_rows(rows)
            (write_cells_chans if name.endswith(_TENSORS) else CellMap.save)(built, output)
            made = f"{len(built):,} cells on {len(built.channel_ids):,} channels"
    if message := detector.renumbering(faces):
        note(message)
    idents = dict.fromkeys(str(face.source.anode) for face in faces)
    return printable(f"{output}: {made}, of anode {', '.join(idents)}")


def write_cells_chans(cells: CellMap, path: Path) -> None:
    """Write `cells_chans_f0`, `cells_chans_f1`, ...: an int64 (3, N) tensor for each face."""
    import torch

    tensors = {
        f"cells_chans_f{f}": torch.from_numpy(cells.cells_chans.compress(cells.face == f, 1)).long()
        for f in range(len(cells.faces))
    }
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(tensors, file)


def _idents(anodes: list[str]) -> Anodes:
    words = " ".join(anodes).replace(",", " ").split()
    if "all" in words:
        return "all"
    try:
        return [int(word) for word in words] or None
    except ValueError:
        raise InputError(f"--anode takes an ident or 'all', not {' '.join(anodes)!r}") from None
