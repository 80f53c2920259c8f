import numpy as np
import pytest

import wirelap as wl
from wirelap.geometry import Detector, write_wires

MANY = wl.DetectorConfig(
    name="many",
    extends="toy",
    anodes=[{"ident": 10 + i, "position": [0, 0, 250 * i]} for i in range(6)],
)


def test_anode_by_anode_gives_the_cells_of_the_whole(tmp_path):
    whole = wl.build(MANY, "all")
    write_wires(whole.layout, path := tmp_path / "wires.json")
    detector = Detector(path)
    path.unlink()  # it is not read again
    assert detector.anodes == list(range(10, 16))
    maps = [detector.build(anode) for anode in detector.anodes]
    for anode, cells in zip(detector.anodes, maps, strict=True):
        assert np.array_equal(detector.channel_ids(anode), cells.channel_ids)
    assert np.array_equal(detector.channel_ids("all"), whole.channel_ids)
    centers = np.concatenate([cells.centers for cells in maps])
    np.testing.assert_allclose(centers, whole.centers, atol=1e-3)
    with pytest.raises(wl.InputError, match=r"wires\.json: no anode with ident 0"):
        detector.channel_ids(0)


def test_reprs_are_one_short_line():
    cells = wl.build(MANY, "all")
    face = cells.layout[1]
    assert repr(face) == "Face(anode 10, face 1, drift=-x, 400 x 240 mm, wires=[86, 86, 48])"
    assert repr(face.planes[0]) == "Strips(wires=86, pitch=5, angle=-35.7)"
    for part in (Detector(MANY), cells, face.source, face.source.planes[0]):
        assert len(repr(part)) < 80 and repr(part).isprintable()
