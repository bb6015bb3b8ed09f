"""Draws the README's chart from the figures of `runners.py` in `figures.json`."""

import json
from pathlib import Path

from matplotlib import pyplot

ROWS = {
    "a different tensor each call": ("trtsafe", "torch2trt", "Polygraphy"),
    "NumPy": ("trtsafe", "pycuda loop", "torch2trt", "Polygraphy"),
}

ROOT = Path(__file__).resolve().parent.parent
runners_run = json.loads((ROOT / "benchmarks/figures.json").read_text("utf-8"))["runners"]
results = runners_run["results"]
pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
figure, grid = pyplot.subplots(len(ROWS), len(results), figsize=(10, 3.6), sharey="row", layout="constrained")
for row, (case, runners) in zip(grid, ROWS.items()):
    for axes, (model, figures) in zip(row, results.items()):
        times = [figures[case][runner] for runner in runners]
        bars = axes.barh(runners, times, color=["#1b7f3b" if runner == "trtsafe" else "#b5bbc2" for runner in runners])
        axes.bar_label(bars, [f"{time:,.1f}" if time < 100 else f"{time:,.0f}" for time in times], padding=3)
        axes.set(title=model if case != "NumPy" else "", xticks=[], xlim=(0, max(times) * 1.3))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    row[0].invert_yaxis()
    row[0].set_ylabel("NumPy" if case == "NumPy" else "A new GPU\ntensor each call", fontweight="bold")
figure.suptitle(f"Microseconds for one call, on the same engine; shorter is better ({runners_run['run']})")
figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})
