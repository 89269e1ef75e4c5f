"""The picture of ``padlight inspect --plot``."""

from pathlib import Path

import numpy as np

from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.schema.field_names import base_name
from padlight.cli.measuring import fill_by_batch_size, step_rows
from padlight.training.datamodules.base import PaddedDataBase

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("--plot needs matplotlib. Install padlight with its 'plot' extra.") from error


def draw(data: PaddedDataBase, split: str, path: str) -> None:
    loader = data._served(split)
    figure = Figure(figsize=(13, 4), layout="constrained")
    *sized, curve = figure.subplots(1, 3)
    groups = {"a step": step_rows(loader)}
    if isinstance(loader, PaddedLoader):
        groups["a graph"] = loader.source.counts_at(loader.ids)
    for panel, level in zip(sized, ("node", "edge")):
        axes = [axis for axis in groups["a step"] if base_name(axis) == level]
        slots = sum(loader.budget.sizes[axis] for axis in axes)
        totals = {label: np.maximum(sum(rows[axis] for axis in axes), 1) for label, rows in groups.items()}
        least, most = min(map(np.min, totals.values())), max(slots, *map(np.max, totals.values()))
        bins = np.unique(np.rint(np.geomspace(max(least / 1.5, 1), most, 40))).tolist()
        for label, rows in totals.items():
            panel.hist(
                rows,
                [0.9, *bins] if least == 1 else bins,
                weights=np.full(len(rows), 100 / len(rows)),
                alpha=0.7,
                label=f"in {label}",
            )
        panel.axvline(slots, color="black", linestyle="--", label=f"budget: {slots:,}")
        panel.set_xscale("log" if most > 10 * least else "linear")
        panel.set(xlabel=f"Real {level}s", ylabel="Share (%)", title=f"{level.capitalize()}s ({split})")
        panel.legend()
    fills = fill_by_batch_size(data, split)
    for level in next(iter(fills.values()), ()):
        curve.plot(list(fills), [100 * fill[level] for fill in fills.values()], marker="o", label=f"{level} slots")
    curve.set_xscale("log", base=2)
    curve.set_xticks(list(fills), [str(size) for size in fills])
    curve.set(ylim=(0, 103), xlabel="batch_size", ylabel="Real rows (%)", title="Fill of the chosen budget")
    curve.legend()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
