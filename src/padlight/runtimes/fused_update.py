"""An optimizer's step on a CPU as one kernel. By default, torch calls about ten for each parameter."""

from contextlib import ExitStack, contextmanager
from typing import Callable, Iterator, TypeVar

import torch
from torch.optim import Optimizer

from padlight import compat

Result = TypeVar("Result")


@contextmanager
def fusing(optimizer: Optimizer, closure: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """A closure after which the step is fused, if it can be. Neither ``closure`` nor later code sees the setting."""

    def then_fused() -> Result:
        result = closure()
        for group in optimizer.param_groups if _may_fuse(optimizer) else ():
            restoring.callback(group.update, fused=None)
            group["fused"] = True
        return result

    with ExitStack() as restoring:
        yield then_fused


def _may_fuse(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not compat.FUSES_ON_CPU:
        return False
    groups = optimizer.param_groups
    is_default = all(
        g["fused"] is g["foreach"] is None and not g["differentiable"] and not g["capturable"] for g in groups
    )
    if not is_default or compat.has_step_hooks(optimizer):
        return False
    # The kernel reads a weight, its gradient and its moments alike, without looking at their strides.
    weights = [weight for group in groups for weight in group["params"] if weight.grad is not None]
    tensors = [each for weight in weights for each in (weight, weight.grad, *optimizer.state.get(weight, {}).values())]
    return all(
        isinstance(x, torch.Tensor) and x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() for x in tensors
    )
