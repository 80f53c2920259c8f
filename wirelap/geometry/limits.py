"""The limits on input, checked before the memory is taken."""

from wirelap.errors import InputError
from wirelap.memory import check_memory

MAX_CELLS = 500_000_000
MAX_WIRES = 5_000_000
MAX_FILE_BYTES = 1 << 30
_BYTES_A_CELL = 70  # at the peak of a build


def check_cells(cells: float) -> None:
    """Refuse to build a map of about this many cells if it is too large."""
    if cells > MAX_CELLS:
        raise InputError(
            f"about {cells:,.0f} cells, over the limit of {MAX_CELLS // 10**6}M cells in one map; "
            "take fewer anodes or a wider pitch"
        )
    check_memory(cells * _BYTES_A_CELL, f"a map of about {cells:,.0f} cells")


def check_wires(wires: float) -> None:
    """Refuse a detector with too many wires."""
    if wires > MAX_WIRES:
        raise InputError(f"{wires:,.0f} wires, over the limit of {MAX_WIRES // 10**6}M wires")
