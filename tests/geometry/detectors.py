"""Small irregular detectors, and files of them, made without wirelap.

A face is three planes, and a plane a list of (channel, end, end) with ends in x, y, z.
"""

import json

import numpy as np
import shapely


def plane(rng, angle, pitch, size, x, first, uneven=False, split=False):
    a = np.radians(angle)
    across, along = np.array([-np.sin(a), np.cos(a)]), np.array([np.cos(a), np.sin(a)])
    box = shapely.box(0, 0, *size)
    steps = pitch * (rng.uniform(0.7, 1.3, 200) if uneven else np.ones(200))
    wires = []
    for q in np.cumsum(steps) - steps.sum() / 2 + rng.uniform(0, pitch):
        line = shapely.LineString([q * across - 1e3 * along, q * across + 1e3 * along]) & box
        if line.length < 0.1:
            continue
        a, b = np.array(line.coords)
        parts = [(a, b)]
        if split and line.length > 10 and rng.random() < 0.6:
            cut = rng.uniform(0.3, 0.6)
            parts = [(a, a + cut * (b - a)), (a + (cut + 0.05) * (b - a), b)]
        joined = rng.random() < 0.3
        for i, part in enumerate(parts):
            channel = wires[-1][0] if i and joined else first + 2 * len(wires)
            wires.append((channel, *(np.r_[x, end] for end in part)))
    return wires


def random_face(seed):
    rng = np.random.default_rng(seed)
    angles = [rng.uniform(20, 65), rng.choice([rng.uniform(-65, -20), 90]), 0]
    if seed % 3 == 0:
        angles[2] = rng.uniform(-8, 8)
    size = rng.uniform(25, 45, 2)
    return [
        plane(rng, angle, rng.uniform(3, 6), size, 9 - 3 * k, 1000 * k, *rng.random(2) < 0.4)
        for k, angle in enumerate(rng.permutation(angles))
    ]


def moved(face, move):
    return [[(channel, move(a), move(b)) for channel, a, b in wires] for wires in face]


def store(anodes):
    """The Wire-Cell document of {anode ident: {face ident: face}}."""
    lists = {name: [] for name in ("anodes", "faces", "planes", "wires", "points")}

    def add(kind, **fields):
        lists[kind.lower() + "s"].append({kind: fields})
        return len(lists[kind.lower() + "s"]) - 1

    def wire(channel, *ends):
        tail, head = (add("Point", **dict(zip("xyz", map(float, e), strict=True))) for e in ends)
        return add("Wire", ident=0, channel=int(channel), segment=0, tail=tail, head=head)

    def planes(face):
        return [add("Plane", ident=k, wires=[wire(*w) for w in p]) for k, p in enumerate(face)]

    for anode, faces in anodes.items():
        members = [add("Face", ident=i, planes=planes(face)) for i, face in faces.items()]
        add("Anode", ident=anode, faces=members)
    return {"Store": lists}


def write_face(path, face):
    path.write_text(json.dumps(store({0: {0: face}})))
    return path


def dump(tpcs):
    """The LArSoft dump of {tpc: face}."""
    lines = ["# channel\ttpc\tplane\twire\tsx\tsy\tsz\tex\tey\tez"]
    for tpc, face in tpcs.items():
        for k, wires in enumerate(face):
            for i, (channel, a, b) in enumerate(wires):
                lines.append("\t".join(map(str, [channel, tpc, k, i, *a / 10, *b / 10])))
    return "\n".join(lines) + "\n"


def faces_of(cells):
    return [
        [[(c, *e) for c, e in zip(p.channels, p.ends, strict=True)] for p in face.source.planes]
        for face in cells.layout
    ]


def triples(cells):
    """The sorted channel IDs of each cell, as one integer a cell."""
    u, v, w = cells.channel_ids[cells.cells_chans]
    return np.sort((u << 40) + (v << 20) + w)
