"""The gradients of an update that spans several batches or processes, between their sums and the parameters."""

from typing import List, Optional, Sequence, Tuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parameter import is_lazy

from padlight import compat
from padlight.runtimes.gradient_sums import GradientSums
from padlight.training.run.distributed import take_from_first_process


class SpanningUpdate:
    """Keeps the ``GradientSums`` that suit a module as it is now.

    If the runtime has taken the update over, its steps add to the sums, and the parameters' gradients are views of
    them. Otherwise the sums serve the collective only, as a hook may keep a gradient.
    """

    def __init__(self) -> None:
        self.sums: Optional[GradientSums] = None
        self.shown: List[int] = []  # The ids of the views that are gradients.

    def start_batch(self, module: LightningModule, is_first: bool, has_share: bool) -> Optional[GradientSums]:
        """Return the sums that the next step is to add to. None if nothing is trained."""
        sums = self._sums_of(module)
        if sums is None:
            return None
        weights, gradients = ([], []) if is_first else _gradients(sums)
        if weights and list(map(id, gradients)) != self.shown:  # A hook or a checkpoint has set them.
            _start_with(sums, weights, [each.clone() for each in gradients])
            self.show(sums, weights)
        sums.overwrites, sums.has_share = not weights, has_share
        return sums

    def show(self, sums: GradientSums, weights: Sequence[Tensor]) -> None:
        """Make their sums the gradients of ``weights``."""
        for weight in weights:
            weight.grad = sums.sums.get(id(weight))
        self.shown = [id(view) for weight in sums.parameters if weight.grad is (view := sums.sums[id(weight)])]

    @torch.no_grad()
    def add_up_over_processes(self, module: LightningModule, filled: Optional[GradientSums]) -> None:
        """Also hand out the first process's buffers, as DDP does. If steps have ``filled`` sums, their update does."""
        sums = filled or self._sums_of(module)
        if sums is None:
            return
        if filled is None:
            _start_with(sums, *_gradients(sums))
        weights = sums.add_up_over_processes()
        take_from_first_process(sums.left_behind)
        if filled is not None:
            self.show(sums, weights)
            return
        sums.unload_buffers()
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
        compat.copy_all(_gradients(sums)[1], [sums.sums[id(weight)] for weight in weights])

    def _sums_of(self, module: LightningModule) -> Optional[GradientSums]:
        trainer, held = module.trainer, [compat.tensor_slots(part)[:2] for part in module.modules()]
        optimised = (weight for each in trainer.optimizers for group in each.param_groups for weight in group["params"])
        found = {id(x): x for x in (*(x for own, _ in held for x in own.values()), *optimised) if _exists(x)}
        weights = [weight for weight in found.values() if weight.requires_grad or weight.grad is not None]
        buffers = [x for _, own in held for x in own.values() if _exists(x)] if trainer.world_size > 1 else []
        if not weights:
            self.sums = None
        elif self.sums is None or self.sums.key != GradientSums.key_of(weights, buffers):
            self.sums, self.shown = GradientSums(weights, buffers, trainer.is_global_zero), []
        return self.sums


def _exists(tensor: Optional[Tensor]) -> bool:
    return tensor is not None and not is_lazy(tensor)


def _gradients(sums: GradientSums) -> Tuple[List[Tensor], List[Tensor]]:
    weights = [weight for weight in sums.parameters if weight.grad is not None]
    return weights, [weight.grad for weight in weights]  # type: ignore[misc]


def _start_with(sums: GradientSums, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    sums.overwrites = sums.has_share = True
    sums(weights, gradients)
