"""The step of a process that has no batch left in the last round. It joins all collectives, and changes nothing."""

from typing import Any, Callable

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.padding.metadata import known_padding, padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.trees import map_leaves, map_members
from padlight.lowering.rules.autograd import autograd_nodes
from padlight.masking.running import running
from padlight.tracing.effects import Pending, is_log
from padlight.tracing.host_templates import Filler
from padlight.tracing.recording import loss_of, undoing_effects


def is_all_padding(batch: Batch) -> bool:
    padding = padding_of(batch)
    return padding is not None and padding.copy_of is not None


def copy_on(batch: Batch, device: torch.device) -> Any:
    return map_members(lambda part: part.clone().to(device) if hasattr(part, "clone") else part, batch)


def run_empty_step(model: Any, step: Callable[[Any], Any], batch: Batch) -> Any:
    """The step's result without rows, and with a loss of zero that reaches the same weights.

    Much stock code fails on no rows, so the step runs on those that the batch was copied from, and is undone.
    """
    try:
        with undoing_effects(model) as effects:
            result = step(real_rows(copy_on(known_padding(batch).copy_of, model.device)))
    except (AttributeError, KeyError, RuntimeError):  # It needs what a hook has done to the batch.
        with undoing_effects(model) as effects:
            result = step(batch)
    fill = Filler((), {})

    def emptied(leaf: Any) -> Any:
        if isinstance(leaf, Pending):
            return 0.0 if fill(leaf) is None else fill(leaf)
        if isinstance(leaf, Tensor):
            return leaf.detach()[:0] if leaf.dim() else torch.zeros_like(leaf)
        return leaf

    with running(model, batch):
        for effect in effects:
            args, kwargs = map_leaves(emptied, effect[1:])
            if is_log(effect):
                args = map_leaves(lambda leaf: leaf.sum() if isinstance(leaf, Tensor) else leaf, args)
            is_ours = getattr(effect.call, "__module__", "").startswith("padlight.training")
            fill.returned.append(effect.call(*args, **kwargs) if is_ours or is_log(effect) else None)

    loss, result = loss_of(result), map_leaves(emptied, result)
    if loss is None or not loss.requires_grad:
        return result
    return {**result, "loss": zero_like(loss)} if isinstance(result, dict) else zero_like(loss)


def zero_like(loss: Tensor) -> Tensor:
    """A mean over no rows may be NaN, which a factor of zero would not remove. DDP waits for every gradient."""
    return sum((leaf.flatten()[:0].sum() for leaf in weights_behind(loss)), loss.new_zeros(()))


def weights_behind(loss: Any) -> Any:
    return [node.variable for node in autograd_nodes(loss) if hasattr(node, "variable")]
