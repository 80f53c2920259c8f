"""Scores and times `wl.Imager`.    python -m benchmarks.imaging [PART...]

The parts are truth, simulated, network and speed. All but `simulated` need the events
under `WIRELAP_TEST_DATA`.
"""

import argparse
import bz2
import os
import resource
import runpy
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import wirelap as wl
from benchmarks.parts import imaging_events

DATA = Path(os.environ.get("WIRELAP_TEST_DATA", Path(__file__).parents[2] / "shared"))
REAL = DATA / "frames/protodunehd-sp-frames-anode1.tar.bz2"
GRID = 20.0  # mm
# How the events with truth were made, in mm and µs.
DRIFT_SPEED, T0, RESPONSE_PLANE, LIFETIME = 1.565, 0.39, 3430.465, 50_000.0
# Wire-Cell's misplaced charge in %, and its seconds where REAL took `UNPACKING` to decompress.
WIRE_CELL = {
    **{"sparse0": 13.5, "sparse1": 6.7, "nu0": 31.1, "nu1": 30.1},
    **{"cosmic0": 42.4, "cosmic1": 38.4},
}
SECONDS, UNPACKING = {"real": 5.1, "cosmic0": 33.0}, 0.382


def misplaced(true_points, true_charge, points, charge):
    """The % of the true charge that an image lacks, once both are normalised and put on a grid."""
    xyz = np.concatenate([true_points, points]).astype(np.float64) / GRID
    signed = np.concatenate([true_charge / true_charge.sum(), -charge / max(charge.sum(), 1e-30)])
    low = np.floor(xyz).astype(np.int64)
    near = np.stack([1 - (xyz - low), xyz - low])
    low -= low.min(axis=0)
    shape, difference = low.max(axis=0) + 2, 0
    for i, j, k in np.ndindex(2, 2, 2):
        nodes = np.ravel_multi_index((low + np.array([i, j, k])).T, shape)
        weights = signed * near[i, :, 0] * near[j, :, 1] * near[k, :, 2]
        difference = difference + np.bincount(nodes, weights, shape.prod())
    return 100 * float(difference[difference > 0].sum())


def score(image, true_points, true_charge):
    return misplaced(true_points, true_charge, image.points.numpy(), image.electrons.numpy())


def truth_map():
    return wl.build(DATA / "wires/protodunehd-wires-larsoft-v1.json.bz2", anode=1)


def read(path, cells):
    return next(iter(wl.read_frames(path, "gauss", cells.channel_ids)))


def truth_event(name, cells):
    """The frame, and the positions and the electrons of the deposits after their drift."""
    rows = np.load(DATA / f"truth/{name}-depos.npz")["depo_data_0"].astype(np.float64)
    survive = np.exp((rows[:, 2] - RESPONSE_PLANE) / DRIFT_SPEED / LIFETIME)
    return read(DATA / f"truth/{name}-frames.tar.bz2", cells), rows[:, 2:5], -rows[:, 1] * survive


def with_dead(frame, block, seed, share=0.05):
    """The frame with that share of its rows dead, in blocks."""
    blocks = len(frame.data) // block
    dead = np.zeros(len(frame.data), bool)
    for start in np.random.default_rng(seed).permutation(blocks)[: round(share * blocks)]:
        dead[start * block : (start + 1) * block] = True
    return replace(frame, data=frame.data * ~dead[:, None], dead=frame.dead | dead[:, None])


def truth(seeds):
    cells = truth_map()
    imager = wl.Imager(cells, drift_speed=DRIFT_SPEED, t0=T0)
    print("misplaced %  Wire-Cell  wirelap  W kept  points   rise with 5% dead: mean, worst")
    for name, peer in WIRE_CELL.items():
        frame, *deposits = truth_event(name, cells)
        image = imager(frame)
        own = score(image, *deposits)
        dead = (with_dead(frame, 8 << seed % 2, seed) for seed in range(seeds))
        rises = [score(imager(frame), *deposits) - own for frame in dead] or [np.nan]
        print(
            f"{name:<12} {peer:9.1f} {own:8.1f} {image.explained[2]:7.1%} {len(image):7} "
            f"{np.mean(rises):26.1f} {max(rises):6.1f}"
        )


def simulated(seeds):
    print("misplaced % (W kept)", *(f"{kind:>13}" for kind in imaging_events.KINDS))
    for name in ("protodune-hd", "sbnd", "icarus", "microboone", "protodune-vd"):
        cells, results = wl.build(name), []
        imager = wl.Imager(cells, drift_speed=imaging_events.DRIFT_SPEED)
        for kind in imaging_events.KINDS:
            events = (imaging_events.event(cells, kind, 100 + seed) for seed in range(seeds))
            images = [(imager(frame), deposits) for frame, *deposits in events]
            scores = [(score(image, *rest), float(image.explained[2])) for image, rest in images]
            results.append("{:7.1f} ({:3.0%})".format(*np.mean(scores, axis=0)))
        print(f"{name:<20}", *results, flush=True)


def network(_):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/sparse_network.py"))
    start, trained, cells = time.process_time(), example["main"]()[0], truth_map()
    print(f"Training took {time.process_time() - start:.0f} s of processor time.")
    imager = wl.Imager(cells, drift_speed=DRIFT_SPEED, t0=T0)
    print("misplaced %  Imager  with the network")
    for name in WIRE_CELL:
        frame, *deposits = truth_event(name, cells)
        image = imager(frame)
        after = replace(image, electrons=example["cleaned"](trained, image))
        print(f"{name:<12} {score(image, *deposits):6.1f} {score(after, *deposits):17.1f}")


def _best(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def speed(repeats):
    packed, cells = REAL.read_bytes(), truth_map()
    unpacking = _best(lambda: bz2.decompress(packed), 3)
    make, start = wl.Imager, time.perf_counter()  # which imports it
    imager = make(cells)
    print(f"decompressing: {unpacking:.3f} s; planning: {time.perf_counter() - start:.2f} s")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for name, path in {"real": REAL, "cosmic0": DATA / "truth/cosmic0-frames.tar.bz2"}.items():
            seconds = _best(partial(imager, read(path, cells)), repeats + 1)
            peer = SECONDS[name] * unpacking / UNPACKING
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            print(
                f"{name}, threads={threads}: {seconds:.3f} s, {peer / seconds:.0f}x Wire-Cell's "
                f"{peer:.1f} s on one; the process has peaked at {peak:.0f} MB"
            )
    torch.set_num_threads(1)
    short = torch.nn.functional.pad(torch.from_numpy(read(REAL, cells).data), (0, 1))
    for data in (short, short.repeat(1, 10)):
        print(f"{data.shape[1]:,} ticks: {_best(partial(imager, data), 3):.3f} s")


def main():
    parts = {"truth": truth, "simulated": simulated, "network": network, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=4, help="of each event or timing")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.repeats)


if __name__ == "__main__":
    main()
