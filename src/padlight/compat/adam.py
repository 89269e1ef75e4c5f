"""Calling the fused kernel of torch's Adam without the Python around it, which takes as long as the kernel."""

from typing import Callable, ContextManager, List

import torch
from torch import Tensor
from torch.optim import Optimizer

from padlight.utils.patching import replaced

FUSES_ON_CPU = torch.__version__ >= "2.7"


def fusing_groups(adam: Optimizer, suits: Callable[..., bool]) -> ContextManager[None]:
    """Have the step of ``adam`` fuse each group that ``suits(group, weights, gradients, *moments)``."""
    stock = adam._init_group  # type: ignore[attr-defined]

    def init_group(group: dict, *lists: List[Tensor]) -> bool:
        """Torch's own updates what this leaves in the ``lists``."""
        has_complex, (*tensors, steps) = stock(group, *lists), lists
        if suits(group, *tensors):
            torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))  # A number would be wrapped for each.
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            numbers = dict(zip(("lr", "beta1", "beta2"), map(float, (group["lr"], *group["betas"]))))
            kernel(*lists, **numbers, **{key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")})
            for each in lists:
                each.clear()
        return has_complex

    return replaced(adam, "_init_group", init_group)
