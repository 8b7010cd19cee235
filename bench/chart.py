"""Draws the chart of docs/performance.md from the results of compare.py."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

SERIES = {  # peer: label, colour
    "shardwright": ("Shardwright", "#1f6feb"),
    "compile": ("torch.compile", "#6e7781"),
    "liger": ("Liger", "#afb8c1"),
}
PANELS = [("tokens_per_s", 1e3, "Thousand tokens a second"), ("peak_gib", 1.0, "Peak memory, GiB")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    steps = {
        (row["model"], row["peer"]): row
        for row in map(json.loads, arguments.results.read_text().splitlines())
        if "tokens_per_s" in row and row["bench"] == "step" and row.get("variant", "plain") == "plain"
        if row.get("side") != "against"
    }
    models = list(dict.fromkeys(model for model, _ in steps))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, panels = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
    for panel, (key, unit, title) in zip(panels, PANELS, strict=True):
        for index, (peer, (label, colour)) in enumerate(SERIES.items()):
            found = {at: steps[model, peer] for at, model in enumerate(models) if (model, peer) in steps}
            places = [at + 0.28 * (index - 1) for at in found]
            bars = panel.bar(
                places, [row[key] / unit for row in found.values()], 0.27, color=colour, label=label
            )
            panel.bar_label(bars, fmt="%.1f", fontsize=8)
        panel.set_xticks(range(len(models)), models)
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
