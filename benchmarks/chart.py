"""Draw what `benchmarks.compare` measured: a panel for each figure, a bar for each server.

python -m benchmarks.chart results.jsonl chart.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

RATE = ("out_tok_s", "tokens/s, higher is better")
PANELS = [
    ("single", "1 client", *RATE),
    ("chat", "64 chats", *RATE),
    ("flood", "256 short requests", *RATE),
    ("prefix", "64 with a shared prefix", *RATE),
    ("long", "32,000-token prompt", "ttft_p50_ms", "ms to the first token, lower is better"),
    ("chat", "Pauses in 64 chats", "gap_p99_ms", "p99 ms between tokens, lower is better"),
]
COLOURS = ["#2a6f97", "#adb5bd", "#89c2d9", "#6c757d"]


def draw(runs, path):
    figure, grid = plt.subplots(2, 3, figsize=(10, 2.2 + 0.7 * len(runs)), layout="constrained")
    for axes, (name, title, key, unit) in zip(grid.flat, PANELS, strict=True):
        values = {run["label"]: run[name][key] for run in runs if name in run}
        bars = axes.barh(list(values), list(values.values()), color=COLOURS)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set_xlabel(unit, loc="left", color="#555555", fontsize=9)
        axes.set_xticks([])
        axes.margins(x=0.22)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.get_layout_engine().set(hspace=0.15)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    draw([json.loads(line) for line in args.results.read_text().splitlines()], args.image)
