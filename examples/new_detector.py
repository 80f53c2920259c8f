"""Make a map for a new detector: compare wire angles, then save the map and the wires."""

import wirelap as wl
from wirelap.geometry import write_wires


def my_tpc(angle: float) -> wl.DetectorConfig:
    """A wrapped anode of 2 m by 0.6 m. The same keys can be written as TOML."""
    return wl.DetectorConfig(
        name="my-tpc",
        height=2000.0,
        width=600.0,
        wrapped=True,
        planes={
            "U": {"pitch": 4.0, "angle": angle},
            "V": {"pitch": 4.0, "angle": -angle},
            "W": {"pitch": 4.0, "angle": 0.0},
        },
    )


def main() -> None:
    # A wire that wraps too often crosses the same two others twice, and a hit is then ambiguous.
    unambiguous = []
    for angle in (15.0, 30.0, 45.0):
        cells = wl.build(my_tpc(angle))
        shared = cells.count_ambiguous()
        print(f"{angle} degrees: {cells!r}; {shared:,} cells share their channels with another")
        if not shared:
            unambiguous.append(cells)

    widest = unambiguous[-1]
    widest.save("my-tpc.h5")  # for wl.load and the commands
    write_wires(widest.layout, "my-tpc.json.bz2")  # for Wire-Cell to simulate


if __name__ == "__main__":
    main()
