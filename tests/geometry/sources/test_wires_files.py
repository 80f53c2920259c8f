import bz2
import gzip
import json
import os

import numpy as np
import pytest

import wirelap as wl
from tests.geometry.detectors import dump, faces_of, moved, random_face, store, triples, write_face
from wirelap.geometry import write_wires

FACE = random_face(1)
TOY = wl.build("toy")


@pytest.fixture
def wanted(tmp_path):
    return wl.build(write_face(tmp_path / "clean.json", FACE)).fingerprint


@pytest.mark.parametrize(
    "text", [json.dumps(store({0: {0: FACE}}), indent=1), dump({0: FACE})], ids=["json", "dump"]
)
@pytest.mark.parametrize(
    ("ending", "save"),
    [
        (".bz2", lambda text: bz2.compress(text.encode())),
        (".GZ", lambda text: gzip.compress(text.encode())),
        ("", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("", lambda text: ("\n\n" + text.replace("\t", "   ").replace("\n", " \n\n")).encode()),
    ],
)
def test_however_it_is_saved(text, ending, save, wanted, tmp_path):
    (path := tmp_path / f"wires{ending}").write_bytes(save(text))
    assert wl.build(path).fingerprint == wanted


def test_whole_numbers_written_with_a_point(wanted, tmp_path):
    document = json.loads(json.dumps(store({0: {0: FACE}})), parse_int=float)
    (tmp_path / "w.json").write_text(json.dumps(document))
    assert wl.build(tmp_path / "w.json").fingerprint == wanted


def test_wirecell_path(wanted, tmp_path, monkeypatch):
    with pytest.raises(wl.InputError, match="WIRECELL_PATH"):
        wl.build("clean.json")
    monkeypatch.setenv("WIRECELL_PATH", os.pathsep.join([str(tmp_path / "absent"), str(tmp_path)]))
    assert wl.build("clean.json").fingerprint == wanted
    assert wl.build(wl.DetectorConfig(wires="clean.json")).fingerprint == wanted


def test_a_file_in_cm_needs_its_units(wanted, tmp_path):
    path = write_face(tmp_path / "cm.json", moved(FACE, lambda point: point / 10))
    for source in (path, wl.DetectorConfig(wires=str(path))):
        with pytest.raises(wl.InputError, match="--units"):
            wl.build(source)
        assert wl.build(source, units="cm").fingerprint == wanted
    assert wl.build(wl.DetectorConfig(wires=str(path), units="cm")).fingerprint == wanted
    assert wl.build(path, units="mm").layout[0].planes[0].pitch < 1


def test_idents_are_not_indices_and_anodes_may_share_channels(tmp_path):
    anodes = {110: {1: FACE}, 5: {0: moved(FACE, lambda point: point * [-1, 1, 1])}}
    (path := tmp_path / "w.json").write_text(json.dumps(store(anodes)))
    first, both = wl.build(path), wl.build(path, "all")
    assert (first.faces, both.faces) == ([(110, 1)], [(110, 1), (5, 0)])
    assert both.drift[:, 0].tolist() == [1, -1]
    assert np.array_equal(both.channel_ids, first.channel_ids)
    assert both.count_ambiguous() == 2 * len(first)


def test_tpcs_that_share_channels_are_one_anode(tmp_path):
    front, back = faces_of(TOY)
    later = [[[(c + 252, a, b) for c, a, b in wires] for wires in face] for face in (front, back)]
    (path := tmp_path / "w.txt").write_text(dump({0: back, 1: front, 2: later[1], 3: later[0]}))
    assert wl.build(path, "all").faces == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert np.array_equal(wl.build(path, 1).cells_chans, TOY.cells_chans)
    path.write_text(dump({0: front, 1: later[1]}))
    assert wl.build(path, "all").faces == [(0, 0), (1, 1)]


def without_tpc(text):
    return "\n".join("\t".join(np.delete(line.split("\t"), 1)) for line in text.splitlines())


def test_a_dump_needs_no_tpc_column(wanted, tmp_path):
    path, text = tmp_path / "w.txt", dump({0: FACE})
    for saved in (without_tpc(text), without_tpc(text).removeprefix("# ")):
        path.write_text(saved)
        assert wl.build(path).fingerprint == wanted
    path.write_text(text + without_tpc(text))
    with pytest.raises(wl.InputError, match=f"line {text.count(chr(10)) + 2}: .* every line or"):
        wl.build(path)


@pytest.mark.parametrize("form", ["tpc", "no tpc", "flat"])
def test_two_faces_under_one_tpc_are_read(form, tmp_path):
    faces = faces_of(TOY)
    if form == "flat":
        faces = [moved(face, lambda p: np.r_[5 * np.sign(p[0]), p[1:]]) for face in faces]
    text = dump({7: [front + back for front, back in zip(*faces, strict=True)]})
    (path := tmp_path / "w.txt").write_text(without_tpc(text) if form == "no tpc" else text)
    cells, anode = wl.build(path, "all"), 0 if form == "no tpc" else 7
    assert cells.faces == [(anode, 0), (anode, 1)]
    assert np.array_equal(cells.cells_chans, TOY.cells_chans)
    assert np.array_equal(cells.drift, TOY.drift)


def test_faces_that_look_the_same_way_need_their_own_tpc(tmp_path):
    behind = moved(FACE, lambda point: point + np.array([500, 0, 0]))
    text = dump({0: [one + other for one, other in zip(FACE, behind, strict=True)]})
    (path := tmp_path / "w.txt").write_text(text)
    with pytest.raises(wl.InputError, match=r"x = 9 to 509 mm, so this is several faces.* tpc"):
        wl.build(path)


def tilted(point):
    return point + np.array([point[1], 0, 0])


@pytest.mark.parametrize(
    ("face", "cause"),
    [
        (FACE[:2], "has 2 planes"),
        ([FACE[0], FACE[0], FACE[2]], "U and V are parallel"),
        ([FACE[0], [FACE[1][4]] * 5, FACE[2]], "plane V: all its 5 wires coincide"),
        ([FACE[0], FACE[1], []], "plane W has 0 wires"),
        ([FACE[0], FACE[1], [*FACE[2], (7777, *FACE[2][3][1:])]], "7777 coincide"),
        (
            [
                FACE[0],
                FACE[1],
                [*FACE[2], *moved([FACE[1][5:6]], lambda point: point - [3, 0, 0])[0]],
            ],
            "plane W: .* not parallel",
        ),
        ([FACE[0], FACE[1], [(0, *FACE[2][0][1:]), *FACE[2][1:]]], "both plane U and plane W"),
        ([FACE[0], FACE[1], *moved(FACE[2:], lambda point: point + 500)], "do not overlap"),
        (moved(FACE, tilted), "right angles"),
        (moved(FACE, lambda point: point * np.nan), "not finite"),
    ],
)
def test_impossible_faces(face, cause, tmp_path):
    with pytest.raises(wl.InputError, match=f"bad.json: .*{cause}"):
        wl.build(write_face(tmp_path / "bad.json", face))


@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        ("Wire", "tail", -1, r"wires\[0\] refers to index -1"),
        ("Wire", "channel", 1.5, r"wires\[0\].channel is 1.5"),
        ("Wire", "channel", 10**30, "too large"),
        ("Point", "x", "3", r"points\[0\].x is '3'"),
        ("Plane", "wires", [0, 10**6], r"planes\[0\].wires\[1\] refers to"),
        ("Anode", "faces", [], "no anode with a face"),
        ("Face", "planes", 3, "is not a list"),
    ],
)
def test_broken_stores(kind, key, value, cause, tmp_path):
    document = store({0: {0: FACE}})
    document["Store"][f"{kind.lower()}s"][0][kind][key] = value
    (path := tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(wl.InputError, match=cause):
        wl.build(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("w.json", b"[]", 'no "Store"'),
        ("w.json", b'{"Store": {', "not valid JSON"),
        ("w.json", b"[" * 100_000, "not valid JSON"),
        ("w.json.bz2", bz2.compress(b"{}" * 999)[:-9], "truncated"),
        ("w.json.gz", b"{}", r"not \.gz data"),
        ("w.txt", b"", "no wires"),
        ("w.txt", b"# a\n0 0 0 0 1,5 2 3 4 5 6", "line 2"),
        ("w.txt", dump({0: FACE}).encode("utf-16"), "UTF-8"),
    ],
    ids=range(8),
)
def test_unreadable_files(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wl.InputError, match=f"{name}: .*{cause}"):
        wl.build(tmp_path / name)


@pytest.mark.parametrize("name", ["w.json", "w.json.gz", "w.json.bz2"])
@pytest.mark.parametrize("source", ["toy", "dune-vd-crp", 2])
def test_written_wires_read_back_to_the_same_cells(source, name, tmp_path):
    if source == 2:
        source = write_face(tmp_path / "irregular.json", random_face(source))
    cells = wl.build(source, "all")
    write_wires(cells.layout, tmp_path / name)
    back = wl.build(tmp_path / name, "all")
    assert back.faces == cells.faces
    assert np.array_equal(triples(back), triples(cells))
    np.testing.assert_allclose(back.centers, cells.centers, atol=1e-3)


def test_written_wires_follow_wirecell_conventions(tmp_path):
    write_wires(TOY.layout, tmp_path / "w.json")
    lists = json.loads((tmp_path / "w.json").read_text())["Store"]
    wires = [item["Wire"] for item in lists["wires"]]
    points = np.array([list(item["Point"].values()) for item in lists["points"]])
    assert sorted(w["channel"] for w in wires if w["segment"] == 0) == list(range(252))
    for plane in lists["planes"]:
        tails, heads = (
            points[[wires[i][end] for i in plane["Plane"]["wires"]]] for end in ("tail", "head")
        )
        assert (heads[:, 1] > tails[:, 1]).all()
        assert (np.diff((heads + tails)[:, 2]) > -1e-6).all()
