"""Draws the results of epochs.py.

python benchmarks/plot.py runs/epochs.jsonl runs/speed.png
"""

import argparse
import json
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
from contestants import BARE, EAGER, ITERATED, STATIC, UNCOMPILED
from epochs import peers

COLOURS = {EAGER: "#bbbbbb", UNCOMPILED: "#88bbdd", STATIC: "#2277bb", ITERATED: "#113366", BARE: "#ee9933"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    latest = {(run["model"], run["batch_size"]): run for run in map(json.loads, args.results.read_text().splitlines())}

    figure, axes = plt.subplots(figsize=(10.5, 3.8), layout="constrained")
    ticks = []
    for group, run in enumerate(latest.values()):
        baselines = peers(run["results"])
        best = max(median(found["train"]) for found in baselines)
        against = ", against eager" if run["results"].get(EAGER) in baselines else ""
        ticks.append(f"{run['model']}{against}\nbatch size {run['batch_size']}")
        for place, (name, colour) in enumerate(COLOURS.items()):
            if name not in run["results"]:
                continue
            ratios = [rate / best for rate in run["results"][name]["train"]]
            spread = [[median(ratios) - min(ratios)], [max(ratios) - median(ratios)]]
            label = None if group else name
            axes.bar(group + (place - 2) * 0.17, median(ratios), 0.16, yerr=spread, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_ylabel("Speed against the best stock setting")
    axes.set_title(f"Training on {run['device']}: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(args.picture, dpi=100)
