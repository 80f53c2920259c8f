"""`wl.match_hits` beside SciPy's KD-tree, on hits made from a ProtoDUNE-HD frame of anode 1.

python -m benchmarks.learning.hits [FRAMES] [--copies 10]
"""

import argparse

import numpy as np
from scipy.spatial import cKDTree

import wirelap as wl
from benchmarks.parts.cases import REAL
from benchmarks.parts.measure import best, hardware, once


def fitted(frame):
    """One hit for each run of ticks above zero, with its mean time and r.m.s. width in ticks."""
    row, tick = np.nonzero(frame.data > 0)
    charge = frame.data[row, tick].astype(float)
    starts = np.flatnonzero((np.diff(tick, prepend=-9) != 1) | (np.diff(row, prepend=-1) != 0))
    total, first, second = (np.add.reduceat(charge * tick**k, starts) for k in range(3))
    time = first / total
    return (
        frame.channel_ids[row[starts]],
        time,
        np.sqrt((second / total - time**2).clip(0) + 1 / 12),
    )


class Trees:
    """U and V hits are paired by a tree in time, and W hits found by one in channel and time.

    The cells of a pair of channels come from a dense table, which is made outside the timing.
    """

    def __init__(self, cells):
        self.cells, self.size = cells, len(cells.channel_ids)
        u, v, w = cells.cells_chans.astype(np.int64)
        self.order = (u * self.size + v).argsort(kind="stable")
        self.starts = np.r_[0, np.bincount(u * self.size + v, minlength=self.size**2).cumsum()]
        self.w = w[self.order]

    def __call__(self, ids, time, width, tolerance=2.0):
        rows = self.cells.channel_ids.searchsorted(ids)
        on = [np.flatnonzero(self.cells.planes[rows] == plane) for plane in range(3)]

        def agree(a, b):
            return (time[a] - time[b]) ** 2 <= tolerance**2 * (width[a] ** 2 + width[b] ** 2)

        def tree(points):
            return cKDTree(
                points.reshape(len(points), -1), balanced_tree=False, compact_nodes=False
            )

        def near(points, widths, others, targets):
            """A radius for each octave of widths, so that the few wide hits do not slow all."""
            found = [np.zeros((2, 0), np.int64)]
            for mine in octaves(widths):
                own = tree(points[mine])
                for theirs in octaves(width[targets]):
                    radius = tolerance * np.hypot(widths[mine].max(), width[targets[theirs]].max())
                    pairs = own.sparse_distance_matrix(
                        tree(others[theirs]), radius, p=np.inf, output_type="ndarray"
                    )
                    found.append([mine[pairs["i"]], targets[theirs[pairs["j"]]]])
            return np.concatenate(found, 1)

        i, b = near(time[on[0]], width[on[0]], time[on[1]], on[1])
        a = on[0][i]
        a, b = a[keep := agree(a, b)], b[keep]
        pair = rows[a] * self.size + rows[b]
        counts = self.starts[pair + 1] - self.starts[pair]
        entry = np.arange(counts.sum()) + (self.starts[pair] - counts.cumsum() + counts).repeat(
            counts
        )
        a, b = a.repeat(counts), b.repeat(counts)
        narrower, apart = np.where(width[a] < width[b], a, b), 10 * (time + width).max(initial=0)
        keys = self.w[entry] * apart + time[narrower], rows[on[2]] * apart + time[on[2]]
        i, c = near(keys[0], width[narrower], keys[1], on[2])
        keep = agree(a[i], c) & agree(b[i], c)
        i, c = i[keep], c[keep]
        hits = np.stack([a[i], b[i], c])
        weights = width[hits] ** -2
        mean = (time[hits] * weights).sum(0) / weights.sum(0)
        return self.order[entry[i]], hits, mean, ((time[hits] - mean) ** 2 * weights).sum(0)


def octaves(widths):
    octave = np.log2(widths).astype(int)
    return [np.flatnonzero(octave == value) for value in np.unique(octave)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", nargs="?", default=REAL)
    parser.add_argument("--copies", type=int, default=1, help="of the event, one after another")
    options = parser.parse_args()
    cells = wl.build("protodune-hd", anode=1)
    frame = next(iter(wl.read_frames(options.frames, "gauss", cells.channel_ids)))
    ids, time, width = (np.tile(x, options.copies) for x in fitted(frame))
    time += np.arange(options.copies).repeat(len(ids) // options.copies) * frame.data.shape[1]

    first, ours = once(lambda: wl.match_hits(cells, ids, time, width), "cpu")
    seconds = best(lambda: wl.match_hits(cells, ids, time, width), "cpu", least=3)
    print(f"{hardware('cpu')}: {len(ids):,} hits give {len(ours):,} points")
    print(f"match_hits {seconds * 1e3:.1f} ms; its first call, with the map's table, {first:.2f} s")
    if options.copies == 1:
        trees = Trees(cells)
        peer, (cell, hits, _, _) = once(lambda: trees(ids, time, width), "cpu")
        both = (np.vstack(x) for x in ((ours.cell, ours.hits), (cell, hits)))
        assert np.array_equal(*(x[:, np.lexsort(x)] for x in both))
        print(f"KD-tree {peer * 1e3:.0f} ms: {peer / seconds:.1f}x")


if __name__ == "__main__":
    main()
