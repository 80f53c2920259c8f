"""Put saved figures into the docs: `python -m benchmarks.report`."""

import json
import re
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"

HEADER = (
    "| Job | `dim` | Ticks | wirelap | Limit | Fastest peer | Ratio | Peak MB: ours, peer's |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |"
)


def ms(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def fastest(row):
    return min(row["peers"].items(), key=lambda item: item[1]["seconds"], default=(None, None))


def ratio(row):
    return fastest(row)[1]["seconds"] / row["ours"]["seconds"]


def line(row):
    ours, (name, peer) = row["ours"], fastest(row)
    cells = [row["name"], row["dim"], row["ticks"], ms(ours["seconds"])]
    cells.append(ms(row["limit"]) if row["limit"] else "")
    cells += [f"`{name}` {ms(peer['seconds'])}", f"**{ratio(row):.1f}x**"] if peer else ["", ""]
    cells.append(", ".join(f"{timing['bytes'] / 1e6:.0f}" for timing in (ours, peer) if timing))
    return "| " + " | ".join(map(str, cells)) + " |"


def table(results):
    speeds = f"reading {results['read'] / 1e9:.0f} GB/s, writing {results['write'] / 1e9:.0f} GB/s"
    lines = "\n".join(map(line, results["rows"]))
    return f"{results['hardware']}; {speeds}.\n\n{HEADER}\n{lines}"


def well_ahead(row):
    return ratio(row) >= 2 or row["ours"]["seconds"] <= 1.3 * row["limit"]


def counted(row):
    return bool(row["peers"]) and fastest(row)[1]["seconds"] > 1e-3


def survey(results):
    rows = list(filter(counted, results["rows"]))
    rows.sort(key=lambda row: (well_ahead(row), ratio(row)))
    counts = (
        f"{results['hardware']}. Of {len(results['rows'])} cases (seed {results['seed']}), "
        f"{len(rows)} have a fastest peer that gives the same result and takes over 1 ms."
    )
    if not rows:
        return counts
    missed = sum(not well_ahead(row) for row in rows)
    shown = rows[:5] + rows[5:][-3:]
    lines = "\n".join(map(line, shown))
    return (
        f"{counts} The median ratio is {median(map(ratio, rows)):.1f}x. {missed} are neither twice "
        "as fast as that peer nor within 1.3 times their limit. The five worst, and the three best:"
        f"\n\n{HEADER}\n{lines}"
    )


def fill(page, name, text):
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in a page."""
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text()))


def chart(everything, path):
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(1, len(everything), sharey=True, squeeze=False)[0]
    names = list(dict.fromkeys(row["name"] for row in everything[0]["rows"]))
    for panel, results in zip(panels, everything, strict=True):
        for dim, shift, label in ((-2, -0.2, "(channels, ticks)"), (-1, 0.2, "(ticks, channels)")):
            rows = [row for row in results["rows"] if row["dim"] == dim and row["peers"]]
            places = [names.index(row["name"]) + shift for row in rows]
            bars = panel.barh(places, [ratio(row) - 1 for row in rows], 0.4, left=1, label=label)
            panel.bar_label(bars, [f"{ratio(row):.1f}" for row in rows], fontsize=7, padding=2)
        panel.set(xscale="log", xlabel="times faster than the fastest peer")
        panel.set_title(results["hardware"], fontsize=10)
        panel.margins(x=0.1)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    panels[0].legend()
    figure.savefig(path, dpi=100)


def publish():
    found = {name: RESULTS / f"{name}.json" for name in ("cpu", "gpu")}
    saved = {name: json.loads(path.read_text()) for name, path in found.items() if path.exists()}
    for name, results in saved.items():
        fill(DOCS / "speed.md", name, table(results))
    older = json.loads((RESULTS / "cpu_avx2.json").read_text())
    older["rows"] = [row for row in older["rows"] if row["dim"] == -2]
    fill(DOCS / "speed.md", "cpu_avx2", table(older))
    for name in ("survey", "survey_avx2", "gpu_survey"):
        if (path := RESULTS / f"{name}.json").exists():
            fill(DOCS / "speed.md", name, survey(json.loads(path.read_text())))
    chart(list(saved.values()), DOCS / "img" / "speed.png")


if __name__ == "__main__":
    publish()
