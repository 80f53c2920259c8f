"""Real detectors, against counts from an independent implementation."""

import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import triples
from wirelap.geometry import Detector

# channels, faces, overlap cells a face, m² a face, nearest cells a face
COUNTS = {
    "protodunehd-wires-larsoft-v1": (2560, 2, 1_317_743, 13.763, 598_400),
    "iceberg-wires-larsoft-v2": (1280, 2, 101_442, 1.051, 45_686),
    "microboone-celltree-wires-v2.1": (8256, 1, 4_655_228, 24.153, 2_324_832),
    "sbnd-wires-geometry-v0200": (5632, 1, 3_842_164, 19.947, 1_920_574),
    "icarus-wires-dualanode-v5": (12256, 1, 5_448_288, 28.305, None),
    "dunevdcrp2-wires-larsoft-v1": (1244, 1, 129_864, 2.500, 36_955),
    "protodunevd-wires-larsoft-v1-drift-y": (1244, 1, 129_864, 2.500, None),
    "dunevd10kt-1x6x6-3view-wires-v1": (864, 1, 164_747, 2.494, None),
    "dunevdcb1-3view-wires-v1": (1600, 1, 329_465, 4.989, None),
    "pdsp-wires": (2080, 1, 1_273_014, 13.586, None),
}
PRESETS = dict(
    zip(
        ["protodune-hd", "iceberg", "microboone", "sbnd", "icarus", "dune-vd-crp"],
        COUNTS,
        strict=False,
    )
)
# These have their preset's wires, whose counts are tested below.
LARGE = ("protodunehd", "microboone", "sbnd", "icarus")
VD = {"protodune-vd": "protodunevd-wires-larsoft-v5"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * name.startswith(LARGE)) for name in COUNTS],
)
def test_counts(name, real_file):
    detector = Detector(real_file(f"wires/{name}.json.bz2"))
    check_counts(detector, *COUNTS[name])


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_has_the_counts_of_its_detector(preset):
    check_counts(Detector(preset), *COUNTS[PRESETS[preset]])


def check_counts(detector, channels, faces, overlap, area, nearest):
    cells = detector.build()
    assert (len(cells.channel_ids), len(cells.faces)) == (channels, faces)
    assert len(cells) == pytest.approx(overlap * faces, rel=1e-5)
    assert cells.areas.sum() / 1e6 / faces == pytest.approx(area, abs=1e-3)
    if nearest:
        assert len(detector.build(cells="nearest")) == nearest * faces


def test_protodune_vd_has_the_fingerprints_of_the_v5_wires():
    detector = Detector("protodune-vd")
    assert [detector.build(anode).fingerprint for anode in (0, 1, 4, 5)] == [
        "b13e4644a9f9b643",
        "d6ab3e72695175d5",
        "4618b88991153eff",
        "1036792c87437c2f",
    ]


@pytest.mark.parametrize(("preset", "name"), (PRESETS | VD).items())
def test_preset_has_the_wires_and_triples_of_its_file(preset, name, real_file):
    detectors = Detector(preset), Detector(real_file(f"wires/{name}.json.bz2"))
    ours, real = (detector.faces("all") for detector in detectors)
    for a, b in zip(ours, real, strict=True):
        assert (str(a.source), a.side) == (str(b.source), b.side)
        np.testing.assert_allclose(a.depths, b.depths, atol=0.01)
        np.testing.assert_allclose(a.region, b.region, atol=0.02)
        for x, y in zip(a.planes, b.planes, strict=True):
            assert np.array_equal(x.channels, y.channels)
            np.testing.assert_allclose(x.positions, y.positions, atol=0.05)
    last = real[-1].source.anode
    assert len({detector.build(last).fingerprint for detector in detectors}) == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wires-2views-h2mm0-90", "U and V are parallel"),
        ("iceberg-wires-larsoft-beta", "wires coincide"),
        ("microboone-shorted-wires", 'no "Store"'),
    ],
)
def test_refused_by_cause(name, cause, real_file):
    with pytest.raises(wl.InputError, match=f"{name}.*{cause}"):
        wl.build(real_file(f"wires/{name}.json.bz2"))


def test_dump_and_json_agree(real_file):
    text, json = (
        wl.build(real_file(f"wires/iceberg-wires-larsoft-v2.{e}")) for e in ("txt", "json.bz2")
    )
    assert text.faces == json.faces
    assert np.array_equal(text.cells_chans, json.cells_chans)
    assert np.array_equal(triples(text), triples(json))
