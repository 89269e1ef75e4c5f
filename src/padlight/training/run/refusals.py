"""Trainer settings under which a padded run would give other numbers than an unpadded one, on any runtime."""

from typing import Any, Dict

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from padlight.tracing.weighting.divisors import weighs_by_labels
from padlight.training.lightning_private import synchronises_batch_norm


def refuse_settings(trainer: Trainer, module: LightningModule) -> None:
    weighs_by_labels(module)
    if trainer.state.fn != "fit" or trainer.world_size == 1:
        return
    if synchronises_batch_norm(trainer):
        raise NotImplementedError(
            "sync_batchnorm=True cannot be traced, and would count rows of a process that has no batch left. Leave it "
            "out: each process then normalises by its own real rows."
        )
    if has_sparse_gradients(module):
        raise NotImplementedError("Several processes cannot weight sparse gradients. Give embeddings sparse=False.")
    if not module.automatic_optimization:
        raise NotImplementedError(
            f"With manual optimisation, the batches of {trainer.world_size} processes cannot be weighted by their "
            "labels. Pass devices=1, or use automatic optimisation."
        )


def has_sparse_gradients(module: torch.nn.Module) -> bool:
    embeddings = (part for part in module.modules() if isinstance(part, (torch.nn.Embedding, torch.nn.EmbeddingBag)))
    return any(part.sparse and part.weight.requires_grad for part in embeddings)


def refuse_optimizers(trainer: Trainer) -> None:
    spans_batches = trainer.world_size > 1 or trainer.accumulate_grad_batches > 1
    if spans_batches and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        raise NotImplementedError(
            "LBFGS evaluates an update's loss several times, which it can do for one batch only. Pass devices=1, and "
            "leave accumulate_grad_batches at 1."
        )


def unsynchronised_parameters(trainer: Trainer) -> Dict[str, Any]:
    """The parameters that were frozen when DDP wrapped the module. It never averages their gradients."""
    is_wrapped = isinstance(trainer.strategy.model, DistributedDataParallel)
    named = trainer.lightning_module.named_parameters() if is_wrapped else ()
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


def refuse_unfrozen(unsynchronised: Dict[str, Any]) -> None:
    for name, parameter in unsynchronised.items():
        if parameter.requires_grad:
            raise NotImplementedError(
                f"{name!r} was unfrozen during the fit, but DDP averages only the gradients of parameters that were "
                "trained from the start. Use strategy='static', or start another fit."
            )
