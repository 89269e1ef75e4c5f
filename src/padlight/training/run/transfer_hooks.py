"""The hooks that a batch passes between the loader and the step."""

from typing import Any, List

import torch
from lightning.pytorch import LightningModule
from torch_geometric.data import Batch

from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.trees import map_members
from padlight.tracing.recording import undoing_effects
from padlight.training.lightning_private import before_transfer
from padlight.training.packages import overrides
from padlight.training.run.empty_step import copy_on
from padlight.utils.randomness import seeded

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def transfer_hooks(module: Any) -> List[str]:
    """The names of the batch transfer hooks that the module or its datamodule overrides."""
    return [name for name in _HOOKS if overrides(module, name) or overrides(module.trainer.datamodule, name)]


def as_in_its_step(module: LightningModule, batch: Batch) -> Batch:
    """Return a padded batch that was read ahead as its step will see it. What the hooks do besides is undone."""
    if not transfer_hooks(module):
        return map_members(lambda x: x if isinstance(x, str) else x.to(module.device), real_rows(batch))
    with seeded(0), undoing_effects(module):
        on_host = copy_on(real_rows(batch), torch.device("cpu"))
        return module.trainer.strategy.batch_to_device(before_transfer(module, on_host))
