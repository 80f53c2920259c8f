"""Does looking across planes find more of the steep tracks?

Trains each network from three seeds, on the same events, and scores the ROI efficiency on U and V
where their ROI purity is 90%. `--tracks 12` makes the events busy, so that ghosts matter. Finished
runs in the output folder are used again.
"""

import argparse
from itertools import count, pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from wirelap.app.devices import choose_device
from wirelap.app.training.evaluate import add_to, predictions
from wirelap.app.training.setup import configured, count_workers, first_map
from wirelap.app.training.train import train_run
from wirelap.data.datasets import open_events
from wirelap.models.metrics import ANGLE_EDGES, Scores
from wirelap.models.networks import build_network
from wirelap.models.runs import CACHE, Checkpoint, load_run

INDUCTION, PURITY, STEEP = (0, 1), 0.9, (80, 90)
LOCAL_PURITY = 0.8  # for a second figure, among the ROIs near steep tracks alone
KINDS = ["unet", "stacked-unet", "cross-plane", "cell-conv", "attention"]
HELD_OUT_TRACKS = 600
BINS = list(pairwise(ANGLE_EDGES))


def parameters(cells, config, **model):
    model = config.model.model_copy(update=model)
    return sum(p.numel() for p in build_network(cells, len(config.data.inputs), model).parameters())


def model_of(kind, cells, config):
    """A single U-Net is widened until it has at least the cross-plane network's parameters."""
    width = config.model.width
    if kind == "attention":
        args = config.model.model_dump(include={"width", "depth", "hidden", "coarsen"})
        return {"kind": "benchmarks.parts.attention_network:AttentionNet", "args": args}
    if kind == "unet":
        wanted = parameters(cells, config, kind="cross-plane")
        width = next(w for w in count(1) if parameters(cells, config, kind=kind, width=w) >= wanted)
    return {"kind": kind, "width": width}


def scored(run, model, cells, device):
    checkpoint, scores = Checkpoint.load(run), Scores(cells)
    saved = run / f"counts-{checkpoint.step}.npy"
    if not saved.exists():
        held_out = open_events([cells], checkpoint.config, run / CACHE)[1]
        workers = count_workers(checkpoint.config.training, device.type)
        for result in predictions(load_run(run, model).networks.to(device), held_out, workers):
            add_to(scores, *result)
        np.save(saved, scores.counts)
    scores.counts = np.load(saved)
    return scores


def draw(efficiencies, path):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, labels = figure.subplots(), [f"{low}-{high}" for low, high in BINS]
    for kind, values in efficiencies.items():
        axes.plot(labels, values.mean(0), "o-", label=kind)
        axes.fill_between(labels, values.min(0), values.max(0), alpha=0.2)
    axes.set(xlabel="track angle, degrees", ylabel="U and V ROI efficiency at 90% purity, %")
    axes.grid(alpha=0.3)
    axes.legend(title="band: the range of the seeds")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="toy")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tracks", type=int, default=3, help="in each event")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/compare"))
    args = parser.parse_args()
    config = configured(args.config)
    cells, rows, efficiencies = first_map(config), [], {}
    for kind in args.kinds:
        model, results = model_of(kind, cells, config), []
        for seed in args.seeds:
            run = args.output / f"{kind}-{args.tracks}-tracks-{seed}"
            changes = {"seed": seed, "model": model, "training": {"steps": args.steps}}
            changes["simulation"] = {
                "tracks": args.tracks,
                "held_out": HELD_OUT_TRACKS // args.tracks,
            }
            train_run(args.config, changes, run, True, args.device)
            scores = scored(run, model["kind"], cells, choose_device(args.device))
            overall = [scores.efficiency_at(PURITY, INDUCTION, b) for b in (STEEP, *BINS)]
            results.append([*overall, scores.efficiency_at(LOCAL_PURITY, INDUCTION, STEEP, True)])
        steep, *bins, local = 100 * np.array(results).T
        efficiencies[kind] = np.array(bins).T
        means = [
            f"{values.mean():.1f} ± {values.std(ddof=len(values) > 1):.1f}"
            for values in (steep, *bins, local)
        ]
        seeds = ", ".join(f"{value:.1f}" for value in steep)
        rows.append([kind, f"{parameters(cells, config, **model):,}", seeds, *means])
    rois = [f"{scores.true_rois(INDUCTION, b):,}" for b in (STEEP, *BINS)]
    heads = [
        "Network",
        "Parameters",
        "80-90°, each seed",
        *(f"{a}-{b}°" for a, b in (STEEP, *BINS)),
    ]
    heads.append("80-90°, local")
    for row in (heads, ["---"] * len(heads), *rows, ["true ROIs", "", "", *rois, rois[0]]):
        print("|", " | ".join(row), "|")
    draw(efficiencies, args.output / f"comparison-{args.tracks}-tracks.png")


if __name__ == "__main__":
    main()
