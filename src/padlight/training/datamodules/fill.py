"""What a run says while it sets up, which is as much as Lightning's own settings allow."""

from typing import Dict, List, Mapping, Optional

import numpy as np
from lightning.pytorch import Trainer

from padlight.batching.budget import Budget
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.planning.oversized import exceeding
from padlight.batching.schema.field_names import base_name


def shows_progress(trainer: Optional[Trainer]) -> bool:
    if trainer is None or trainer.progress_bar_callback is None:
        return False
    return trainer.is_global_zero and getattr(trainer.progress_bar_callback, "is_enabled", True)


def budget_line(budget: Optional[Budget], fill: Mapping[str, float], is_estimate: bool = False) -> str:
    shares = ", ".join(f"{share:.0%} of {level} slots" for level, share in fill.items())
    return f"Batches are padded to {budget}. Real rows fill {'about ' * is_estimate}{shares}."


def rows_per_step(loader: PaddedLoader) -> Dict[str, np.ndarray]:
    """The real rows on each axis, in each step of the first epoch. A trimmed graph counts as the most it may keep."""
    if loader.drawn:
        plan = loader.drawn.pack(loader.drawn.trial, 0)
    else:
        plan = loader.shuffled(loader.plan_seed(), 0) if loader.shuffled else loader.ordered
    counts = loader.source.counts_at(loader.ids[np.concatenate(plan)])
    over, starts = exceeding(counts, loader.sizes), np.cumsum([0, *map(len, plan[:-1])])
    limits = {**(loader.limits or dict.fromkeys(loader.sizes, 0)), "graph": 1}
    kept = {axis: np.where(over, np.minimum(rows, limits[axis]), rows) for axis, rows in counts.items()}
    return {axis: np.add.reduceat(rows, starts) for axis, rows in kept.items()}


def fill_of(loader: PaddedLoader) -> Dict[str, float]:
    """The share of slots that is real in an epoch, by level. The types of a level count together."""
    rows = rows_per_step(loader)
    levels: Dict[str, List[str]] = {}
    for axis in rows:
        levels.setdefault(base_name(axis), []).append(axis)
    return {
        level: float(sum(rows[axis].mean() for axis in axes)) / sum(loader.sizes[axis] for axis in axes)
        for level, axes in levels.items()
    }


def is_estimated(loader: PaddedLoader) -> bool:
    """Whether the batches may differ from what the sizes seen at set-up say."""
    return not loader.source.sizes_known or loader.drawing.picks or bool(loader.limits and loader.num_oversized)
