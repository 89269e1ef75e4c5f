"""``padlight inspect``: will this work, and what will it cost?"""

from typing import Any, Dict, Optional

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.schema.field_names import typed_name
from padlight.checking import check
from padlight.cli.measuring import Loader, fill, step_rows
from padlight.cli.messages import without_info_logs
from padlight.training.datamodules.base import SPLITS, PaddedDataBase
from padlight.training.datamodules.fill import budget_line, is_estimated
from padlight.training.strategies.ipu import IPUStrategy
from padlight.training.strategies.traced import TracedStrategy


def inspect_run(trainer: Trainer, model: LightningModule, data: object, plot: Optional[str]) -> bool:
    """Print the report. Returns whether the model suits the Trainer's strategy."""
    if not isinstance(data, PaddedDataBase):
        raise TypeError(f"inspect needs one of padlight's datamodules, but data is a {type(data).__name__}.")
    if plot:
        from padlight.cli.plotting import draw  # Before the work, as matplotlib is optional.
    data.trainer = trainer
    data.prepare_data()
    with without_info_logs():
        data.setup("fit")
    data.trainer = None
    loaders = {split: data._served(split) for split in SPLITS if data._has(split)}
    split, loader = next(iter(loaders.items()))
    _print_sizes(split, loader)
    print(budget_line(loader.budget, fill(loader), isinstance(loader, PaddedLoader) and is_estimated(loader)))
    print("Steps per epoch, over all devices:", ", ".join(f"{s} {_steps(each)}" for s, each in loaders.items()))
    if plot:
        draw(data, split, plot)
        print(f"Wrote {plot}")
    report = check(model, next(iter(loader)))
    print(f"\nCheck: {report}")
    refusal = _ipu_refusal(trainer, model, data) if split == "train" else "there is no training data to try"
    print(f"IPU: {refusal or 'the emulator accepts a step. It cannot tell whether the model fits an IPU memory.'}")
    is_traced, is_ipu = isinstance(trainer.strategy, TracedStrategy), isinstance(trainer.strategy, IPUStrategy)
    return report.verdict != "wrong" and (report.static or not is_traced) and not (is_ipu and refusal)


def _steps(loader: Loader) -> str:
    is_known = not isinstance(loader, PaddedLoader) or loader.source.sizes_known
    return f"{loader.num_steps():,}" if is_known else "not known ahead"


def _print_sizes(split: str, loader: Loader) -> None:
    outliers = None
    if isinstance(loader, PaddedLoader):
        ids, levels = loader.ids, loader.source.layout.levels
        rows = {axis: counts[ids] for axis, counts in loader.source.counts.items() if axis != "graph"}
        print(f"Rows in each of {len(ids):,} {split} graphs ({loader.num_oversized:,} oversized skipped or trimmed)")
        outliers = _outliers(ids, rows)
    else:
        is_typed, rows = loader.batcher.graph.is_hetero, step_rows(loader)
        levels = {typed_name(f.kind if is_typed else None, f.key): f.level for f in loader.batcher.fields.fields}
        print(f"Rows in the first steps over {loader.seeds.given:,} {split} seeds")
    width, sizes = max(map(len, rows)), loader.budget.sizes
    print(f"  {'':{width}}", *(f"{name:>9}" for name in ("min", "median", "mean", "99 %", "max", "budget")))
    for axis, counts in rows.items():
        numbers = counts.min(), np.median(counts), counts.mean(), np.quantile(counts, 0.99), counts.max(), sizes[axis]
        print(f"  {axis:{width}}", *(f"{number:>9,.0f}" for number in numbers))
    if outliers:
        print("Outliers:", outliers)
    print("Levels:", ", ".join(f"{key}: {level}" for key, level in levels.items()))


def _outliers(ids: np.ndarray, rows: Dict[str, np.ndarray]) -> str:
    """Graphs beyond Tukey's outer fence, and at least twice the upper quartile."""
    total = np.sum(list(rows.values()), 0)
    low, high = np.quantile(total, [0.25, 0.75])
    count = int((total > max(high + 3 * (high - low), 2 * high)).sum())
    largest = ", ".join(f"graph {ids[i]} ({total[i]:,} rows)" for i in np.argsort(-total)[: min(count, 5)])
    return f"{count:,}, led by {largest}" if count else "none"


def _ipu_refusal(trainer: Trainer, model: LightningModule, data: PaddedDataBase) -> Optional[str]:
    """Makes one training and one validation step on the emulator, with the config's settings if they are an IPU's."""
    given, options = trainer.strategy, {"strategy": IPUStrategy("emulator")}  # type: Any, Dict[str, Any]
    if isinstance(given, IPUStrategy):
        same = {k: getattr(given, k) for k in ("training_options", "inference_options", "loss_scaling", "pipeline")}
        options = {
            "strategy": IPUStrategy("emulator", given.device_iterations, **same),
            "devices": len(given.devices) or 1,
            "precision": trainer.precision,
        }
    for name in ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"):
        options[name] = getattr(trainer, name)
    try:
        quiet: Dict[str, Any] = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        with without_info_logs():
            Trainer(accelerator="ipu", fast_dev_run=True, **quiet, **options).fit(model, datamodule=data)
    except Exception as error:
        return f"refused. {type(error).__name__}: {error}"
    return None
