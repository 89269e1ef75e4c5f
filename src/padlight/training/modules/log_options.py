"""What ``self.log`` hands on to Lightning for a padded batch."""

import math
from typing import Any, Dict, Tuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from padlight.batching.padding.metadata import Padding, padding_of
from padlight.masking.running import current


def over_real_rows(trainer: Trainer, padding: Padding, value: Any, given: Dict[str, Any]) -> Tuple[Any, Dict[str, Any]]:
    """The value and the options to log with."""
    # A step speaks of its own micro-batch, and a hook of all in the call.
    state, options, count = current(), dict(given), given.get("batch_size")
    padding = (state and padding_of(state.batch)) or padding
    count = padding.samples if count is None or not padding.samples else int(count)
    # Lightning averages the processes' counts as integers, which is exact only for such a multiple.
    options["batch_size"] = count * trainer.world_size
    if isinstance(value, Metric):
        return value, options
    on_step = trainer.training if given.get("on_step") is None else given["on_step"]
    on_epoch = not trainer.training if given.get("on_epoch") is None else given["on_epoch"]
    reduction = getattr(given.get("reduce_fx"), "__name__", given.get("reduce_fx", "mean"))
    if not (count and padding.samples):
        # A mean over no rows may be NaN. Logging nothing would leave other processes waiting.
        value = torch.as_tensor(value, device=trainer.strategy.root_device) * 1.0
        value = torch.full_like(value, {"min": math.inf, "max": -math.inf}.get(reduction, 0.0))
    if trainer.world_size > 1 and not given.get("rank_zero_only"):
        options.setdefault("sync_dist", bool(state and on_epoch))
        if options["sync_dist"] and on_step and reduction == "mean":
            value = _weighted_mean(trainer, torch.as_tensor(value).detach(), count, given.get("sync_dist_group"))
    return value, options


def _weighted_mean(trainer: Trainer, value: Tensor, count: int, group: Any) -> Tensor:
    own = torch.tensor([float(value) * count, count], dtype=torch.float64, device=trainer.strategy.root_device)
    total, counts = trainer.strategy.reduce(own, group, "sum")
    return (total / counts.clamp(min=1)).to((value * 1.0).dtype)
