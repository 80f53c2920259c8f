"""`active.neighbors` on the real frame, beside SciPy's KD-tree: `python -m
benchmarks.learning.neighbors`."""

import numpy as np
from scipy.spatial import KDTree

import wirelap as wl
from benchmarks import report
from benchmarks.parts import measure
from benchmarks.parts.cases import REAL


def kd_tree(cells, active):
    """The same edges, though in no order."""
    cell = active.cell.cpu().numpy()
    points = np.stack([active.tick.cpu().numpy(), 2 * cells.face[cell], *cells.wires[:, cell]], 1)
    tree = KDTree(points, balanced_tree=False)
    pairs = tree.query_pairs(1, p=np.inf, output_type="ndarray").T
    return np.concatenate([pairs, pairs[::-1]], 1)


def main():
    cells = wl.build("protodune-hd", anode=1)
    frame = next(wl.read_frames(REAL, "gauss", cells.channel_ids))
    active = wl.Projector(cells).active(frame.data > 0)
    edges = active.neighbors().numpy()
    ours = measure.best(active.neighbors, "cpu", least=3)
    (first, found), (second, _) = (
        measure.once(lambda: kd_tree(cells, active), "cpu") for _ in "12"
    )
    keys = [source * len(active) + target for source, target in (edges, found)]
    assert np.array_equal(keys[0], np.sort(keys[1]))
    peer = min(first, second)
    print(f"{len(active):,} pairs, {edges.shape[1]:,} edges, on {measure.hardware('cpu')}")
    print(f"wirelap {report.ms(ours)}; KD-tree {report.ms(peer)}; {peer / ours:.1f}x")


if __name__ == "__main__":
    main()
